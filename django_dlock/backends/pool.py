"""Private connections, shared by a process's threads.

Each stands in a slot with a mutex. There is no count of places that an exception from a signal
handler could leave wrong: `with` frees the slot, and a connection goes back only after a success.
"""

import random
import threading
from collections.abc import Callable
from typing import Any, Protocol

from django_dlock.backends.base import Alias
from django_dlock.backends.server import Breaker
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now
from django_dlock.runtime.workers import BACKGROUND, caller, on_behalf_of

#: A connection that fails sooner than this was dropped; one that takes longer timed out.
AT_ONCE = 1.5
#: For how long a lock waits for a borrowed connection, before it opens another.
LONGEST_LOAN = 0.05
POLL = 0.0002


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
        #: Since when its connection has been borrowed, or 0.
        self.borrowed = 0.0

    @property
    def lent(self) -> bool:
        return self.mutex.lock.locked()  # type: ignore[no-any-return]

    def recall(self) -> None:
        while now() < self.borrowed + LONGEST_LOAN:
            Wait(Event(), POLL).run()
        self.borrowed = 0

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
            if slot.borrowed:
                slot.recall()
            connection, slot.connection = slot.connection, None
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

    def borrow[T](self, work: Callable[[C, Any], T], argument: Any, asked: float = 0) -> T:
        """`call` for work that locks must neither wait for nor fail with. One thread at a time.

        It takes an idle connection out of its slot, and leaves the slot itself free.
        """
        own = Pool(self._alias, Breaker(), self._connect, self._errors, 1)
        [kept], slots, give_up = own._slots, self._slots, now() + AT_ONCE
        while (slot := slots[0]).lent and now() < give_up:
            Wait(Event(), POLL).run()
        try:
            slot.borrowed, kept.connection, slot.connection = now(), slot.connection, None
            return own.call(work, argument)
        finally:
            if slot.borrowed and slots is self._slots and slot.connection is None:
                slot.connection, kept.connection = kept.connection, None
                slot.last_used = now()
            slot.borrowed = 0
            own.close()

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
            for slot in others:
                theirs = slot.thread if slot.caller is None else slot.caller
                if caller() == theirs or BACKGROUND in (caller(), theirs):
                    return slot
        if others and len(slots) >= self._size:
            return random.choice(others)
        slots.append(slot := Slot())
        return slot
