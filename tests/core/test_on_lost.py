"""on_lost as a function."""

import asyncio
import threading

import pytest

from django_dlock import LockLost, distributed_lock, held_locks, revoke
from django_dlock.testing import lose_lock
from lab import wait_until
from tests.app.models import Event
from tests.support.locks import take_away


def test_it_is_called_once_with_the_lease_and_the_loss_still_raises(memory_store, sqlite):
    told = []
    with pytest.raises(LockLost), distributed_lock(["a", "b"], on_lost=told.append) as lease:
        lose_lock(lease)
        assert told == [lease]
        Event.objects.create()
    assert (told, Event.objects.count()) == ([lease], 0)


def test_it_is_not_called_without_a_loss(memory_store):
    told = []
    with distributed_lock("a", on_lost=told.append):
        pass
    assert told == []


def test_a_loss_that_only_the_release_finds_is_told(main_store):
    told = []
    with pytest.raises(LockLost), distributed_lock("a", on_lost=told.append) as lease:
        take_away("a")
    wait_until(lambda: told == [lease], "the function to be called")


def test_it_reaches_a_holder_that_is_asleep_and_may_wait_for_it(main_store, take):
    stop, stopped = threading.Event(), threading.Event()

    def on_lost(_lease):
        stop.set()
        stopped.wait(60)

    with pytest.raises(LockLost), distributed_lock("leader", ttl=3, on_lost=on_lost):
        revoke(*held_locks())
        assert stop.wait(20)
        other = take("other", ttl=3)
        first = other.grants[0].deadline
        wait_until(lambda: other.grants[0].deadline > first + 0.5, "another lock's renewal")
    stopped.set()


def test_it_can_cancel_a_task(memory_store):
    async def lead():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        stop = lambda _: loop.call_soon_threadsafe(task.cancel)  # noqa: E731
        async with distributed_lock("leader", ttl=1, on_lost=stop):
            revoke(*held_locks())
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(lead())


def test_a_generator_that_a_function_returns_is_covered_once(memory_store):
    told = []
    rows = distributed_lock("a", on_lost=told.append)(lambda: (row for row in range(3)))()
    next(rows)
    lose_lock("a")
    assert len(told) == 1
    with pytest.raises(LockLost):
        list(rows)
    assert len(told) == 1


def test_its_own_error_is_logged(memory_store, caplog):
    with pytest.raises(LockLost), distributed_lock("a", on_lost=lambda _: 1 / 0):
        lose_lock("a")
    assert "ZeroDivisionError" in caplog.text


def test_an_async_function_is_refused():
    with pytest.raises(ValueError, match="a plain function"):
        distributed_lock("a", on_lost=asyncio.sleep)
