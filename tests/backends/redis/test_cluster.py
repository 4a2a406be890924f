"""A Redis Cluster of three shards."""

import itertools
from contextlib import ExitStack

import pytest

from django_dlock import LockBusy, LockUnavailable, distributed_lock, held_locks
from lab import Cluster, Redis, wait_until
from tests.faults.operations import Migration, ask, until_promoted
from tests.faults.topologies import count_keys, key_of
from tests.support.children import in_thread
from tests.support.locks import is_free, until_it_answers, until_lost, until_waiting
from tests.support.looking import (
    holders,
    renew_in,
    take_and_release,
    token,
    until_refused,
    until_renewed,
)
from tests.support.marks import as_if_long_in_use
from tests.support.stores import redis_alias


@pytest.fixture(scope="module")
def unreplicated():
    """It never gives a node up, so a frozen one takes only its own slots with it."""
    with Cluster(node_timeout=600, password="secret") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def replicated():
    with Cluster(replicas=1, node_timeout=1.5) as cluster:
        yield cluster


def _using(cluster, use):
    for primary in cluster.primaries:
        as_if_long_in_use(primary.client())
    use(default=redis_alias(cluster.url(), cluster=True))
    yield cluster
    cluster.thaw()
    cluster.start()
    for primary in cluster.primaries:
        ask(primary, "FLUSHALL")


@pytest.fixture
def shards(unreplicated, use):
    yield from _using(unreplicated, use)


@pytest.fixture
def cluster(replicated, use):
    yield from _using(replicated, use)


def shard_of(cluster, name):
    return cluster.primary_for(key_of(name))


def name_elsewhere(cluster, primary):
    return next(n for n in map(str, itertools.count()) if shard_of(cluster, n) is not primary)


def test_names_spread_over_the_shards_and_are_listed_from_all(shards):
    names = sorted(f"n{number}" for number in range(60))
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(distributed_lock(name))
        assert all(map(count_keys, shards.primaries))
        assert [info.name for info in held_locks("default")] == names


def test_holding_waiting_and_listing_work_at_every_stage_of_a_migration(shards):
    with distributed_lock("a", ttl=1.8) as lease:
        waiter = in_thread(lambda: take_and_release("a", wait=60))
        until_waiting("a", 1)
        migration = Migration(shards, key_of("a"))
        for stage in (lambda: None, migration.move_key, migration.finish):
            stage()
            until_renewed(lease)
            assert not is_free("a")
            assert [(info.name, info.waiters) for info in held_locks("default")] == [("a", 1)]
        assert holders(migration.target, "a") == [token(lease)]
    assert waiter.result(30) > lease.fence
    assert {"errorstat_ASK", "errorstat_MOVED"} <= migration.source.info("errorstats").keys()


def test_a_free_name_is_taken_and_handed_on_while_its_slot_migrates(shards):
    take_and_release("b")
    migration = Migration(shards, key_of("b"))
    with distributed_lock("b", wait=0) as lease:
        with pytest.raises(LockBusy):
            distributed_lock("b", wait=0.05).acquire()
        waiter = in_thread(lambda: take_and_release("b", wait=30))
        until_waiting("b", 1)
    assert waiter.result(30) > lease.fence
    migration.finish()
    assert not any(map(count_keys, shards.primaries))


def test_a_frozen_shard_does_not_starve_the_renewals_on_the_others(shards):
    frozen = shard_of(shards, "a")
    healthy = name_elsewhere(shards, frozen)
    doomed = distributed_lock("a", ttl=2).acquire()
    with distributed_lock(healthy, ttl=2) as lease:
        frozen.freeze()
        until_lost(doomed)
        with pytest.raises(LockUnavailable):
            take_and_release("a")
        until_renewed(lease)


@pytest.mark.usefixtures("slow_failover")
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_holders_and_waiters_carry_on_when_their_shard_fails_over(cluster, fault):
    old = shard_of(cluster, "a")
    [new] = cluster.replicas_of(old)
    with distributed_lock("a", ttl=45) as lease:  # Time for several elections.
        waiter = in_thread(lambda: take_and_release("a", wait=60))
        until_refused("a", 1)
        renew_in(1, lease)  # While its shard is down.
        getattr(old, fault)()
        until_promoted(new)
        until_renewed(lease, times=1, at_once=True)
        assert holders(new, "a") == [token(lease)]
        until_it_answers()  # The other shards hear of the promotion a moment later.
        assert [info.name for info in held_locks("default")] == ["a"]
        assert not waiter.done()
    assert waiter.result(60) > lease.fence
    assert held_locks("default") == []


def test_a_planned_failover_costs_no_call(cluster):
    old = shard_of(cluster, "a")
    [new] = cluster.replicas_of(old)
    with distributed_lock("a"):
        ask(new, "CLUSTER", "FAILOVER")
        wait_until(lambda: is_free("a") or old.is_in_sync(), "the old primary to follow")
        assert not is_free("a")
    assert holders(new, "a") == []


def test_a_grant_that_the_shards_replica_lacks_is_unavailable_and_undone(cluster):
    primary = shard_of(cluster, "a")
    other = name_elsewhere(cluster, primary)
    cluster.replicas_of(primary)[0].freeze()
    with pytest.raises(LockUnavailable, match="had to acknowledge"):
        take_and_release("a")
    assert holders(primary, "a") == []
    assert is_free(other)


def test_a_server_that_is_no_cluster_or_has_no_slots_is_unavailable(use, stack):
    for arguments in ((), ("--cluster-enabled", "yes")):
        use(default=redis_alias(stack.enter_context(Redis(*arguments)).url(), cluster=True))
        with pytest.raises(LockUnavailable):
            take_and_release("a")
