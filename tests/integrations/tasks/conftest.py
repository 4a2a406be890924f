import uuid

import django
import pytest
from celery import Celery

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

        app.sent = sent
        app.finalize()
        yield app
