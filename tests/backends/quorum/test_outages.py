"""A quorum whose members die, hang, restart or answer late."""

import asyncio
import threading
import time

import pytest

from django_dlock import (
    LockBusy,
    LockLost,
    LockUnavailable,
    distributed_lock,
    force_release,
    held_locks,
    resume_lease,
)
from django_dlock.backends.quorum import election, member, poll
from django_dlock.core.settings import get_backend
from lab import Redis, wait_until
from tests.backends.quorum.trio import MEMBERS
from tests.support.children import in_thread
from tests.support.locks import is_free, until_lost, until_waiting
from tests.support.looking import (
    holders,
    quorum_of,
    renew_in,
    take_and_release,
    token,
    until_refused,
    until_renewed,
    until_settled,
)
from tests.support.marks import as_if_long_in_use, count_stored
from tests.support.stores import redis_alias


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_everything_works_without_a_minority(trio, fault):
    getattr(trio.servers[0], fault)()
    with distributed_lock("a", ttl=1.8) as lease:
        waiter = in_thread(lambda: take_and_release("a", wait=30))
        until_waiting("a", 1)
        until_renewed(lease)
        assert not is_free("a")
    assert waiter.result(30) > lease.fence
    resume_lease(distributed_lock("a").acquire().detach(30)).release()
    asyncio.run(distributed_lock("a").aacquire())
    assert force_release(*held_locks("default"))
    assert is_free("a")


def test_no_call_waits_for_a_silent_minority_and_its_backlog_is_bounded(trio, use, monkeypatch):
    urls = [f"{server.url()}?socket_timeout=90" for server in trio.servers]
    use(default=quorum_of(*MEMBERS), **dict(zip(MEMBERS, map(redis_alias, urls), strict=True)))
    silent = get_backend("default")._members[0]
    take_and_release("connect")
    until_settled()
    # Nothing times out now, so a call that waited for the member would not come back.
    monkeypatch.setattr(member, "STUCK", 90)
    monkeypatch.setattr(poll, "GIVE_UP", 90)
    trio.servers[0].freeze()
    in_thread(lambda: [take_and_release(f"n{number}") for number in range(20)]).result(40)
    monkeypatch.setattr(member.Member, "stuck", property(lambda each: each is silent))
    before = len(silent.backlog)
    in_thread(lambda: [take_and_release(f"m{number}") for number in range(300)]).result(40)
    assert member.BACKLOG <= len(silent.backlog) <= before + 2
    trio.servers[0].thaw()
    wait_until(lambda: not silent.backlog, "the member to catch up")
    assert count_stored(trio.servers[0].client()) == 0


def test_a_member_whose_replica_stalls_is_outvoted(trio, stack, use):
    replica = stack.enter_context(Redis(replica_of=trio.servers[0]))
    as_if_long_in_use(trio.servers[0].client())
    use(**trio.dlock)
    take_and_release("a")
    until_settled()
    replica.freeze()
    with distributed_lock("a") as lease:
        assert holders(trio.servers[1], "a") == [token(lease)]
    trio.until_holders("a", [], [], [])


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_without_a_majority_nothing_is_granted_and_the_holder_is_told(trio, fault):
    lease = distributed_lock("held", ttl=1.5).acquire()
    for server in trio.servers[:2]:
        getattr(server, fault)()
    listing = in_thread(held_locks, "default")
    with pytest.raises(LockUnavailable, match="needs 2 of its 3 members"):
        take_and_release("a")
    wait_until(lambda: not holders(trio.servers[2], "a"), "the lone grant to be undone", 10)
    assert isinstance(listing.exception(30), LockUnavailable)
    until_lost(lease)


def test_a_crowd_of_coroutines_is_not_failed_one_timeout_at_a_time(trio):
    async def crowd():
        attempts = [distributed_lock(f"n{number}").aacquire() for number in range(300)]
        return await asyncio.gather(*attempts, return_exceptions=True)

    for server in trio.servers[:2]:
        server.freeze()
    assert {type(outcome) for outcome in asyncio.run(crowd())} == {LockUnavailable}


def test_a_waiter_rides_out_the_loss_of_the_majority(trio):
    with distributed_lock("a"):
        waiter = in_thread(lambda: take_and_release("a", wait=60))
        until_refused("a", 1)
        for link in trio.links[:2]:
            link.cut()
        wait_until(lambda: trio.members[0].stuck, "the waiter to notice")
    for link in trio.links[:2]:
        link.heal()
    assert waiter.result(20)


@pytest.mark.usefixtures("inspected_once", "no_sweeps")
def test_a_failed_attempt_is_undone_where_its_reply_was_lost_and_spares_other_tokens(trio):
    with distributed_lock("a", using="three") as other:
        trio.links[0].drop_replies()
        with pytest.raises(LockBusy):
            distributed_lock("a", wait=0).acquire()
        wait_until(lambda: holders(trio.servers[0], "a"), "the write whose reply is lost")
        wait_until(lambda: trio.members[0].failed_at > 0, "its timeout")
        trio.links[0].cut()
        wait_until(lambda: not trio.members[0].backlog, "the undoing to fail as well")
        trio.links[0].heal()
        trio.until_holders("a", [], [], [token(other)])


