"""A primary and a replica under three Sentinels, configured through django-redis."""

import asyncio

import pytest

from django_dlock import LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.redis import connection, sentinels
from django_dlock.backends.redis.sentinels import Sentinels
from django_dlock.core.settings import REDIS, get_backend
from lab import wait_until
from tests.faults.operations import ask, force_failover, is_primary
from tests.support.children import in_thread
from tests.support.locks import is_free
from tests.support.looking import (
    holders,
    renew_in,
    take_and_release,
    token,
    until_refused,
    until_renewed,
)
from tests.support.marks import as_if_long_in_use
from tests.support.sentinels import QuickGroup, hurry
from tests.support.stores import sentinel_cache

DB = 1


@pytest.fixture
def deploy(stack, use):
    def deploy(**options):
        group = stack.enter_context(QuickGroup(**options))
        as_if_long_in_use(group.client(DB))
        cache = sentinel_cache(group)
        cache["OPTIONS"]["PASSWORD"] = group.password
        use({"locks": cache}, default={"BACKEND": REDIS, "OPTIONS": {"cache": "locks"}})
        return group

    return deploy


@pytest.fixture
def group(deploy):
    """It fails over only when told to."""
    return deploy()


@pytest.mark.usefixtures("slow_failover")
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_holders_and_waiters_carry_on_when_the_primary_fails(deploy, fault):
    group = deploy(down_after=2, password="secret")
    old = group.primary

    async def wait_on_a_loop():
        async with distributed_lock("a", wait=60) as lease:
            return lease.fence

    with distributed_lock("a", ttl=45) as lease:  # Time for several elections.
        waiters = [in_thread(lambda: take_and_release("a", wait=60))]
        waiters.append(in_thread(asyncio.run, wait_on_a_loop()))
        until_refused("a", 2)
        renew_in(1, lease)  # While the primary is down.
        getattr(old, fault)()
        new = group.wait_for_new_primary(old)
        until_renewed(lease, times=1, at_once=True)
        assert holders(new, "a", DB) == [token(lease)]
        assert not any(waiter.done() for waiter in waiters)
    assert min(waiter.result(60) for waiter in waiters) > lease.fence


@pytest.mark.usefixtures("inspected_once")
@pytest.mark.parametrize("first_call", ["acquire", "renew", "release"])
def test_each_call_passes_from_a_demoted_primary_to_the_new_one(group, first_call):
    old = group.primary
    lease = distributed_lock("held", ttl=60).acquire()
    new = force_failover(group)
    assert is_primary(old)
    if first_call == "acquire":
        with distributed_lock("a", wait=0) as other:
            assert holders(new, "a", DB) == [token(other)]
    elif first_call == "renew":
        until_renewed(lease, at_once=True)
    lease.release()
    assert holders(new, "held", DB) == []


def test_a_demoted_primary_grants_nothing_though_a_sentinel_still_names_it(group):
    old, stale = group.primary, group.sentinels[0]
    stale.kill()
    new = force_failover(group)
    # Back with its old configuration and deaf to the others, as across a partition.
    for node in group.nodes:
        ask(node, "ACL", "SETUSER", "default", "-subscribe", "-publish")
    config = stale.directory / "redis.conf"  # Sentinels also tell each other directly.
    kept = [line for line in config.read_text().splitlines() if not line.startswith("user ")]
    config.write_text("\n".join([*kept, "user default on nopass ~* &* +@all -publish", ""]))
    stale.start()
    assert int(stale.info("sentinel")["master0"]["address"].rpartition(":")[2]) == old.port
    with distributed_lock("a", wait=0) as lease:
        assert (holders(old, "a", DB), holders(new, "a", DB)) == ([], [token(lease)])


