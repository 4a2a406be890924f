"""A store that is down, silent or cut off."""

import asyncio
import threading
import time

import pytest

from django_dlock import LockLost, LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.base import Backend
from django_dlock.core.grant import Grant, registry
from django_dlock.core.settings import get_backend
from lab import wait_until
from tests.support.children import in_thread
from tests.support.locks import hold, is_free, until_lost
from tests.support.looking import renew_in, until_refused


def test_a_store_that_is_down_is_unavailable_and_the_body_does_not_run(link):
    assert is_free("a")
    link.cut()
    with pytest.raises(LockUnavailable, match="'default' is unavailable") as error:
        with distributed_lock("a", wait=None):
            pytest.fail("The body ran.")
    assert error.value.name == "a"
    link.heal()
    assert is_free("a")


def test_no_call_hangs_on_a_silent_store(link):
    async def crowd():
        attempts = [distributed_lock(f"n{n}", wait=None).aacquire() for n in range(100)]
        return await asyncio.gather(*attempts, return_exceptions=True)

    leases = [in_thread(distributed_lock(f"warm{n}").acquire) for n in range(4)]
    for lease in leases:
        lease.result().release()
    link.blackhole()
    alone, many = (
        in_thread(distributed_lock("a", wait=None).acquire),
        in_thread(asyncio.run, crowd()),
    )
    assert isinstance(alone.exception(30), LockUnavailable)
    assert {type(error) for error in many.result(30)} == {LockUnavailable}


def test_a_grant_whose_reply_was_lost_is_released(link):
    assert is_free("a")
    link.drop_replies()
    attempt = in_thread(distributed_lock("a", ttl=300).acquire)
    wait_until(lambda: attempt.done() or link.store.size(), "the grant")
    link.cut()
    assert isinstance(attempt.exception(30), LockUnavailable)
    link.heal()
    wait_until(lambda: link.store.size() == 0, "the token to be released", 20)


def test_a_grant_that_is_sent_twice_is_one_grant(link):
    assert is_free("a")
    link.drop_replies()
    attempt = in_thread(distributed_lock("a", wait=0).acquire)
    wait_until(lambda: attempt.done() or link.store.size(), "the grant")
    link.heal()  # It closes the connection that lost a reply.
    if attempt.exception(30) is None:
        attempt.result().release()
    else:  # It was not the grant's reply, or the machine was too slow for a second try.
        assert isinstance(attempt.exception(), LockUnavailable)
    wait_until(lambda: link.store.size() == 0, "the store to be empty", 20)


def test_dropped_connections_go_unnoticed(link):
    with distributed_lock("a"):
        link.cut()
        link.heal()
    assert is_free("a")


def test_a_lock_survives_an_outage_of_a_third_of_its_lease(link):
    with distributed_lock("a", ttl=3) as lease:
        first_deadline = lease.grants[0].deadline
        link.cut()
        wait_until(lambda: lease.remaining < 1.7, "a renewal to fail")
        link.heal()
        wait_until(lambda: lease.lost or lease.grants[0].deadline > first_deadline, "a renewal")
        lease.check()


def test_a_holder_that_is_cut_off_learns_it_and_leaves_its_successor_alone(link, child):
    lease = distributed_lock("a", ttl=1).acquire()
    link.blackhole()
    successor = child(hold, "a", {"ttl": 100}, **link.direct)
    fence = successor.receive()
    assert lease.lost
    link.heal()
    with pytest.raises(LockLost):
        lease.release()
    [info] = held_locks()
    assert info.fence == fence
    assert info.held_for + info.remaining == pytest.approx(100, abs=0.1)


def test_a_failed_release_stops_renewal_and_is_tried_again(link):
    with distributed_lock("a", ttl=300) as lease:
        link.cut()
    assert lease.grants[0].bid.token not in registry().grants
    assert link.store.size() == 1
    link.heal()
    wait_until(lambda: link.store.size() == 0, "the release", 20)


def test_renewals_that_fail_are_repeated_with_a_pause(link, monkeypatch):
    sent, renewed = [], Grant.renewed
    monkeypatch.setattr(Grant, "renewed", lambda *args: sent.append(args[1]) or renewed(*args))
    with distributed_lock("a") as lease:
        link.cut()
        renew_in(0, lease)
        wait_until(lambda: len(sent) >= 3, "three attempts")
        link.heal()
    assert sent[2] - sent[0] >= 1


def test_a_lock_on_many_keys_waits_for_a_failing_store_only_once(link, monkeypatch):
    backend, ours, asked = get_backend("default"), threading.get_ident(), []
    release = backend.release
    monkeypatch.setattr(
        backend, "release", lambda bid: asked.append(threading.get_ident()) or release(bid)
    )
    with distributed_lock(list("abcde")):
        link.cut()
    assert asked.count(ours) == 1
    link.heal()
    wait_until(lambda: link.store.size() == 0, "the releases", 20)


def test_a_waiter_rides_out_a_short_outage(link, child):
    holder = child(hold, "a", {}, **link.direct)
    holder.receive()
    waiter = in_thread(distributed_lock("a", wait=60).acquire)
    until_refused("a", 1)
    link.cut()
    holder.send()
    holder.receive()
    link.heal()
    waiter.result(30).release()


def test_a_waiter_gives_up_on_a_long_outage(link, child, monkeypatch):
    monkeypatch.setattr(Backend, "outage", 0.5)
    child(hold, "a", {}, **link.direct).receive()
    waiter = in_thread(distributed_lock("a", wait=None).acquire)
    until_refused("a", 1)
    link.cut()
    assert isinstance(waiter.exception(30), LockUnavailable)


def test_a_silent_store_does_not_starve_another(link, settings):
    settings.DLOCK = {
        **settings.DLOCK,
        "near": {"BACKEND": "django_dlock.backends.locmem.LocMemBackend"},
    }
    far = distributed_lock("a", ttl=0.9).acquire()
    with distributed_lock("a", using="near", ttl=1.7) as near:
        link.blackhole()
        until_lost(far)
        time.sleep(1.1)  # Past its first deadline, with the other renewal still hanging.
        near.check()
    link.heal()


def test_a_store_slower_than_the_lease_grants_nothing(link):
    assert is_free("a")
    link.delay(0.06)
    with pytest.raises(LockUnavailable, match="longer to answer than ttl"):
        distributed_lock("a", ttl=0.1).acquire()


def test_min_hold_outlasts_a_release_that_fails(link):
    with distributed_lock("a", ttl=300, min_hold=100):
        link.cut()
    link.heal()
    wait_until(lambda: held_locks()[0].remaining <= 100, "the lock to be passed on", 20)
    assert not is_free("a")
