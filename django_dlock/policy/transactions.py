"""Locks outlive transactions. db/patches.py tells this module when one begins and ends."""

import threading
from contextvars import ContextVar
from typing import Any

from django_dlock.backends.base import Backend
from django_dlock.policy.hold import Hold, release_unused
from django_dlock.policy.ownership import running_loop
from django_dlock.runtime.flows import run


class Transaction:
    """The time for which a connection has autocommit off, and the locks left during it."""

    __slots__ = ("_guarded", "_thread", "by_atomic", "connection", "holds", "over")

    def __init__(self, connection: Any, by_atomic: bool) -> None:
        self.connection = connection
        self.by_atomic = by_atomic
        self.over = False
        self.holds: dict[tuple[Backend, str], Hold] = {}
        self._thread = threading.get_ident()
        #: Holds whose loss forbids the commit, with the savepoints that would undo their work.
        self._guarded: dict[Hold, set[str | None]] = {}

    @property
    def surrounds_caller(self) -> bool:
        """Another thread has a connection of its own, even if it was given our context.

        A coroutine has none: async_to_sync() sends its queries back to our thread. TestCase's
        own transaction never ends while the test runs, so it does not count.
        """
        blocks = self.connection.atomic_blocks
        if self.over or (blocks and blocks[-1]._from_testcase):
            return False
        return self._thread == threading.get_ident() or running_loop() is not None

    def keep(self, holds: tuple[Hold, ...], guarded: bool) -> None:
        for hold in holds:
            other = self.holds.setdefault((hold.backend, hold.bid.name), hold)
            if other is not hold:  # Another reader of that name, or a hold that was lost.
                first, second = (hold, other) if other.lost else (other, hold)
                self.holds[hold.backend, hold.bid.name] = first
                self.holds[hold.backend, second.bid.token] = second
            if self not in hold.transactions:
                hold.transactions += (self,)
            if guarded:
                savepoints = set(self.connection.savepoint_ids)
                self._guarded[hold] = self._guarded.get(hold, savepoints) & savepoints

    def guarding_holds(self) -> list[Hold]:
        return [hold for hold in tuple(self._guarded) if not hold.inherited]

    def rolled_back_to(self, savepoint: str) -> None:
        self._guarded = {hold: ids for hold, ids in self._guarded.items() if savepoint not in ids}

    def let_go(self) -> None:
        holds = [hold for hold in self.holds.values() if not hold.inherited]
        self.holds, self._guarded = {}, {}
        for hold in holds:
            hold.transactions = tuple(each for each in hold.transactions if each is not self)
        run(release_unused(holds))


#: In the context and not the thread, so that a coroutine run by async_to_sync() sees them too.
begun: ContextVar[tuple[Transaction, ...]] = ContextVar("dlock_begun", default=())


def open_transactions() -> list[Transaction]:
    return [transaction for transaction in begun.get() if transaction.surrounds_caller]


def begin(connection: Any, by_atomic: bool) -> None:
    connection._dlock_transaction = transaction = Transaction(connection, by_atomic)
    known = begun.get()
    begun.set((*_unfinished(known), transaction) if known else (transaction,))


def settle(connection: Any) -> None:
    """The work has been committed or rolled back."""
    if transaction := connection._dlock_transaction:
        if transaction.by_atomic:
            # atomic() is about to turn autocommit on. Until then a query, say by a receiver of
            # lock_released, would begin a transaction that nobody ends.
            transaction.over = True
        else:
            transaction.let_go()


def end(connection: Any) -> None:
    if transaction := connection._dlock_transaction:
        transaction.over, connection._dlock_transaction = True, None
        known = begun.get()
        begun.set(() if known == (transaction,) else _unfinished(known))
        if transaction.holds:
            transaction.let_go()


def _unfinished(transactions: tuple[Transaction, ...]) -> tuple[Transaction, ...]:
    return tuple(each for each in transactions if not each.over)
