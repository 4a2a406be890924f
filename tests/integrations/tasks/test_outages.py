"""A refused task is not lost while the lock store, the table, the results or the broker fail."""

from types import SimpleNamespace

import pytest
from django.db import connections
from django.test import override_settings

from django_dlock import distributed_lock, held_locks
from django_dlock.parking import rows
from lab import Proxy, wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import BROKER, RESULTS, Worker, site
from tests.support.parking import until_parked
from tests.support.stores import make_store


@pytest.fixture(scope="module", params=["prefork", "gevent"])
def _cuttable(request, servers):
    port = servers.redis.port
    with (
        site(servers, "redis"),
        Proxy(port) as store,
        Proxy(port) as results,
        Proxy(port) as broker,
        Proxy(servers.postgres.port) as database,
    ):
        entry = connections.settings["default"]
        with override_settings(DLOCK=make_store("redis", servers, store.port).dlock):
            worker = Worker(
                request.param,
                settings={"DATABASES": {"default": {**entry, "PORT": database.port}}},
                broker_url=f"redis://{broker.host}:{broker.port}/{BROKER}",
                result_backend=f"redis://{results.host}:{results.port}/{RESULTS}",
                result_backend_transport_options={"retry_policy": {"max_retries": 1}},
            )
        with worker:
            yield SimpleNamespace(
                store=store, results=results, broker=broker, database=database, worker=worker
            )


@pytest.fixture
def links(_cuttable):
    yield _cuttable
    for proxy in (_cuttable.store, _cuttable.results, _cuttable.broker, _cuttable.database):
        proxy.heal()


def test_a_task_comes_back_until_the_lock_store_does(links, key):
    links.store.cut()
    result = jobs.locked.delay(key)
    journal.until(f"retried:{result.id}")
    assert journal.read(key) == []
    links.store.heal()
    assert outcome(result) == 1


def test_a_skip_says_when_the_lock_store_was_the_reason(links, key):
    links.store.cut()
    assert outcome(jobs.skipping.delay(key))["reason"] == "unavailable"
    links.worker.until_logged(f"the lock {key!r} is unavailable")


def test_a_unique_task_that_outlasts_an_outage_of_the_store_leaves_no_marker(links, key):
    links.store.cut()
    result = jobs.unique_and_locked.delay(key)
    journal.until(f"retried:{result.id}")
    links.store.heal()
    assert outcome(result) == 1
    wait_until(lambda: not [info for info in held_locks() if key in info.name], "no marker", 20)


def test_a_task_comes_back_while_the_result_backend_is_down(links, key):
    with distributed_lock(key):
        links.results.cut()
        result = jobs.locked.delay(key)
        journal.until(f"retried:{result.id}")
        links.results.heal()
    assert outcome(result) == 1


# Celery's own reconnecting stalls every greenlet.
@pytest.mark.parametrize("_cuttable", ["prefork"], indirect=True)
def test_a_task_is_parked_while_the_broker_is_down_and_sent_when_it_is_back(links, key, servers):
    with distributed_lock(key):
        result = jobs.late_at_the_lock.delay(key)
        journal.until(f"arrived:{key}")
        broker = servers.redis.client(BROKER)
        wait_until(lambda: not broker.exists("unacked"), "the acknowledgement")
        links.broker.cut()
        journal.let_through(key)
        until_parked(key)
    wait_until(lambda: rows.by_task_id(result.id)[0].state == rows.SENT, "a try at sending")
    links.broker.heal()
    assert outcome(result) == 1


def test_the_worker_keeps_a_task_while_the_database_is_down_and_then_parks_it(links, key):
    with distributed_lock(key):
        links.database.cut()
        result = jobs.locked.delay(key)
        links.worker.until_logged("The worker keeps")
        links.database.heal()
        until_parked(key)
    assert outcome(result) == 1


def test_a_task_whose_lock_is_free_runs_without_the_database(links, key):
    links.database.cut()
    assert outcome(jobs.locked.delay(key)) == 1
