"""However the store forgets, a live holder keeps its lock and the others go on."""

import pytest

from django_dlock import distributed_lock, held_locks
from tests.backends.grace import sites
from tests.support.children import in_thread
from tests.support.locks import is_free, until_it_answers
from tests.support.looking import take_and_release

KINDS = [
    *(sites.Flush, sites.Restart, sites.Snapshot, sites.Eviction),
    *(sites.StaleReplica, sites.HungPrimary, sites.Sentinel, sites.SentinelRestart),
    *(sites.Cluster, sites.ShardRestart, sites.Standby, sites.PooledStandby),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_live_holder_keeps_its_lock_and_its_fence(site):
    take_and_release("b")
    site.fall_behind()
    with distributed_lock("a", ttl=120) as lease:
        site.forget()
        until_it_answers()
        other = in_thread(lambda: take_and_release("b", wait=0))
        assert not is_free("a")
        assert other.result(30)
        assert [(info.name, info.fence) for info in held_locks()] == [("a", lease.fence)]
        lease.check()
    assert take_and_release("a", wait=0) > lease.fence
