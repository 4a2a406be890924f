"""What a quorum makes of members that disagree, and which members it accepts."""

import threading

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_dlock import LockBusy, LockUnavailable, distributed_lock, held_locks, revoke
from django_dlock.backends import locmem
from django_dlock.backends.quorum import member
from django_dlock.core.settings import DATABASE, MEMORY, get_backend
from lab import Proxy, Redis, wait_until
from tests.faults.operations import ask
from tests.support.children import in_thread
from tests.support.locks import is_free, until_lost, until_waiting
from tests.support.looking import (
    quorum_of,
    renew_in,
    take_and_release,
    token,
    until_renewed,
    until_settled,
)
from tests.support.marks import count_stored
from tests.support.stores import redis_alias

IN_MEMORY = {"BACKEND": MEMORY}


@pytest.fixture
def memories(use):
    """Members with a clock each, which no test can give to a real server."""

    def memories(count, **more):
        names = [f"m{number}" for number in range(count)]
        use(**{"default": quorum_of(*names), **dict.fromkeys(names, IN_MEMORY), **more})
        return [get_backend(name)._store for name in names]

    yield memories
    locmem._stores().clear()


def test_a_minority_of_grants_is_busy_and_given_back(trio, monkeypatch):
    monkeypatch.setattr(member, "STUCK", 2)  # With a member silent, one grant is listed.
    with distributed_lock("a", using="one") as one, distributed_lock("a", using="two") as two:
        assert not is_free("a")
        trio.until_holders("a", [token(one)], [token(two)], [])
        assert held_locks("default") == []


@pytest.mark.parametrize("dead", [0, 1])
def test_split_votes_neither_overlap_nor_starve_anyone(trio, dead):
    for link, delay in zip(trio.links, (0, 0.001, 0.003), strict=True):
        link.delay(delay)
    for server in trio.servers[:dead]:
        server.kill()
    inside, fences, turns = threading.Lock(), [], [0] * 6

    def compete(number):
        # Each goes on until all have had their turns, so the slowest always has rivals.
        while min(turns) < 5:
            with distributed_lock("a", wait=30) as lease:
                assert inside.acquire(blocking=False)
                fences.append(lease.fence)
                turns[number] += 1
                inside.release()

    for rival in [in_thread(compete, number) for number in range(len(turns))]:
        rival.result(90)
    assert fences == sorted(set(fences))


@pytest.mark.parametrize("ending", ["release", "death", "sharing", "mending"])
def test_fences_rise_after_a_member_whose_clock_is_ahead_is_replaced(memories, ending):
    ahead, second, _ = memories(3)
    # Sharing involves no expiry, so even a clock that is a little ahead has to be allowed for.
    lead = (5 if ending in ("release", "sharing") else 3600) * 10**6
    terms = {"ttl": 30 if ending in ("release", "sharing") else 1.8, "shared": ending == "sharing"}
    ahead._epoch += lead
    with distributed_lock("a", using="m2").acquire():
        first = distributed_lock("a", **terms).acquire()
        until_settled()  # Or the third member may get the bid late, and grant it.
    fence = first.fence
    if ending == "release":
        first.release()
    elif ending == "death":
        del first
    elif ending == "mending":
        until_renewed(first, at_once=True)
        del first
        second.records.clear()
        second._last = 0
    ahead.records, ahead._epoch, ahead._last = {}, ahead._epoch - lead, 0
    # Only where the lease has been spread is the third member left to remember its fence.
    with distributed_lock("a", using="m0").acquire():
        assert take_and_release("a", **terms) > fence


def test_a_semaphore_needs_so_many_members_that_a_third_holder_cannot_fit(memories):
    memories(5)
    with distributed_lock("a", using="m0").acquire():
        # With three votes each, three holders would fit: on 012, 123 and 034.
        with distributed_lock("a", using="m1").acquire():
            assert is_free("a")
            assert not is_free("a", limit=2)
        leases = [distributed_lock("a", limit=2, wait=0).acquire() for _ in range(2)]
    assert not is_free("a", limit=2)
    assert len(held_locks("default")) == len(leases)


