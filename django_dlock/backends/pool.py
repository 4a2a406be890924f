"""Private connections, shared by a process's threads.

Each stands in a slot with a mutex. There is no count of places that an exception from a signal
handler could leave wrong: `with` frees the slot, and a connection goes back only after a success.
"""

import random
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from django_dlock.backends.base import Alias
from django_dlock.backends.server import Breaker
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now
from django_dlock.runtime.workers import BACKGROUND, caller, on_behalf_of

#: A connection that fails sooner than this was dropped; one that takes longer timed out.
AT_ONCE = 1.5
#: For how long a lock waits for work that gives way, before it opens another connection.
GIVE_WAY_AFTER = 0.05

gives_way = ContextVar("dlock_gives_way", default=False)


class Connection(Protocol):
    def close(self) -> None: ...


class Slot[C: Connection]:
    def __init__(self) -> None:
        self.mutex = Mutex()
        #: None while it is lent.
        self.connection: C | None = None
        self.last_used = 0.0
        #: The thread that has it and, if that is one of ours, the thread that it works for.
        self.thread = 0
        self.caller: int | None = None
        self.gives_way = False

    @property
    def lent(self) -> bool:
        return self.mutex.lock.locked()  # type: ignore[no-any-return]

    def holds_up_locks(self) -> bool:
        while self.lent and self.gives_way:
            if now() > self.last_used + GIVE_WAY_AFTER:
                return True
            time.sleep(0.0002)
        return False

    def close_unless_lent(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class Pool[C: Connection]:
    """Lends connections, replaces dropped ones, and turns driver errors into LockUnavailable."""

    def __init__(
        self,
        alias: Alias,
        breaker: Breaker,
        connect: Callable[[], C],
        errors: tuple[type[BaseException], ...],
        size: int,
        one_per_caller: bool = False,
    ) -> None:
        """With `one_per_caller`, only another thread of the user's opens another connection."""
        self._alias = alias
        self._breaker = breaker
        self._connect = connect
        self._errors = errors
        self._size = size
        self._one_per_caller = one_per_caller
        self._slots: list[Slot[C]] = [Slot()]

    def call[T](self, work: Callable[[C, Any], T], argument: Any, asked: float = 0) -> T:
        """Return `work(connection, argument)`. `asked` is earlier if the caller has queued."""
        asked, slots = asked or now(), self._slots
        slot = self._choose(slots) if slots[0].lent else slots[0]
        with slot.mutex:
            slot.thread, slot.caller = threading.get_ident(), on_behalf_of.get(None)
            connection, slot.connection, slot.gives_way = slot.connection, None, gives_way.get()
            while True:
                reused, slot.last_used = connection is not None, now()
                try:
                    connection = connection or self._open(asked)
                    result = work(connection, argument)
                    break
                except BaseException as error:
                    if connection is not None:
                        connection.close()  # A reply may still be on its way.
                    if not isinstance(error, self._errors):
                        raise
                    connection = None
                    self.close_idle(0)  # Whatever broke this one probably broke those.
                    if not reused or now() - slot.last_used > AT_ONCE:
                        reason = f"{type(error).__name__}: {error}"
                        raise self._breaker.trip(self._alias.unavailable(reason)) from error
            slot.connection = connection
        if slots is not self._slots:
            slot.close_unless_lent()
        return result

    @property
    def is_open(self) -> bool:
        return any(slot.connection or slot.lent for slot in self._slots)

    def close_idle(self, seconds: float, keep_one: bool = False) -> None:
        for slot in self._slots[keep_one:]:
            if slot.last_used <= now() - seconds:
                slot.close_unless_lent()

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        slots, self._slots = self._slots, [Slot()]
        for slot in slots:
            slot.close_unless_lent()

    def _open(self, asked: float) -> C:
        self._breaker.check(asked)
        return self._connect()

    def _choose(self, slots: list[Slot[C]]) -> Slot[C]:
        for slot in slots:
            if not slot.lent:
                return slot
        # A finaliser or a signal handler may have interrupted this very thread's call.
        others = [slot for slot in slots if slot.thread != threading.get_ident()]
        if self._one_per_caller:
            others = [slot for slot in others if not slot.holds_up_locks()]
            for slot in others:
                theirs = slot.thread if slot.caller is None else slot.caller
                if caller() == theirs or BACKGROUND in (caller(), theirs):
                    return slot
        if others and len(slots) >= self._size:
            return random.choice(others)
        slots.append(slot := Slot())
        return slot
