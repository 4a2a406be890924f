"""The decorator on everything that is not a view."""

import asyncio
import functools
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.core.management import BaseCommand, CommandError, call_command
from django.dispatch import Signal, receiver
from django.utils.functional import SimpleLazyObject

from django_dlock import LockBusy, LockLost, current_lease, distributed_lock, held_locks
from lab import wait_until
from tests.db.support import expire
from tests.integrations.views.support import busy, eventually, held
from tests.support.locks import is_free

pytestmark = pytest.mark.usefixtures("memory_store", "no_collector")

lock = distributed_lock("item:{pk}", wait=0)


def plain(pk=7):
    """Its own words."""
    return current_lease().name


async def coroutine(pk=7):
    await asyncio.sleep(0)
    return plain()


def generator(pk=7):
    yield plain()


async def async_generator(pk=7):
    yield await coroutine()


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def outcome(result):
    """Run whatever a function returned to its end."""

    async def finish():
        return await result if inspect.isawaitable(result) else "".join([x async for x in result])

    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        return asyncio.run(finish())
    return "".join(result) if inspect.isgenerator(result) else result


class Shelf:
    @lock
    def method(self, pk):
        return plain()

    @lock
    @staticmethod
    def static_below(pk):
        return plain()

    @staticmethod
    @lock
    def static_above(pk):
        return plain()

    @lock
    @classmethod
    def class_below(cls, pk):
        return plain()

    @classmethod
    @lock
    def class_above(cls, pk):
        return plain()

    def __call__(self, pk):
        return plain()


class AsyncShelf:
    async def __call__(self, pk):
        return await coroutine()


KINDS = [plain, coroutine, generator, async_generator]
LOCKED = {
    **{each.__name__: lock(each) for each in KINDS},
    **{f"partial {each.__name__}": lock(functools.partial(each)) for each in KINDS},
    **{f"decorated {each.__name__}": lock(passing_on(each)) for each in KINDS},
    **{name: getattr(Shelf(), name) for name in vars(Shelf) if "__" not in name},
    "bound method": lock(Shelf().__call__),
    "partial of a bound method": lock(functools.partial(Shelf().__call__)),
    "partial with an argument": lock(functools.partial(Shelf.__call__, Shelf())),
    "callable object": lock(Shelf()),
    "async callable object": lock(AsyncShelf()),
    "sync_to_async": lock(sync_to_async(plain)),
}


@pytest.mark.parametrize("kind", LOCKED)
def test_the_body_runs_inside_the_lock_or_not_at_all(kind):
    function = LOCKED[kind]
    assert outcome(function(7)) == outcome(function(pk=7)) == "item:7"
    assert held() == []
    with busy("item:7"), pytest.raises(LockBusy):
        outcome(function(7))


@pytest.mark.parametrize("function", KINDS)
def test_a_function_keeps_its_kind_name_and_signature(function):
    checks = iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    for read in (*checks, inspect.signature, inspect.getdoc, lambda each: each.__qualname__):
        assert read(lock(function)) == read(function)


def test_the_default_key_is_the_dotted_path():
    @distributed_lock
    def bare():
        return plain()

    assert bare() == f"{__name__}.{bare.__qualname__}"
    assert distributed_lock()(functools.partial(plain, 1))() == f"{__name__}.plain"
    assert distributed_lock()(Shelf())(7) == f"{__name__}.Shelf"


@pytest.mark.parametrize("function", KINDS)
def test_every_form_of_on_busy(function):
    def call(on_busy):
        return outcome(distributed_lock("item", wait=0, on_busy=on_busy)(function)(pk=7))

    def instead(error, pk):
        answer = f"{error.name} {pk}"
        return [answer] if "generator" in function.__name__ else answer

    with busy("item"):
        assert not call("skip")
        assert call(instead) == "item 7"
        with pytest.raises(LockBusy):
            call("raise")
        with pytest.raises(LockBusy, match="for the body of a Celery task"):
            call("retry")


def test_the_callback_of_an_async_function_may_be_async():
    async def answer(error, pk=7):
        return "instead"

    async def items(error, pk=7):
        yield "instead"

    with busy("item"):
        for function, on_busy in ((coroutine, answer), (async_generator, items)):
            locked = distributed_lock("item", wait=0, on_busy=on_busy)(function)
            assert outcome(locked()) == "instead"


def test_a_busy_lock_inside_the_body_is_not_taken_for_our_own():
    with busy("item:7"), pytest.raises(LockBusy):
        distributed_lock("outer", on_busy="skip")(lock(plain))()