def test_a_semaphore_on_three_members_needs_all_three_and_readers_need_two(trio):
    trio.servers[0].kill()
    with pytest.raises(LockUnavailable, match="needs 3 of its 3 members"):
        take_and_release("a", limit=2)
    with distributed_lock("b", shared=True):
        assert is_free("b", shared=True)
        assert not is_free("b")


def test_a_revoked_lease_is_not_mended(trio):
    lease = trio.hold_on_the_first_two("a")
    assert revoke(*held_locks("default"))
    renew_in(0, lease)
    until_lost(lease)
    trio.until_holders("a", [], [], [])


def test_a_ticket_is_not_refused_but_unavailable_when_the_vote_is_open(trio):
    lease = trio.hold_on_the_first_two("a")
    trio.servers[0].kill()
    with pytest.raises(LockUnavailable):
        lease.detach(30)


def test_a_quorum_can_be_a_member(memories):
    inner = quorum_of("m0", "m1", "m2")
    stores = memories(4, default=quorum_of("inner", "m3"), inner=inner)
    with distributed_lock("a") as lease:
        waiter = in_thread(lambda: take_and_release("a", wait=30))
        until_waiting("a", 1)
        until_renewed(lease, at_once=True)
        with pytest.raises(LockBusy):
            distributed_lock("a", using="inner", wait=0).acquire()
    assert waiter.result(30) > lease.fence
    wait_until(lambda: not any(store.records for store in stores), "nothing to be left", 5)


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ({"default": quorum_of("a")}, "at least two"),
        ({"default": quorum_of("a", 1)}, "at least two"),
        ({"default": quorum_of("a", "missing")}, "no alias 'missing'"),
        ({"default": quorum_of("a", "b", "a")}, "are one store"),
        ({"default": quorum_of("a", "default")}, "its own member"),
        ({"default": quorum_of("a", "c"), "c": quorum_of("b", "default")}, "its own member"),
        ({"default": quorum_of("a", "c"), "c": quorum_of("a", "b")}, "are one store"),
    ],
)
def test_unsound_members_are_refused(use, aliases, message):
    use(a=IN_MEMORY, b=IN_MEMORY, **aliases)
    with pytest.raises(ImproperlyConfigured, match=message):
        take_and_release("a")


@pytest.mark.parametrize("disguise", ["database", "host", "proxy"])
def test_two_aliases_for_one_redis_are_refused(use, stack, disguise):
    server = stack.enter_context(Redis())
    other = {
        "database": server.url(1),
        "host": server.url().replace("127.0.0.1", "localhost"),
        "proxy": f"redis://127.0.0.1:{stack.enter_context(Proxy(server.port)).port}",
    }[disguise]
    use(default=quorum_of("a", "b"), a=redis_alias(server.url()), b=redis_alias(other))
    with pytest.raises(ImproperlyConfigured, match="are one store"):
        take_and_release("a")
    wait_until(lambda: not count_stored(server.client()), "the grants to be undone", 10)


def test_two_aliases_for_one_database_server_are_refused(use, servers):
    entry = servers.database("postgres", "locks")
    use(
        databases={"here": entry, "there": {**entry, "HOST": "localhost"}},
        default=quorum_of("a", "b"),
        a={"BACKEND": DATABASE, "OPTIONS": {"database": "here"}},
        b={"BACKEND": DATABASE, "OPTIONS": {"database": "there"}},
    )
    with pytest.raises(ImproperlyConfigured, match="are one store"):
        take_and_release("a")


def test_a_member_that_withholds_a_command_is_refused_until_that_is_put_right(trio):
    def refused():
        try:
            take_and_release("a")
        except ImproperlyConfigured as error:
            return "withholds" in str(error)
        return False

    ask(trio.servers[0], "ACL", "SETUSER", "default", "-time")
    wait_until(refused, "the refusal", 20)
    ask(trio.servers[0], "ACL", "SETUSER", "default", "+time")
    wait_until(lambda: not refused(), "locking to go on", 20)
