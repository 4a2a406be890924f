"""What comes back during a grace period, and what other callers see of it."""

import asyncio
import threading
import time

import pytest

from django_dlock import (
    LockLost,
    LockUnavailable,
    distributed_lock,
    held_locks,
    resume_lease,
)
from django_dlock.backends import grace
from django_dlock.core import acquire, renewer
from django_dlock.core.grant import registry
from django_dlock.core.settings import get_backend
from django_dlock.integrations.tasks.markers import Marker
from django_dlock.testing import clear_locks, held_by_other
from lab import wait_until
from tests.backends.grace.sites import Flush, PooledStandby, Restart, Snapshot, Standby
from tests.support.children import in_thread
from tests.support.locks import is_free, until_it_answers, until_waiting
from tests.support.looking import take_and_release, until_refused, until_renewed, until_unsure

each_store = pytest.mark.parametrize("kind", [Snapshot, Standby])
after_a_flush = pytest.mark.parametrize("kind", [Flush])


def holders():
    return sorted((info.name, info.fence) for info in held_locks())


@each_store
def test_every_kind_of_hold_comes_back(site, take):
    site.fall_behind()
    leases = [take("slots", limit=2) for _ in "ab"] + [take("book", shared=True) for _ in "abc"]
    take(["x", "y"])
    fence = take_and_release("hourly", min_hold=3600)
    before = holders()
    site.forget()
    assert not is_free("slots", limit=2)
    assert (is_free("book"), is_free("book", shared=True)) == (False, True)
    assert holders() == before
    [rest] = held_locks(name="hourly")
    assert (rest.fence, rest.holder.kind) == (fence, "finished")
    assert 3500 < rest.remaining < 3600
    until_renewed(*leases, times=1, at_once=True)
    leases[0].release()
    assert is_free("slots", limit=2)


@each_store
def test_holders_displace_the_earlier_ones_that_an_old_copy_has(site, take):
    modes = [{}, {"shared": True}, {"limit": 2}]
    pairs = {f"{old}{new}": (old, new) for old in modes for new in modes if old != new or not old}
    earlier = [take(name, **old) for name, (old, _new) in pairs.items()]
    lasting, gone = take("slots", limit=2), take("slots", limit=2)
    site.fall_behind()
    for lease in (*earlier, gone):
        lease.release()
    later = [take(name, **new) for name, (_old, new) in pairs.items()] + [take("slots", limit=2)]
    site.forget()
    take_and_release("other", wait=0)
    # Nothing shows which of a semaphore's earlier holders has gone, so none is displaced.
    assert holders() == sorted((each.name, each.fence) for each in (*later, lasting, gone))
    for lease in later:
        lease.release()
    assert all(map(is_free, pairs))
    assert not is_free("slots", limit=2)


@pytest.mark.parametrize("kind", [Flush, Standby])
def test_waiters_keep_their_order_and_do_not_count_the_pause(site):
    order = []

    def wait(number):
        with distributed_lock("a", wait=30):
            order.append(number)

    site.fall_behind()
    with distributed_lock("a"):
        waiters = []
        for number in range(5):
            waiters.append(in_thread(wait, number))
            until_refused("a", number + 1)
        site.forget()
        until_it_answers()
        until_waiting("a", 5)
    hurried = in_thread(lambda: take_and_release("a", wait=1.5))
    assert hurried.result(30)
    assert order == [0, 1, 2, 3, 4]


@after_a_flush
@pytest.mark.parametrize("ending", ["release", "detach", "min_hold"])
def test_a_holder_that_ends_before_it_has_noticed_has_lost_nothing(site, ending):
    lease = distributed_lock("a", min_hold=60 if ending == "min_hold" else 0).acquire()
    site.forget()
    ticket = lease.detach(60) if ending == "detach" else lease.release()
    assert not lease.lost
    assert holders() == ([] if ending == "release" else [("a", lease.fence)])
    if ticket:
        resume_lease(ticket).release()


@pytest.mark.parametrize("kind", [Restart])
def test_a_holder_outlasts_a_server_that_is_away_for_longer_than_a_grace_period(site):
    with distributed_lock("a") as lease:
        site.server.kill()
        time.sleep(grace.GRACE + 1)
        site.server.start()
        assert not is_free("a")
        lease.check()


@after_a_flush
def test_a_flush_costs_a_ticket(site):
    ticket = distributed_lock("a").acquire().detach(60)
    site.forget()
    with pytest.raises(LockLost):
        resume_lease(ticket)


@pytest.mark.parametrize("kind", [Snapshot])
def test_a_used_ticket_that_an_old_copy_has_does_not_work_again(site):
    ticket = distributed_lock("a").acquire().detach(60)
    site.fall_behind()
    with resume_lease(ticket) as lease:
        site.forget()
        assert isinstance(in_thread(resume_lease, ticket).exception(30), LockLost)
        lease.check()


@after_a_flush
def test_the_rest_of_a_min_hold_is_forgotten_when_it_ends_or_a_test_clears_it(site, monkeypatch):
    take_and_release("cleared", min_hold=3600)
    clear_locks()
    monkeypatch.setattr(renewer, "SWEEP_INTERVAL", 0)
    renewer.renewer()._resting_due = 0
    take_and_release("brief", min_hold=1.5)
    wait_until(lambda: registry().resting, "it to need no more renewals")
    wait_until(lambda: not registry().resting, "its end")
    site.forget()
    assert is_free("cleared")


