"""Who counts as the holder. None of it depends on the backend."""

import asyncio
import contextvars
import gc
import threading
from contextlib import ExitStack

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction
from django.http import HttpResponse
from django.test import RequestFactory
from django.views import View

from django_dlock import LockBusy, LockLost, current_lease, distributed_lock, held_locks
from tests.support.children import in_thread
from tests.support.locks import is_free, take_away, until_lost
from tests.support.looking import until_renewed

pytestmark = pytest.mark.usefixtures("memory_store")


def enters():
    try:
        with distributed_lock("a", wait=0):
            return True
    except LockBusy:
        return False


def test_the_holder_re_enters_and_only_the_outermost_exit_frees():
    lock = distributed_lock("a")
    with lock as outer:
        with lock as inner:
            assert inner is not outer
            assert (inner.fence, current_lease()) == (outer.fence, inner)
        assert current_lease() is outer
        assert not is_free("a")
    assert is_free("a")


def test_threads_that_the_holder_starts_are_strangers_even_with_its_context():
    with distributed_lock("a"):
        assert not in_thread(enters).result()
        assert not in_thread(contextvars.copy_context().run, enters).result()


def test_a_task_re_enters_with_the_sync_code_it_awaits_but_its_tasks_do_not():
    async def directly():
        return enters()

    ways = [
        directly,
        sync_to_async(enters),
        sync_to_async(enters, thread_sensitive=False),
        lambda: asyncio.to_thread(enters),
    ]

    async def main():
        async with distributed_lock("a"):
            assert [await way() for way in ways] == [True] * 4
            assert [await asyncio.create_task(way()) for way in ways] == [False] * 4

    asyncio.run(main())


def test_an_acquired_lease_belongs_to_nobody_until_it_is_entered():
    lease = distributed_lock("a").acquire()
    assert (enters(), current_lease()) == (False, None)

    def take_over():
        with lease:
            return enters(), current_lease()

    assert in_thread(take_over).result() == (True, lease)
    assert is_free("a")
    lease.release()
    with pytest.raises(LockLost, match="released"), lease:
        pass


def test_a_lost_lock_cannot_be_re_entered():
    with pytest.raises(LockLost), distributed_lock("a", ttl=0.3) as lease:
        take_away("a")
        until_lost(lease)
        with pytest.raises(LockLost), distributed_lock("a"):
            pytest.fail("The body ran.")


def test_the_bodys_own_exception_is_not_replaced_by_the_loss():
    with pytest.raises(KeyError), distributed_lock("a"):
        take_away("a")
        raise KeyError


def test_a_lock_that_only_saves_work_logs_its_loss(caplog):
    with distributed_lock("a", on_lost="log"):
        take_away("a")
    assert "The lock 'a' on 'default' was lost." in caplog.messages


def test_a_lease_may_be_released_before_its_block_ends():
    lock = distributed_lock("a", limit=2)
    other_inside, done = threading.Event(), threading.Event()

    def other():
        with lock:
            other_inside.set()
            done.wait(30)

    with lock as lease:
        future = in_thread(other)
        other_inside.wait(30)
        lease.release()
    assert len(held_locks()) == 1
    done.set()
    future.result(30)


def test_a_block_in_a_generator_may_end_on_another_thread():
    lock = distributed_lock("a", limit=2)

    def steps():
        with lock as lease:
            yield lease

    first, second = steps(), steps()
    leases = [in_thread(next, generator).result() for generator in (first, second)]
    in_thread(list, first).result()
    assert [info.fence for info in held_locks()] == [leases[1].fence]
    second.close()
    assert not held_locks()


def test_a_crowd_in_one_process_keeps_its_place_against_later_arrivals():
    served = []

    async def wait(number):
        async with distributed_lock("a", wait=60):
            served.append(number)

    async def main():
        with distributed_lock("a"):
            waiters = [asyncio.create_task(wait(number)) for number in range(50)]
            await asyncio.sleep(0)
            assert held_locks()[0].waiters == 8
            with pytest.raises(LockBusy):
                await distributed_lock("a", wait=0.05).aacquire()
            waiters.pop(20).cancel()
        await asyncio.gather(*waiters, wait(50))

    asyncio.run(main())
    assert served == [*range(20), *range(21, 51)]


def test_a_lock_that_waits_for_its_transaction_goes_to_one_task_at_a_time(sqlite):
    rival = distributed_lock("b").acquire()

    async def both():
        async with distributed_lock(["a", "b"]):
            pass

    async def main():
        first = asyncio.create_task(both())
        await asyncio.sleep(0)
        with pytest.raises(LockBusy):
            await distributed_lock("a", wait=0).aacquire()
        in_thread(rival.release).result()
        await first

    with transaction.atomic():
        assert enters()
        async_to_sync(main)()
    assert not held_locks()


def test_a_bare_decorator_works_like_the_called_one():
    @distributed_lock
    def function():
        return current_lease().name

    @distributed_lock
    class Page(View):
        def get(self, request):
            return HttpResponse(current_lease().name)

    assert function().endswith(".function")
    assert Page.as_view()(RequestFactory().get("/")).content.endswith(b".Page")


# With type parameters, a function's code does not begin at its decorator.
@pytest.mark.parametrize("parameters", ["", "[T]"])
def test_a_bare_decorator_locks_a_function_whose_argument_is_callable(parameters):
    source = f"@distributed_lock\ndef call{parameters}(given):\n    return given()"
    exec(source, namespace := {"distributed_lock": distributed_lock, "__name__": "shop"})
    assert namespace["call"](lambda: current_lease().name) == "shop.call"


def test_a_function_in_brackets_is_a_key_function():
    def key(number):
        return f"order:{number}"

    for lock in (distributed_lock(key), distributed_lock(*[key]), distributed_lock(key=key)):
        assert lock(lambda number: current_lease().name)(7) == "order:7"


def test_sync_code_that_the_holder_awaits_with_a_timeout_re_enters():
    async def main():
        async with distributed_lock("a"):
            for in_a_thread in (asyncio.to_thread, lambda work: sync_to_async(work)()):
                assert await asyncio.wait_for(in_a_thread(enters), 20)
                assert await asyncio.wait_for(asyncio.gather(in_a_thread(enters)), 20) == [False]

    asyncio.run(main())


def test_leaving_by_hand_raises_if_it_cannot_tell_which_block_is_meant():
    lock = distributed_lock("a")
    stacks = [ExitStack(), ExitStack()]
    leases = [stack.enter_context(lock) for stack in stacks]
    with pytest.raises(RuntimeError, match="cannot tell which block"):
        in_thread(stacks[1].close).result()
    assert not any(lease.released for lease in leases)
    lock.__exit__(None, None, None)
    assert [lease.released for lease in leases] == [False, True]
    in_thread(stacks[0].close).result()
    assert not held_locks()


def test_a_slow_consumer_of_a_locked_generator_starts_no_collection(monkeypatch):
    @distributed_lock("a", ttl=0.9)
    def rows():
        yield current_lease()

    collections = []
    monkeypatch.setattr(gc, "collect", lambda *args: collections.append(args))
    until_renewed(next(consumer := rows()), times=4)
    consumer.close()
    assert not collections
