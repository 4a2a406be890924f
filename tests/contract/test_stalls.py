"""Processes that are stopped or interrupted at the worst moment."""

import random
import signal
from statistics import median
from timeit import repeat

import pytest

from django_dlock import LockLost, LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.rules import SECOND, WAITER_TTL
from django_dlock.core.grant import Grant, registry
from django_dlock.core.settings import get_backend
from lab import wait_until
from tests.support.children import in_thread, stop_measuring_coverage
from tests.support.locks import hold, is_free, take_away, until_free, until_waiting
from tests.support.looking import take_and_release, until_settled


@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_a_first_waiter_that_stops_keeps_the_name_only_for_its_place(shared_store, child, fate):
    with distributed_lock("a"):
        first = child(hold, "a", {"wait": 60})
        until_waiting("a", 1)
        getattr(first, fate)()
    until_settled()
    for record in get_backend("default").read("a").values():
        assert all(entry.expires - record.now <= WAITER_TTL * SECOND for entry in record.entries)
    take_and_release("a", wait=3)


def try_while_a_timer_ticks(pipe):
    ticks = []
    assert is_free("a")
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    pipe.send(None)
    pipe.recv()
    signal.setitimer(signal.ITIMER_REAL, 0.5, 1)
    with pytest.raises(LockUnavailable):
        take_and_release("a")
    signal.setitimer(signal.ITIMER_REAL, 0)
    return len(ticks)


def test_a_timer_signal_does_not_put_off_the_timeout(link, child):
    caller = child(try_while_a_timer_ticks)
    caller.receive()
    link.blackhole()
    caller.send()
    assert 1 <= caller.receive() <= 10


def test_a_holder_whose_entry_has_gone_is_told_on_leaving(store):
    with pytest.raises(LockLost), distributed_lock("a"):
        take_away("a")


def test_a_caller_that_stalls_past_its_new_lease_goes_on_waiting(store, monkeypatch):
    ask, rivals = Grant.ask, []

    def ask_and_stall(grant, stay):
        answer = ask(grant, stay)
        monkeypatch.setattr(Grant, "ask", ask)
        rivals.append(in_thread(distributed_lock("a").acquire).result(30))
        return answer

    monkeypatch.setattr(Grant, "ask", ask_and_stall)
    caller = in_thread(lambda: take_and_release("a", wait=None, ttl=1))
    wait_until(lambda: rivals, "the rival to get the lock", 30)
    until_waiting("a", 1)
    rivals[0].release()
    assert caller.result(30) > rivals[0].fence


class Interrupted(BaseException):
    pass


def lock_in_a_storm_of_signals(pipe, times):
    stop_measuring_coverage()
    lock, delays = distributed_lock("a", ttl=300, wait=5), random.Random(1)
    armed, interruptions = [], 0

    def interrupt(*_):
        if armed and armed.pop():
            raise Interrupted

    def take_a_turn():
        with lock:
            pass

    turn = median(repeat(take_a_turn, number=1, repeat=21))
    signal.signal(signal.SIGALRM, interrupt)
    while interruptions < times:
        try:
            armed[:] = [True]
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, turn))
            take_a_turn()
            armed.clear()
        except Interrupted:
            interruptions += 1
    wait_until(lambda: not registry().grants, "every grant to end")
    pipe.send(None)
    pipe.recv()
    with lock:
        return "still works"


def test_exceptions_from_a_signal_handler_leave_nothing_behind(store, child):
    # An interrupted call costs a connection, and the next one waits for the clean-up.
    victim = child(lock_in_a_storm_of_signals, 2000 if store.kind in ("memory", "redis") else 100)
    victim.receive()
    until_free("a")
    wait_until(lambda: not held_locks(), "the store to be empty")
    victim.send()
    assert victim.receive() == "still works"
