"""A primary and its replicas, behind one address."""

import asyncio

import pytest

from django_dlock import LockUnavailable, distributed_lock
from lab import Proxy, Redis, wait_until
from tests.faults.operations import ask, follow, promote
from tests.support.children import in_thread
from tests.support.locks import hold, is_free, until_lost, until_waiting
from tests.support.looking import holders, take_and_release, token, until_refused, until_renewed
from tests.support.marks import as_if_long_in_use
from tests.support.stores import redis_alias


class Deployment:
    def __init__(self, stack, use, count, **options):
        self.primary = stack.enter_context(Redis())
        self.links = [stack.enter_context(Proxy(self.primary.port)) for _ in range(count)]
        self.replicas = [stack.enter_context(Redis(replica_of=link)) for link in self.links]
        as_if_long_in_use(self.primary.client())
        self._address = stack.enter_context(Proxy(self.primary.port))
        use(default=redis_alias(f"redis://127.0.0.1:{self._address.port}", **options))

    def fail_over(self, index=0):
        self.primary.kill()
        self.links[index].cut()
        promote(self.replicas[index])
        self._address.target_port = self.replicas[index].port


@pytest.fixture
def deploy(stack, use):
    return lambda count=1, **options: Deployment(stack, use, count, **options)


def test_without_replicas_nothing_waits_for_them(deploy):
    site = deploy(0)
    take_and_release("a")
    assert "cmdstat_wait" not in site.primary.info("commandstats")


@pytest.mark.parametrize("replicas", ["auto", 1])
def test_a_grant_that_the_replica_lacks_is_unavailable_and_undone(deploy, child, replicas):
    site = deploy(replicas=replicas)
    site.replicas[0].freeze()
    with pytest.raises(LockUnavailable, match="1 replicas had to acknowledge"):
        with distributed_lock("a"):
            pytest.fail("The body ran.")
    assert holders(site.primary, "a") == []
    site.replicas[0].thaw()
    assert child(hold, "a", {"wait": 0}).receive()


def test_a_coroutine_waits_for_the_replica_too(deploy):
    site = deploy()
    site.replicas[0].freeze()
    with pytest.raises(LockUnavailable):
        asyncio.run(distributed_lock("a").aacquire())
    assert holders(site.primary, "a") == []


def test_a_hand_off_counts_only_once_the_replica_has_it(deploy):
    site = deploy()
    with distributed_lock("a"):
        waiter = in_thread(lambda: take_and_release("a", wait=2.5))
        until_waiting("a", 1)
        until_refused("a", 1)
        site.replicas[0].freeze()
    with pytest.raises(LockUnavailable):
        waiter.result(30)
    wait_until(lambda: not holders(site.primary, "a"), "the grant to be undone", 10)


def test_a_waiter_rides_out_a_replica_that_stalls_for_a_while(deploy):
    site = deploy()
    with distributed_lock("a"):
        waiter = in_thread(lambda: take_and_release("a", wait=30))
        until_waiting("a", 1)
        site.replicas[0].freeze()
    wait_until(lambda: holders(site.primary, "a"), "the unacknowledged grant")
    with pytest.raises(TimeoutError):
        waiter.result(1.3)
    site.replicas[0].thaw()
    assert waiter.result(30)


def test_a_renewal_that_the_replica_lacks_does_not_extend_the_lease(deploy):
    site = deploy()
    lease = distributed_lock("a", ttl=1.5).acquire()
    site.replicas[0].freeze()
    until_lost(lease)


def test_a_holder_keeps_its_lock_when_the_primary_dies(deploy):
    site = deploy()
    site.links[0].delay(0.1)
    with distributed_lock("a") as lease:
        site.fail_over()
        assert not is_free("a")
        until_renewed(lease, at_once=True)
    assert take_and_release("a", wait=0) > lease.fence


def test_a_replica_that_is_loading_its_snapshot_is_not_waited_for(deploy, stack):
    site = deploy(0)
    site.primary.client().mset({f"key{number}": number for number in range(20_000)})
    loading = stack.enter_context(Redis("--key-load-delay", "5000"))
    with distributed_lock("a", ttl=1.5) as lease:
        ask(loading, "REPLICAOF", site.primary.host, site.primary.port)

        def listed():
            return site.primary.info("replication").get("slave0", {}).get("state") == "online"

        wait_until(listed, "the primary to list the replica as online")
        until_renewed(lease, times=3)
        assert take_and_release("b")
    assert "cmdstat_wait" not in site.primary.info("commandstats")
    assert site.primary.info("replication")["slave0"]["offset"] == 0


def test_auto_goes_on_without_a_replica_that_has_died_and_counts_it_again_when_back(deploy):
    site = deploy()
    take_and_release("a")
    site.replicas[0].kill()
    take_and_release("a")
    site.replicas[0].start()
    wait_until(site.replicas[0].is_in_sync, "the replica to be back")
    site.replicas[0].freeze()
    with pytest.raises(LockUnavailable):
        wait_until(lambda: not take_and_release("a"), "the replica to be missed", 10)


def test_a_strict_number_does_not_go_on_without_its_replica(deploy):
    site = deploy(replicas=1)
    site.replicas[0].kill()
    with pytest.raises(LockUnavailable):
        take_and_release("a")


@pytest.mark.parametrize("replicas", ["auto", 2])
def test_requiring_both_replicas_refuses_the_lock_while_one_stalls(deploy, replicas):
    site = deploy(2, replicas=replicas)
    site.links[1].blackhole()
    with pytest.raises(LockUnavailable, match="2 replicas had to acknowledge"):
        take_and_release("a")


@pytest.mark.parametrize(("count", "replicas"), [(1, 0), (2, 1)])
def test_a_holder_keeps_its_lock_on_a_replica_that_did_not_acknowledge_it(deploy, count, replicas):
    site = deploy(count, replicas=replicas)
    site.links[-1].blackhole()
    with distributed_lock("a") as lease:
        site.fail_over(-1)
        for other in site.replicas[:-1]:
            follow(other, site.replicas[-1].port)
        assert not is_free("a")
        assert holders(site.replicas[-1], "a") == [token(lease)]
