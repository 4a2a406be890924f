"""Which code acts for the thread or task that holds a lock. docs/reference.md states the rule."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from traceback import walk_tb
from types import FrameType
from typing import Any

from asgiref.sync import SyncToAsync, sync_to_async

from django_dlock.runtime.process import now

_probe: ContextVar[object] = ContextVar("dlock_probe")

#: The longest that a task takes to suspend once it has given work to a thread, on a busy machine.
SUSPENSION = 2.0

running_loop = asyncio._get_running_loop  # The same as get_running_loop(), without raising.


def actor() -> object:
    """The running task, or else the running thread (a greenlet, under gevent)."""
    loop = running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


def acts_for(owner: object) -> bool:
    """Whether the running code is `owner`, or code that the task `owner` is waiting for."""
    me = actor()
    if me == owner or not isinstance(owner, asyncio.Task):
        return me == owner
    if isinstance(me, int):
        me = getattr(SyncToAsync.threadlocal, "current_task", None) or me
    if me is owner:
        return True
    if not isinstance(me, int):
        return False
    # asyncio.to_thread() names no caller, so look for our context among the task's.
    frames = _awaiting_frames(owner)
    _probe.set(probe := object())
    return any(context.get(_probe) is probe for context in contexts_in(frames))


def _awaiting_frames(task: asyncio.Task[Any]) -> list[FrameType]:
    """Where a task is suspended. One that has just given work to a thread may need a moment."""
    coroutine: Any = task.get_coro()
    limit = now() + (0 if running_loop() else SUSPENSION)
    while getattr(coroutine, "cr_running", False) and now() < limit:
        time.sleep(0.0002)
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames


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
