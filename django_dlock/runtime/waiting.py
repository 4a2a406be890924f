"""Waiting that works across threads and event loops."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from django_dlock.runtime.flows import Step, settle


class Bell:
    """Wakes one thread or coroutine. A ring before the wait is remembered."""

    def __init__(self) -> None:
        self.rung = False
        self.wake: Callable[[], object] | None = None

    def ring(self) -> None:
        self.rung = True
        wake = self.wake
        if wake:
            try:  # noqa: SIM105
                wake()
            except RuntimeError:  # Rung twice, or the waiter's loop has closed.
                pass


class Listen(Step):
    """Wait for a bell. The result says whether it rang."""

    __slots__ = ("_bell", "_timeout")

    def __init__(self, bell: Bell, timeout: float) -> None:
        self._bell = bell
        self._timeout = max(0.0, min(timeout, threading.TIMEOUT_MAX))

    def run(self) -> bool:
        latch = threading.Lock()
        latch.acquire()
        self._bell.wake = latch.release
        if not self._bell.rung:
            latch.acquire(timeout=self._timeout)
        return self._reset()

    async def arun(self) -> bool:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        self._bell.wake = partial(loop.call_soon_threadsafe, settle, future)
        if not self._bell.rung:
            timer = loop.call_later(self._timeout, settle, future)
            try:
                await future
            finally:
                timer.cancel()
        return self._reset()

    def _reset(self) -> bool:
        bell = self._bell
        bell.wake = None
        if not bell.rung:
            return False
        bell.rung = False
        return True


class Gate:
    """A first-come semaphore. It has no mutex: the garbage collector may end a flow anywhere."""

    def __init__(self, places: int) -> None:
        self._free: list[None] = [None] * places
        self._queue: OrderedDict[Bell, bool] = OrderedDict()

    def join(self) -> Bell | None:
        """Take a place, or return a bell that rings when one has been taken for the caller."""
        try:
            return self._free.pop()
        except IndexError:
            self._queue[turn := Bell()] = True
            self._admit()
            return turn

    def leave(self, turn: Bell | None) -> None:
        """Undo `join`, whether or not its bell has rung."""
        if turn is None or not self._queue.pop(turn, False):
            self._free.append(None)
            if self._queue:
                self._admit()

    def _admit(self) -> None:
        while self._queue:
            try:
                self._free.pop()
            except IndexError:
                return
            try:
                self._queue.popitem(last=False)[0].ring()
            except KeyError:
                self._free.append(None)