@pytest.mark.parametrize("kind", [Restart])
def test_a_min_hold_stands_if_its_block_ends_while_the_server_is_away(site):
    with distributed_lock("a", min_hold=3600):
        site.server.kill()
    site.server.start()
    assert not is_free("a")


@after_a_flush
def test_a_holder_outlasts_one_flush_that_keeps_the_server_busy(site):
    with distributed_lock("a") as lease:
        site.link.blackhole()
        site.forget()
        until_unsure(lease)
        site.link.heal()
        lease.check()
        assert not is_free("a")


@pytest.mark.parametrize("kind", [PooledStandby])
def test_a_release_may_be_the_first_to_meet_a_promoted_standby_behind_a_pooler(site, monkeypatch):
    monkeypatch.setattr("django_dlock.core.grant.LOOK_INTERVAL", 600)
    monkeypatch.setattr(renewer, "_sweep", lambda backend: None)
    site.fall_behind()
    with distributed_lock("a") as lease:
        site.forget()
        until_it_answers()
    assert not lease.lost


@pytest.mark.parametrize("kind", [Standby])
def test_a_holder_does_not_wait_for_a_dead_host_while_its_standby_is_up(site, child, monkeypatch):
    backend, connecting = get_backend("default"), threading.Event()
    site.fall_behind()
    rival = child(try_when_told, **site.far())
    with distributed_lock("a") as lease:
        until_renewed(lease, times=1)
        connect = backend._pool._connect
        monkeypatch.setattr(backend._pool, "_connect", lambda: connecting.set() or connect())
        site.server.freeze()
        site.standby.promote()
        assert connecting.wait(30)
        time.sleep(0.1)  # For that attempt to reach the old address.
        site.move_to(site.standby)
        rival.send()
        assert rival.receive() is False


def try_when_told(pipe):
    pipe.recv()
    return is_free("a")


@each_store
def test_a_marker_that_an_old_copy_has_as_queued_goes_when_its_task_ends(site):
    sender = Marker("default", "task", "id", "unique:a")
    sender.reserve(lambda task_id: False)
    sender.confirm(3600)
    site.fall_behind()
    worker = Marker("default", "task", "id", "unique:a", sender.token)
    worker.keep_alive(3600)
    site.forget()
    until_it_answers()
    worker.free()
    assert not holders()


@after_a_flush
def test_a_release_that_overtakes_the_return_leaves_nothing(site, monkeypatch):
    backend, lease = get_backend("default"), distributed_lock("a", ttl=600).acquire()
    reclaim, answers = backend._reclaim, []

    def overtaken(bids):
        monkeypatch.undo()
        in_thread(lease.release).result(30)
        answers.extend(reclaim(bids))
        return answers

    monkeypatch.setattr(backend, "_reclaim", overtaken)
    site.forget()
    wait_until(lambda: answers == [True], "the late return")
    wait_until(lambda: not holders(), "its undoing", 10)


@after_a_flush
def test_one_pause_serves_for_every_name_and_interface(site):
    async def on_a_loop():
        async with distributed_lock("b", wait=0):
            pass

    site.forget()
    coroutine = in_thread(asyncio.run, on_a_loop())
    with held_by_other("a"):
        coroutine.result(30)
    backend, names = get_backend("default"), list(map(str, range(200)))
    time.sleep(0.5)  # The other hashes were marked a moment later than the first.
    assert not any(map(backend.grace_left, names))


@after_a_flush
def test_a_store_that_never_stops_forgetting_is_unavailable(site, monkeypatch):
    monkeypatch.setattr(acquire, "LONGEST_PAUSE", 1)
    site.forget()
    attempt = in_thread(lambda: take_and_release("a", wait=0))
    wait_until(lambda: site.forget() or attempt.done(), "the caller to give up")
    with pytest.raises(LockUnavailable, match="keeps forgetting"):
        attempt.result()


@pytest.mark.parametrize("kind", [Flush, Standby])
def test_thousands_of_holders_come_back_in_time(site, take):
    site.fall_behind()
    for number in range(3000):
        take(f"n{number}")
    site.link.delay(0.001)
    site.forget()
    until_it_answers()
    assert not is_free("n2999")
    site.link.heal()
    assert len(held_locks()) == 3000


@after_a_flush
def test_marks_are_looked_at_only_while_a_lock_has_been_held_for_a_while(site, monkeypatch):
    backend, looks = get_backend("default"), []
    read_marks = backend._read_marks
    monkeypatch.setattr(backend, "_read_marks", lambda names: looks.append(1) or read_marks(names))
    monkeypatch.setattr("django_dlock.core.grant.LOOK_INTERVAL", 60)  # So that every hold is brief.
    until = time.monotonic() + 1.2
    while time.monotonic() < until:
        take_and_release("a")
    assert not looks
    monkeypatch.setattr("django_dlock.core.grant.LOOK_INTERVAL", grace.LOOK_INTERVAL)
    with distributed_lock("a") as lease:
        wait_until(lambda: len(looks) > 1, "two looks")
    wait_until(lambda: not backend._watches, f"the looks for {lease} to end")
