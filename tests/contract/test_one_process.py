"""What every backend promises, seen from one process."""

import asyncio
import gc
import threading
import time
from contextlib import ExitStack

import pytest

from django_dlock import (
    LockBusy,
    LockLost,
    current_lease,
    distributed_lock,
    force_release,
    held_locks,
    revoke,
    signals,
)
from django_dlock.backends.quorum import member
from django_dlock.backends.redis import primary
from django_dlock.core.grant import registry
from django_dlock.core.settings import get_backend
from django_dlock.runtime.flows import run
from lab import wait_until
from tests.support.children import in_thread
from tests.support.locks import is_free, recording, take_away, until_free, until_lost, until_waiting
from tests.support.looking import token, until_settled


@pytest.fixture(autouse=True)
def _healthy_store(store, monkeypatch):
    """No server fails here, so a slow one is waited for."""
    monkeypatch.setattr(member, "STUCK", 2)
    monkeypatch.setattr(primary, "REPLICA_TIMEOUT", 2)


def until_empty(store):
    # A quorum's slowest member may still be at work.
    wait_until(lambda: store.size() == 0, "the store to be empty", 5 * (store.kind == "quorum"))


def test_a_held_name_is_refused_and_a_released_one_takes_no_storage(store):
    with distributed_lock("a") as lease:
        assert (lease.name, lease.lost) == ("a", False)
        assert 25 < lease.remaining <= 30
        assert current_lease() is lease
        assert not is_free("a")
        assert is_free("b")
    until_settled()
    assert is_free("a")
    assert current_lease() is None
    until_empty(store)


def test_the_body_does_not_run_when_the_wait_runs_out(store):
    ran = []
    lock = distributed_lock("a", wait=0.2)
    holder = distributed_lock("a").acquire()
    started = time.monotonic()
    with pytest.raises(LockBusy) as refusal:
        lock(lambda: ran.append("decorator"))()
    assert time.monotonic() - started >= 0.2
    with pytest.raises(LockBusy), lock:
        ran.append("block")
    assert (ran, refusal.value.name) == ([], "a")
    assert [info.waiters for info in held_locks("default")] == [0]
    holder.release()
    until_empty(store)


def test_an_exception_in_the_body_frees_the_lock():
    with pytest.raises(KeyError), distributed_lock("a"):
        raise KeyError
    until_settled()
    assert is_free("a")


def test_names_are_compared_exactly():
    names = ["key", "KEY", "key ", "kéy", "😀", "😁", "a\0b", "a\nb", "\ud800", "}{", "%s", "\\n"]
    names += ["x" * 2000, "x" * 1999 + "y", "' OR 1=1 --"]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(distributed_lock(name, wait=0).acquire())
        assert [info.name for info in held_locks("default")] == sorted(names)


def test_an_overrunning_holder_does_not_free_the_next_ones_lock():
    first = distributed_lock("a", max_hold=1).acquire()
    second = distributed_lock("a").acquire()
    assert first.lost
    assert second.fence > first.fence
    with pytest.raises(LockLost):
        first.release()
    assert not is_free("a")
    second.release()


def test_one_coroutine_does_not_free_anothers_lock():
    async def main():
        second_inside, first_left = asyncio.Event(), asyncio.Event()

        @distributed_lock("a", ttl=1.5)
        async def work(is_first):
            if is_first:
                take_away("a")
                asyncio.get_running_loop().call_soon(start_second)
                await second_inside.wait()
                return None
            second_inside.set()
            await first_left.wait()
            return is_free("a")

        second = []

        def start_second():
            second.append(asyncio.create_task(work(False)))

        with pytest.raises(LockLost):
            await work(True)
        first_left.set()
        assert await second[0] is False

    asyncio.run(main())


def test_a_live_holder_keeps_the_lock_past_its_ttl():
    with distributed_lock("a", ttl=1.7) as lease:
        with pytest.raises(LockBusy):
            distributed_lock("a", wait=1.8).acquire()
        lease.check()


def test_max_hold_ends_a_lease_that_has_been_renewed():
    started = time.monotonic()
    lease = distributed_lock("a", ttl=1.6, max_hold=1.9).acquire()
    with distributed_lock("a"):
        assert time.monotonic() - started > 1.85
        assert (lease.lost, lease.remaining) == (True, 0)


def test_min_hold_keeps_the_name_but_not_the_caller():
    started = time.monotonic()
    with distributed_lock("a", ttl=1, min_hold=2) as lease:
        pass
    assert not is_free("a")
    assert token(lease) not in registry().grants
    assert held_locks("default")[0].holder.kind == "finished"
    with distributed_lock("a"):
        assert time.monotonic() - started >= 2


def test_a_lease_that_nothing_refers_to_is_not_renewed():
    distributed_lock("a", ttl=1).acquire()
    gc.collect()
    until_free("a")


def test_rapid_use_leaves_no_renewal_and_fences_rise(store):
    leases = []
    for _ in range(100):
        with distributed_lock("a") as lease:
            leases.append(lease)
    store.wipe()
    with distributed_lock("a") as lease:
        leases.append(lease)
    fences = [lease.fence for lease in leases]
    assert fences == sorted(set(fences))
    assert abs(fences[0] / 1e6 - time.time()) < 60, "Fences of all backends share one scale."
    assert not any(token(lease) in registry().grants for lease in leases)


