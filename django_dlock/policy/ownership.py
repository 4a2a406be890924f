"""Which leases the running code is inside of, and which of those are its own.

A context variable carries the leases into everything that their holder starts or awaits. All of
that is stopped when a lease is lost. Only the holder itself may re-enter.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from traceback import walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

from asgiref.sync import SyncToAsync, sync_to_async

from django_dlock.runtime.process import now

if TYPE_CHECKING:
    from django_dlock.policy.hold import Hold
    from django_dlock.policy.lease import Lease

T = TypeVar("T")

#: Outermost first. It may still name leases that were left from another context. Weak, or an
#: exception from a signal that lands in __exit__ would leave a lock renewed for ever.
entered: ContextVar[tuple["ref[Lease]", ...]] = ContextVar("dlock_entered", default=())
_probe: ContextVar[object] = ContextVar("dlock_probe")

#: The longest that a task takes to suspend once it has given work to a thread, on a busy machine.
SUSPENSION = 2.0

running_loop = asyncio._get_running_loop  # The same as get_running_loop(), without raising.


def actor() -> object:
    """The running task, or else the running thread (a greenlet, under gevent)."""
    loop = running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


def entered_leases() -> list["Lease"]:
    return [lease for reference in entered.get() if (lease := reference())]


def guarding_holds() -> list["Hold"]:
    """The holds whose loss stops the running code's SQL."""
    holds: list[Hold] = []
    for reference in entered.get():
        lease = reference()
        if lease and lease.guards_sql and not lease.parked and not lease.holds[0].inherited:
            holds += lease.holds
    return holds


def unguarded(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """For statements that set up or clean up, which a lost holder still has to make."""
    if not entered.get():
        return function(*args, **kwargs)
    token = entered.set(())
    try:
        return function(*args, **kwargs)
    finally:
        entered.reset(token)


def own_leases() -> list["Lease"]:
    me = actor()
    return [
        lease
        for lease in entered_leases()
        if (lease.owner == me or (isinstance(me, int) and _awaits_us(lease.owner)))
        and not lease.holds[0].inherited
    ]


def _awaits_us(task: object) -> bool:
    """Whether a task is waiting for the sync code that runs in this thread."""
    if not isinstance(task, asyncio.Task):
        return False
    caller = getattr(SyncToAsync.threadlocal, "current_task", None)
    if caller is not None:
        return caller is task
    # asyncio.to_thread() names no caller. Look for our context in the frames that the task is
    # suspended in, giving it a moment to suspend.
    coroutine: Any = task.get_coro()
    limit = now() + SUSPENSION
    while getattr(coroutine, "cr_running", False) and now() < limit:
        time.sleep(0.0002)
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    _probe.set(probe := object())
    return any(context.get(_probe) is probe for context in contexts_in(frames))


def contexts_in(frames: Iterable[FrameType]) -> Iterator[Context]:
    """The contexts that to_thread() or sync_to_async() have given to threads from these frames."""
    for frame in frames:
        if frame.f_globals.get("__name__") in ("asyncio.threads", "asgiref.sync"):
            yield from (each for each in list(frame.f_locals.values()) if type(each) is Context)


async def outlast_threads(error: BaseException) -> None:
    """Wait for sync code that a cancellation has stopped waiting for, but could not stop."""
    cancellations = [each for each in _chain(error) if isinstance(each, asyncio.CancelledError)]
    if not cancellations:
        return
    frames = [frame for each in cancellations for frame, _line in walk_tb(each.__traceback__)]
    waiting = asyncio.create_task(_until_idle(list(contexts_in(frames)), _serving_request()))
    cancelled_again = None
    while not waiting.done():
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError as again:
            cancelled_again = again
    if cancelled_again:
        raise cancelled_again


def _chain(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


def _serving_request() -> bool:
    """Whether Django's handler awaits us. Any other task may be blocking the request's thread."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        if frame.f_globals.get("__name__", "").startswith("django.core.handlers."):
            return True
        frame = frame.f_back
    return False


async def _until_idle(contexts: list[Context], serving_request: bool) -> None:
    if serving_request:
        # A request has one thread for its sync work. Queue behind it, whichever task began it.
        await sync_to_async(bool)()
    for context in contexts:
        running = True
        while running:
            await asyncio.sleep(0.005)
            with suppress(RuntimeError):  # A thread is inside it.
                running = context.run(bool)
