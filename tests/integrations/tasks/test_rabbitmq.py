"""RabbitMQ's quorum queues, which take no short countdown and hold a long one in the prefetch."""

from contextlib import contextmanager

import pytest
from celery import Celery

from django_dlock import distributed_lock
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import Worker, site
from tests.support.parking import until_parked


@contextmanager
def quorum_site(servers, exchange_type):
    """Yield the worker, and a function that sends a task."""
    settings = {
        "broker_url": servers.rabbitmq.url(),
        "broker_transport_options": {"confirm_publish": True},
        "task_default_queue": exchange_type,
        "task_default_queue_type": "quorum",
        "task_default_exchange_type": exchange_type,
    }
    with (
        site(servers, "redis"),
        Celery(set_as_current=False, changes=settings) as sender,
        Worker("prefork", 2, resend=2, **settings) as worker,
    ):

        def send(task, *args, **options):
            return app.AsyncResult(sender.send_task(task.name, args, **options).id)

        yield worker, send


@pytest.mark.parametrize("exchange_type", ["topic", "direct"])
def test_busy_tasks_run_and_do_not_fill_the_prefetch(servers, key, exchange_type):
    with quorum_site(servers, exchange_type) as (_, send):
        with distributed_lock(key):
            results = [send(jobs.locked, key, expires=600) for _ in range(40)]
            results.append(send(jobs.locked, key, countdown=1))
            until_parked(key, 41)
            assert outcome(send(jobs.plain, "unrelated")) == "unrelated"
        assert sorted(map(outcome, results)) == list(range(1, 42))


def test_a_parked_task_outlasts_its_broker_and_acks_late_repeats_a_killed_run(servers, key):
    with quorum_site(servers, "direct") as (worker, send):
        with distributed_lock(key):
            result = send(jobs.acking_late, key, True)
            until_parked(key)
            servers.rabbitmq.kill()
        servers.rabbitmq.start()
        journal.until(key)
        worker.kill()
        journal.let_through(key)
        worker.start()
        assert outcome(result) == 2
