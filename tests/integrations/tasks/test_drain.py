"""Three hundred tasks over five keys."""

import pytest

from django_dlock import held_locks
from lab import wait_until
from tests.integrations.tasks.batches import drain
from tests.integrations.tasks.workers import BROKER, POOLS, Worker, site
from tests.support.stores import MAIN


def until_idle(servers):
    broker = servers.redis.client(BROKER)
    wait_until(lambda: not broker.exists("celery", "unacked"), "the broker to be empty")


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("pool", POOLS)
def test_each_task_runs_once_and_none_overlaps_another_of_its_key(servers, pool, kind):
    with site(servers, kind), Worker(pool, 8, worker_prefetch_multiplier=0):
        batch = drain()
        until_idle(servers)
        assert batch.numbers() == list(range(300))
        assert batch.overlaps() == []
        assert 300 < batch.deliveries() <= 300 * 2.1
        assert held_locks() == []


@pytest.mark.parametrize("kind", MAIN)
def test_no_late_acknowledged_task_is_lost_when_holders_are_killed_along_the_way(servers, kind):
    with site(servers, kind), Worker("prefork", 8):
        batch = drain(dying={20, 21, 150, 250})
        until_idle(servers)
        assert batch.numbers() == list(range(300))
        assert batch.overlaps() == []
