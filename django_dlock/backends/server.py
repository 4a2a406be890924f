"""One server of a store: the unit that fails by itself, and so has its own threads and breaker."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now
from django_dlock.runtime.workers import Workers

#: The longest that a call waits for a server that does not answer.
TIMEOUT = 3.0


class Breaker:
    """Fails the calls that have queued behind a dead server, or they would time out one by one."""

    _last_failure = -math.inf, ""

    def trip(self, error: LockUnavailable) -> LockUnavailable:
        self._last_failure = now(), str(error)
        return error

    def check(self, asked: float) -> None:
        when, message = self._last_failure
        if when > asked and now() - asked > TIMEOUT / 2:
            raise LockUnavailable(message)


class Server:
    #: Differs between servers, and between two runs of one. Empty if unknown.
    run_id = ""
    #: How often that run has been flushed, as far as is known.
    flushes = 0

    def __init__(self, threads: int = 6) -> None:
        self.breaker = Breaker()
        self._workers = Workers(threads)

    def submit(self, name: str, work: Callable[[], Any], done: Callable[[Any], object]) -> None:
        """Work on another thread, after earlier work on the name. `done` gets result or error."""
        asked = now()

        def job() -> None:
            try:
                self.breaker.check(asked)
                outcome = work()
            except BaseException as error:
                outcome = error
            done(outcome)

        self._workers.submit(name, job)

    async def run(self, name: str, work: Callable[[], Any]) -> Any:
        """`submit` for a coroutine."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        outcomes: list[Any] = []

        def done(outcome: object) -> None:
            outcomes.append(outcome)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

        self.submit(name, work, done)
        try:
            await finished.wait()
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the clean-up must not overtake what it undoes.
            while not outcomes:
                with suppress(asyncio.CancelledError):
                    await finished.wait()
            raise
        if isinstance(outcomes[0], BaseException):
            raise outcomes.pop()
        return outcomes[0]