def test_a_waiter_that_gives_up_leaves_the_queue_of_a_member_that_is_spared(trio, monkeypatch):
    first, seen = trio.members[0], []

    def waiters():
        wait_until(lambda: not first.backlog, "the member to catch up")
        return held_locks("one")[0].waiters

    def stuck_once_it_has_the_waiter(each):
        if each is first and not seen and waiters():
            seen.append(True)
        return each is first and bool(seen)

    with distributed_lock("a") as lease:
        trio.until_holders("a", *[[token(lease)]] * 3)
        with monkeypatch.context() as patch, pytest.raises(LockBusy):
            patch.setattr(election, "BACKLOG", 0)
            patch.setattr(member.Member, "stuck", property(stuck_once_it_has_the_waiter))
            distributed_lock("a", wait=1).acquire()
        assert seen
        assert waiters() == 0


def test_a_release_that_a_member_missed_reaches_it_when_it_is_back(trio):
    with distributed_lock("a", ttl=600) as lease:
        trio.until_holders("a", *[[token(lease)]] * 3)
        trio.links[0].cut()
    wait_until(lambda: not trio.members[0].backlog, "the release to fail")
    assert holders(trio.servers[0], "a") == [token(lease)]
    trio.links[0].heal()
    trio.until_holders("a", [], [], [])


def test_a_member_that_may_yet_get_a_release_does_not_vote_for_that_bid_again(trio, monkeypatch):
    first, unanswered = trio.members[0].backend, threading.Event()

    def release_unanswered(bid):
        monkeypatch.undo()
        unanswered.set()
        raise LockUnavailable("No answer.")

    wait_until(lambda: not trio.members[0].backlog, "earlier releases to end")
    monkeypatch.setattr(first, "release", release_unanswered)
    with distributed_lock("a", using="two"), distributed_lock("a", using="three") as blocker:
        waiter = in_thread(lambda: distributed_lock("a", wait=60).acquire())
        assert unanswered.wait(30), "The lone grant was not undone."
        blocker.release()
        with pytest.raises(TimeoutError):
            waiter.result(1.5)
    with waiter.result(30) as lease:
        trio.until_holders("a", [], [token(lease)], [token(lease)])


def test_a_lease_on_two_members_survives_the_death_of_one_of_them(trio):
    with trio.hold_on_the_first_two("a") as lease:
        trio.servers[0].kill()
        until_renewed(lease, times=1, at_once=True)
        assert holders(trio.servers[2], "a") == [token(lease)]
        assert not is_free("a")
    assert is_free("a")


def test_a_lease_outlives_restarts_of_every_member_in_turn(trio):
    trio.links[0].delay(0.02)  # Its answers come after a renewal has been decided.
    with distributed_lock("a", ttl=3) as lease:
        trio.until_holders("a", *[[token(lease)]] * 3)
        for server in trio.servers:
            server.kill()
            server.start()
            trio.until_holders("a", *[[token(lease)]] * 3)
        assert not is_free("a")


def test_a_lease_that_ends_while_it_is_being_spread_leaves_nothing(trio, monkeypatch):
    lease, spread = trio.hold_on_the_first_two("a"), threading.Event()
    third = trio.members[2].backend
    acquire = third.acquire

    def overtaken(bid):
        in_thread(lease.release).result(30)
        bid.ttl = 600
        answer = acquire(bid)
        spread.set()
        return answer

    monkeypatch.setattr(third, "acquire", overtaken)
    renew_in(0, lease)
    assert spread.wait(30)
    wait_until(lambda: not trio.members[2].backlog, "the spreading to end")
    trio.until_holders("a", [], [], [])


def test_a_member_that_restarts_empty_neither_outvotes_the_holder_nor_delays_others(trio):
    lease = trio.hold_on_the_first_two("a", ttl=600)
    trio.servers[0].restart_empty()
    trio.links[1].delay(0.03)  # The only member that knows the holder answers last.
    assert is_free("b")
    assert get_backend("one").grace_left("b")
    assert not is_free("a")
    assert holders(trio.servers[0], "a") == [token(lease)]


@pytest.mark.parametrize("second", ["cut off", "empty"])
def test_a_holder_outlasts_a_restart_and_a_second_failure_together(trio, second):
    with trio.hold_on_the_first_two("a", ttl=600) as lease:
        trio.servers[0].restart_empty()
        trio.links[1].cut() if second == "cut off" else trio.servers[1].restart_empty()
        assert not is_free("a")
        lease.check()


def test_a_holder_that_was_away_is_not_put_back_where_another_may_have_come_and_gone(
    trio, monkeypatch
):
    monkeypatch.setattr("django_dlock.core.grant.LOOK_INTERVAL", 600)
    lease = trio.hold_on_the_first_two("a", ttl=600)
    trio.servers[0].restart_empty()
    trio.links[1].cut()
    assert is_free("a")
    trio.links[1].heal()
    trio.links[0].cut()  # Now one member has the lease, one is free, and the third is silent.
    [grant] = lease.grants
    assert get_backend("default").renew([grant.bid]) == [None]
    trio.links[0].heal()
    with pytest.raises(LockLost):
        lease.check()


def test_a_lease_counts_from_before_the_members_were_asked(trio):
    for link in trio.links[:2]:
        link.delay(0.2)
    asked = time.monotonic()
    with distributed_lock("a", ttl=30) as lease:
        assert time.monotonic() - asked > 0.4
        assert lease.remaining < 30 * 0.99 - 0.4
    with pytest.raises(LockUnavailable):
        take_and_release("b", ttl=0.3)
