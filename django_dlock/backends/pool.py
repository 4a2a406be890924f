"""Private connections, shared by a process's threads and event loops."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from django_dlock.backends.base import TIMEOUT, Alias
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Blocking, Flow, Step
from django_dlock.runtime.process import Workers, now
from django_dlock.runtime.waiting import Gate, Listen

#: The longest wait for a free connection while the server answers others.
QUEUE_TIMEOUT = 15.0
#: A connection that fails sooner than this was dropped; one that takes longer timed out.
AT_ONCE = 1.5
THREADS = 6


class Connection:
    last_used: float
    epoch: int
    #: A TimeoutError sooner than this is not ours, but comes from the user's signal handler.
    patience = math.inf

    def drain(self) -> Flow[None]:
        """After an interruption, see that the clean-up cannot overtake what has been sent."""
        yield from ()

    def close(self) -> None:
        raise NotImplementedError


class _Queue(Listen):
    def run(self) -> bool:
        # Sync code on an event loop goes ahead: the connections may be with coroutines it blocks.
        return asyncio._get_running_loop() is not None or super().run()


C = TypeVar("C", bound=Connection)


class Pool(Generic[C]):
    """Lends connections, replaces dropped ones, and turns driver errors into LockUnavailable."""

    def __init__(
        self,
        alias: Alias,
        connect: Callable[[], C],
        errors: tuple[type[BaseException], ...],
        size: int,
        idle_timeout: float,
    ) -> None:
        self._unavailable = alias.unavailable
        self._connect = connect
        self._errors = errors
        self._idle_timeout = idle_timeout
        self._gate = Gate(size)
        self._idle: deque[C] = deque()
        self._epoch = 0
        self._last_failure = (-math.inf, "")
        self.executor = Workers(THREADS, "dlock-io")
        #: Rises when a call is sent again, whose first try may have taken effect.
        self.resends = 0

    def call(
        self, work: Callable[..., Step], args: tuple[Any, ...], urgent: bool = False
    ) -> Flow[Any]:
        """Perform `work(connection, *args)`. An urgent call does not queue for a connection."""
        asked = sent = now()
        turn = None if urgent else self._gate.join()
        try:
            if turn:
                if not (yield _Queue(turn, QUEUE_TIMEOUT)):
                    raise self._unavailable("all its connections are in use")
                sent = now()
            while True:
                try:
                    connection, reused = self._idle.pop(), True
                except IndexError:
                    connection, reused = (yield Blocking(self.executor, self._open, asked)), False
                try:
                    result = yield work(connection, *args)
                except BaseException as error:
                    elapsed = now() - sent
                    alarm = type(error) is TimeoutError and not error.errno
                    if not isinstance(error, self._errors) or (
                        alarm and elapsed < connection.patience
                    ):
                        yield from _interrupt(connection, error)
                        raise
                    connection.close()
                    self.close()  # Whatever broke this one probably broke the idle ones.
                    if not reused or elapsed > AT_ONCE:
                        raise self._failed(error) from error
                    self.resends += 1
                else:
                    connection.last_used = sent
                    if connection.epoch == self._epoch:
                        self._idle.append(connection)
                    else:
                        connection.close()
                    return result
        finally:
            if not urgent:
                self._gate.leave(turn)

    @property
    def in_use(self) -> bool:
        return bool(self._idle)

    def close_idle(self) -> None:
        with suppress(IndexError):
            while self._idle[0].last_used < now() - self._idle_timeout:
                self._idle.popleft().close()

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        self._epoch += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _open(self, asked: float) -> C:
        when, reason = self._last_failure
        if when > asked and now() - asked > TIMEOUT / 2:
            # Otherwise the callers queued behind a dead server would time out one by one.
            raise self._unavailable(reason)
        try:
            connection = self._connect()
        except self._errors as error:
            raise self._failed(error) from error
        connection.epoch = self._epoch
        return connection

    def _failed(self, error: BaseException) -> LockUnavailable:
        reason = f"{type(error).__name__}: {error}"
        self._last_failure = now(), reason
        return self._unavailable(reason)


def _interrupt(connection: Connection, cause: BaseException) -> Flow[None]:
    try:
        if not isinstance(cause, GeneratorExit):
            yield from connection.drain()
    finally:
        connection.close()  # A reply may still be on its way.
