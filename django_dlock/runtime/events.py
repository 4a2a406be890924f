"""An event that a thread or a coroutine can wait for."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class Event:
    """Wakes one waiter. It has no mutex, so a finaliser or a signal handler may set it."""

    is_set = False
    wake: Callable[[], object] | None = None

    def set(self) -> None:
        self.is_set = True
        if wake := self.wake:
            with suppress(RuntimeError):  # It was set twice, or the waiter's loop has closed.
                wake()


class Wait:
    """The step that waits for an event or a timeout, and clears the event."""

    def __init__(self, event: Event, timeout: float) -> None:
        self._event = event
        self._timeout = max(0.0, min(timeout, threading.TIMEOUT_MAX))

    def run(self) -> None:
        latch = threading.Lock()
        latch.acquire()
        self._event.wake = latch.release
        if not self._event.is_set:
            latch.acquire(timeout=self._timeout)
        self._event.wake, self._event.is_set = None, False

    async def arun(self) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._event.wake = partial(loop.call_soon_threadsafe, woken.set)
        if not self._event.is_set:
            timer = loop.call_later(self._timeout, woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
        self._event.wake, self._event.is_set = None, False