def test_a_busy_command_exits_with_75():
    class Command(BaseCommand):
        @distributed_lock("item", wait=0)
        def handle(self, **options):
            pass

    with busy("item"), pytest.raises(CommandError) as refusal:
        call_command(Command())
    assert refusal.value.returncode == 75


@pytest.mark.parametrize(("target", "message"), [(Shelf, "not a view class"), (7, "not 7")])
def test_what_cannot_be_locked_is_refused(target, message):
    with pytest.raises(TypeError, match=message):
        lock(target)


def test_a_lazy_argument_or_result_stays_unread():
    lazy = SimpleLazyObject(lambda: pytest.fail("It was read."))
    assert distributed_lock("item")(lambda user: user)(lazy) is lazy


def test_a_generator_takes_its_lock_at_the_first_step_and_passes_everything_through():
    @lock
    def echo(pk):
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "result"

    steps = echo(7)
    assert held() == []
    assert (next(steps), steps.send("sent"), steps.throw(KeyError())) == ("first", "sent", "caught")
    assert current_lease() is None
    assert not is_free("item:7")
    with pytest.raises(StopIteration, match="result"):
        next(steps)
    assert held() == []


def test_an_async_generator_passes_everything_through_and_tidies_up_inside_the_lock():
    tidied = []

    @lock
    async def echo(pk):
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            tidied.append(await coroutine())

    async def main():
        steps = echo(7)
        seen = [await anext(steps), await steps.asend("sent"), await steps.athrow(KeyError())]
        assert (seen, current_lease(), held()) == (["first", "sent", "caught"], None, ["item:7"])
        await steps.aclose()
        assert (tidied, held()) == (["item:7"], [])

    asyncio.run(main())


def test_an_abandoned_generator_frees_its_lock():
    async def main():
        await anext(lock(async_generator)())
        await eventually(lambda: not held())

    next(lock(generator)())
    assert held() == []
    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("function", KINDS[1:])
def test_a_returned_generator_or_coroutine_that_never_starts_frees_the_lock(function):
    result = lock(passing_on(function))(7)
    assert held() == ["item:7"]
    del result
    wait_until(lambda: not held(), "the lock to be freed", 5)


def test_a_generator_that_has_lost_its_lock_says_so_at_its_end():
    with pytest.raises(LockLost):
        list(lock(lambda pk: (expire(current_lease()) for _ in "a"))(7))


def test_a_coroutine_behind_a_sync_decorator_waits_without_blocking_the_loop():
    function = distributed_lock("item", wait=20)(passing_on(coroutine))

    async def main():
        with busy("item"):
            waiter = asyncio.create_task(function())
            await eventually(lambda: held_locks()[0].waiters)
        return await waiter

    assert asyncio.run(main()) == "item"


def test_the_sync_code_that_a_holder_awaits_may_enter_and_its_tasks_may_not():
    inner = lock(plain)

    @lock
    async def outer(pk):
        assert await sync_to_async(inner)() == await asyncio.to_thread(inner) == "item:7"
        for stranger in (sync_to_async(inner)(), asyncio.to_thread(inner), lock(coroutine)()):
            with pytest.raises(LockBusy):
                await asyncio.create_task(stranger)

    async_to_sync(outer)(7)


def test_awaited_code_may_enter_though_its_holder_is_slow_to_suspend():
    class Slow(ThreadPoolExecutor):
        def submit(self, *args):
            future = super().submit(*args)
            time.sleep(0.2)
            return future

    @lock
    async def outer(pk):
        asyncio.get_running_loop().set_default_executor(Slow())
        return await asyncio.to_thread(lock(plain))

    assert asyncio.run(outer(7)) == "item:7"


def test_a_function_that_times_out_is_held_until_its_thread_ends():
    finish, seen = threading.Event(), []

    @lock
    async def impatient(pk):
        def time_out():
            timeout.reschedule(0)
            loop.call_later(0.1, finish.set)  # Time for the lock to go too early.

        def work():
            loop.call_soon_threadsafe(time_out)
            finish.wait(20)
            seen.append(held())

        loop = asyncio.get_running_loop()
        async with asyncio.timeout(None) as timeout:
            await asyncio.to_thread(work)

    with pytest.raises(TimeoutError):
        asyncio.run(impatient(7))
    assert (seen, held()) == ([["item:7"]], [])


def test_above_a_signals_receiver_it_is_refused():
    signal = Signal()
    with pytest.raises(TypeError, match="must stand below @receiver"):
        distributed_lock("a")(receiver(signal)(lambda **_: None))
