"""Time limits, and workers that stop, stall or die."""

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from django_dlock import LockLost, distributed_lock, held_locks
from lab import wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import POOLS, Worker, restore_unacknowledged, site
from tests.support.locks import is_free, until_free
from tests.support.stores import MAIN


def warm_up():
    """A process's first lock imports and connects, which must not eat a test's time limit."""
    outcome(jobs.locked.delay("warm-up"))


class TestPrefork:
    @pytest.fixture(scope="class", params=MAIN, autouse=True)
    @staticmethod
    def worker(request, servers):
        with site(servers, request.param), Worker("prefork", 1):
            warm_up()
            yield

    def test_a_soft_time_limit_frees_the_lock_at_once(self, key):
        result = jobs.locked.apply_async([key, True], soft_time_limit=1)
        assert isinstance(outcome(result), SoftTimeLimitExceeded)
        assert journal.read(key) == [result.id]
        assert is_free(key)

    def test_a_soft_time_limit_ends_a_wait_for_the_lock_and_leaves_the_queue(self, key):
        with distributed_lock(key):
            result = jobs.waiting.apply_async([key], soft_time_limit=1)
            assert isinstance(outcome(result), SoftTimeLimitExceeded)
            assert [info.waiters for info in held_locks("default", key)] == [0]
        assert outcome(jobs.waiting.delay(key)) == 1

    def test_a_hard_time_limit_frees_the_lock_when_its_ttl_is_over(self, key):
        result = jobs.stubborn.apply_async([key], time_limit=1)
        assert isinstance(outcome(result), TimeLimitExceeded)
        assert journal.read(key) == [result.id]
        until_free(key)


class TestGevent:
    @pytest.fixture(scope="class", params=MAIN, autouse=True)
    @staticmethod
    def worker(request, servers):
        with site(servers, request.param), Worker("gevent"):
            warm_up()
            yield

    def test_a_task_that_yields_keeps_its_lock_past_the_ttl(self, key):
        assert outcome(jobs.outlasting_its_ttl.delay(key)) is False

    @pytest.mark.parametrize("query", [False, True])
    def test_a_task_that_does_not_yield_for_two_leases_fails_as_lost(self, key, query):
        assert isinstance(outcome(jobs.hogging.delay(key, query)), LockLost)
        assert journal.read(key) == []

    def test_a_time_limit_frees_the_lock_at_once(self, key):
        result = jobs.locked.apply_async([key, True], time_limit=1)
        journal.until(f"ended:{result.id}")
        assert journal.read(key) == [result.id]
        assert is_free(key)


@pytest.mark.parametrize("pool", POOLS)
def test_the_task_of_a_killed_worker_meets_its_own_lock_and_runs_after_it(servers, key, pool):
    with site(servers, "redis"), Worker(pool, 2) as worker:
        result = jobs.acking_late.delay(key, pause=True)
        journal.until(key)
        worker.kill()
        restore_unacknowledged()
        journal.let_through(key)
        worker.start()
        assert outcome(result) == 2
        journal.until_succeeded(result)
        assert journal.read(f"ended:{result.id}")[-1] == "SUCCESS"


def test_a_parked_task_survives_a_deploy(servers, key):
    with site(servers, "redis"), Worker("prefork", 2) as worker:
        with distributed_lock(key):
            result = jobs.locked.delay(key)
            journal.until(f"retried:{result.id}")
            worker.shut_down()
        worker.start()
        assert outcome(result) == 1


def test_a_running_unique_task_keeps_its_marker_until_its_worker_is_killed(servers, key):
    with site(servers, "redis", TTL=2), Worker("threads", result_backend=None) as worker:
        result = jobs.unique_to_the_end.delay(key, pause=True)
        journal.until(key)
        with distributed_lock(key, min_hold=2.1):
            pass
        until_free(key)  # By the store's clock, more than a ttl has gone by.
        assert jobs.unique_to_the_end.delay(key).id == result.id
        worker.kill()
        wait_until(lambda: not held_locks(), "the marker to expire", 20)