def test_a_deleted_lock_is_reported_once():
    with recording(signals.lock_lost) as lost:
        lease = distributed_lock("a", ttl=1.2).acquire()
        take_away("a")
        wait_until(lambda: lost, "the signal", 10)
        assert lease.lost
        with pytest.raises(LockLost):
            lease.check()
        with pytest.raises(LockLost):
            lease.release()
    assert [(each["name"], each["fence"]) for each in lost] == [("a", lease.fence)]


def test_a_loss_between_renewals_is_found_on_leaving():
    with pytest.raises(LockLost), distributed_lock("a"):
        until_settled()
        take_away("a")


def test_waiters_are_served_in_arrival_order(store):
    served = []

    def wait_and_note(number):
        with distributed_lock("a", wait=30):
            served.append(number)

    waiters = []
    with distributed_lock("a"):
        for number in range(6):
            waiters.append(in_thread(wait_and_note, number))
            until_waiting("a", number + 1)
    for waiter in waiters:
        waiter.result(30)
    assert (sorted(served) if store.kind == "quorum" else served) == list(range(6))
    until_empty(store)


def test_a_holder_cannot_push_in_front_of_a_waiter(store):
    inside, done = threading.Event(), threading.Event()

    def waiter():
        with distributed_lock("a"):
            inside.set()
            done.wait(30)

    with distributed_lock("a"):
        future = in_thread(waiter)
        until_waiting("a", 1)
    if store.kind != "quorum":
        assert not is_free("a")
    assert inside.wait(30)
    done.set()
    future.result(30)


def test_racing_threads_and_event_loops_never_overlap(store):
    total = [0]
    lock = distributed_lock("a", wait=60)

    @lock
    def add():
        before = total[0]
        time.sleep(0)
        total[0] = before + 1

    async def add_async():
        for _ in range(5):
            async with lock:
                before = total[0]
                await asyncio.sleep(0)
                total[0] = before + 1

    async def crowd():
        await asyncio.gather(*(add_async() for _ in range(12)))

    racers = [in_thread(lambda: [add() for _ in range(20)]) for _ in range(4)]
    racers += [in_thread(asyncio.run, crowd()) for _ in range(2)]
    for racer in racers:
        racer.result(90)
    assert total == [4 * 20 + 2 * 12 * 5]
    until_empty(store)


def test_cancellation_at_any_stage_leaves_nothing(store):
    async def main():
        async def use():
            async with distributed_lock("a"):
                await asyncio.sleep(0)

        for stage in range(40):
            rival = distributed_lock("a").acquire() if stage % 2 else None
            task = asyncio.create_task(use())
            for _ in range(stage // 2):
                await asyncio.sleep(0.0002 if stage > 20 else 0)
            task.cancel()
            if stage % 3 == 0:
                await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None
            if rival:
                rival.release()
            await asyncio.to_thread(wait_until, lambda: store.size() == 0, "nothing to be left", 2)

    asyncio.run(main())


def test_the_list_shows_holder_times_and_queue():
    with distributed_lock("a", ttl=600) as lease:
        waiter = in_thread(lambda: distributed_lock("a").acquire().release())
        until_waiting("a", 1)
        [info] = held_locks("default")
    waiter.result(30)
    assert (info.name, info.using, info.mode, info.ttl) == ("a", "default", "exclusive", 600)
    assert info.holder.source == f"{__name__}.test_the_list_shows_holder_times_and_queue"
    assert info.fence >= lease.fence
    assert info.held_for + info.remaining == pytest.approx(600, abs=0.1)
    assert "<lambda>" in info.queue[0].holder.source
    assert lease.grants[0].bid.token not in repr(info)


def test_a_revoked_holder_is_told_and_keeps_the_name_until_it_lets_go():
    lease = distributed_lock("a", ttl=3).acquire()
    assert revoke(held_locks("default")[0])
    until_lost(lease)
    assert held_locks("default")[0].revoked
    assert not is_free("a")
    with pytest.raises(LockLost):
        lease.release()
    until_settled()
    assert is_free("a")


def test_operators_act_only_on_the_holder_they_saw():
    with distributed_lock("a"):
        [stale] = held_locks("default")
    with distributed_lock("a"):
        assert not force_release(stale)
        assert not revoke(stale)
        assert not is_free("a")


def test_the_sweep_takes_the_dead_and_spares_the_living(store):
    with distributed_lock("alive"):
        for number in range(150):
            distributed_lock(f"dead:{number}", ttl=1, on_lost="log").acquire()
        wait_until(lambda: len(held_locks("default")) == 1, "the dead to expire", 20)

        def swept():
            for alias in store.dlock:
                get_backend(alias).sweep()
            return store.size() <= len(store.dlock)

        wait_until(swept, "the dead to be swept", 20)
        assert not is_free("alive")


def test_many_leases_are_renewed_together():
    leases = [distributed_lock(f"n{number}", ttl=4).acquire() for number in range(450)]
    take_away("n7")
    deadlines = [lease.grants[0].deadline for lease in leases]

    def renewed():
        pairs = zip(leases, deadlines, strict=True)
        return all(lease.lost or lease.grants[0].deadline > old for lease, old in pairs)

    wait_until(renewed, "a renewal", 20)
    until_lost(leases[7])
    assert [lease.name for lease in leases if lease.lost] == ["n7"]
    for lease in leases:
        run(lease.leave(quietly=True))
