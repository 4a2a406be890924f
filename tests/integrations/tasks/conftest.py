import copy
import uuid

import django
import pytest
from celery import Celery, signals
from celery.worker.request import Request
from kombu.serialization import prepare_accept_content

collect_ignore = [] if django.VERSION >= (6, 0) else ["test_django_tasks.py"]


@pytest.fixture
def key():
    """A name of the test's own, since the tests of a file share a worker."""
    return uuid.uuid4().hex


@pytest.fixture
def app(key):
    """An app with no worker and no result backend. `app.sent()` takes its queued messages."""
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.task_default_queue = key

        def sent(name=key):
            with app.connection() as connection, connection.SimpleQueue(name) as queue:
                return [queue.get_nowait() for _ in range(queue.qsize())]

        def deliver(message, redelivered=False):
            """Run a message here as a worker would."""
            message = copy.copy(message)
            message.headers = copy.deepcopy(message.headers)
            message.delivery_info = {**message.delivery_info, "redelivered": redelivered}
            message.accept = prepare_accept_content(app.conf.accept_content)
            request = Request(message, app=app)
            signals.task_received.send(None, request=request)
            request.execute()

        app.sent, app.deliver = sent, deliver
        app.finalize()
        yield app