@pytest.mark.usefixtures("inspected_once", "no_sweeps")
@pytest.mark.parametrize("call", ["acquire", "renew"])
def test_a_connection_opened_on_old_news_does_not_count(group, monkeypatch, call):
    old, backend, latest = group.primary, get_backend("default"), Sentinels.primary
    ask(old, "ACL", "SETUSER", "default", "-slaveof", "-replicaof")
    ask(old, "CONFIG", "REWRITE")
    force_failover(group)
    old.kill()
    old.start()  # Empty, and a primary for all that it knows. The new one has no replica.

    def from_before_the_failover(*_):
        """What a thread has in hand that was paused between asking and connecting."""
        monkeypatch.setattr(Sentinels, "primary", latest)
        return (old.host, old.port), ""

    with distributed_lock("a") as lease:
        monkeypatch.setattr(Sentinels, "primary", from_before_the_failover)
        backend.close()
        if call == "acquire":
            assert not is_free("a")
        else:
            assert backend.renew([lease.grants[0].bid]) == [True]
        assert "cmdstat_evalsha" in old.info("commandstats")


def hold_back(group, laggard):
    """Keep a replica from being elected, and from following the one that is."""
    leader = group.sentinels[0]
    ask(leader, "SENTINEL", "SET", group.service, "failover-timeout", 60_000)
    ask(laggard, "CONFIG", "SET", "replica-priority", 0)
    ask(laggard, "ACL", "SETUSER", "default", "-slaveof", "-replicaof")

    def priorities():
        with leader.client() as client:
            return [each["slave-priority"] for each in client.sentinel_slaves(group.service)]

    hurry(leader, "INFO-PERIOD")
    wait_until(lambda: 0 in priorities(), "the Sentinel to see the priority")


def test_the_new_primary_is_used_while_another_replica_is_slow_to_follow_it(deploy):
    group = deploy(replicas=2)
    chosen, laggard = group.replicas
    hold_back(group, laggard)
    assert force_failover(group) is chosen
    with distributed_lock("a", wait=0) as lease, group.sentinels[0].client() as client:
        assert holders(chosen, "a", DB) == [token(lease)]
        assert "failover_in_progress" in client.sentinel_master(group.service)["flags"]


def test_a_replica_that_came_back_unseen_and_was_elected_is_found(deploy, monkeypatch):
    monkeypatch.setattr(connection, "INFO_INTERVAL", 0)
    group = deploy(replicas=2)
    old, (chosen, laggard) = group.primary, group.replicas
    hold_back(group, laggard)
    chosen.kill()
    wait_until(lambda: old.info("replication")["connected_slaves"] == 1, "the replica to be missed")
    take_and_release("a")
    group.start()
    assert force_failover(group) is chosen
    with distributed_lock("a", wait=0) as lease:  # The laggard would acknowledge for the old one.
        assert holders(chosen, "a", DB) == [token(lease)]


@pytest.mark.usefixtures("no_sweeps")
def test_a_primary_with_its_replica_goes_on_without_the_sentinels(group, monkeypatch):
    monkeypatch.setattr(connection, "INFO_INTERVAL", 0)
    monkeypatch.setattr(sentinels, "REST", 600)
    take_and_release("a")
    for sentinel in group.sentinels:
        sentinel.kill()
    take_and_release("a")
    asked, view, ours = [], Sentinels._view, get_backend("default")._primary._sentinels
    monkeypatch.setattr(Sentinels, "_view", lambda *args: asked.append(args[0]) or view(*args))
    take_and_release("a")
    assert ours not in asked


def test_a_grant_that_a_hung_replica_lacks_is_unavailable_and_undone(group):
    group.replicas[0].freeze()
    with pytest.raises(LockUnavailable, match="1 replicas had to acknowledge"):
        take_and_release("a")
    assert holders(group.primary, "a", DB) == []


def test_locking_goes_on_without_the_replica_and_one_sentinel(group):
    with distributed_lock("a"):
        group.sentinels[0].freeze()
        group.replicas[0].kill()
        assert not is_free("a")
        assert is_free("b")
        assert [info.name for info in held_locks("default")] == ["a"]


def test_a_primary_cut_off_from_its_replica_and_most_sentinels_grants_nothing(group):
    take_and_release("a")
    for server in (*group.replicas, *group.sentinels[:2]):
        server.kill()
    with pytest.raises(LockUnavailable, match="most Sentinels do not answer"):
        take_and_release("a")


def test_with_no_sentinel_there_is_no_primary_to_ask(group):
    for sentinel in group.sentinels:
        sentinel.kill()
    with pytest.raises(LockUnavailable, match="no Sentinel names a primary for 'locks'"):
        take_and_release("a")
