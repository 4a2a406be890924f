"""Locks outlive transactions. db/patches.py tells this module when one begins and ends."""

import threading
from contextvars import ContextVar
from typing import Any

from django_dlock.backends.base import Backend
from django_dlock.core.grant import Grant, User, release_unused
from django_dlock.core.ownership import running_loop
from django_dlock.runtime.flows import run


class _Uncommitted(User):
    """The work since the last commit, as the user of the locks that were left during it."""

    active = True

    def __init__(self) -> None:
        self.grants: dict[tuple[Backend, str], list[Grant]] = {}
        #: Grants whose loss forbids the commit, with the savepoints that would undo their work.
        self.guarded: dict[Grant, set[str | None]] = {}


class Transaction:
    """The time for which a connection has autocommit off."""

    over = False
    _work: _Uncommitted | None = None

    def __init__(self, connection: Any, by_atomic: bool) -> None:
        self.connection = connection
        self.by_atomic = by_atomic
        self._thread = threading.get_ident()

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

    def keep(self, grants: tuple[Grant, ...], guarded: bool) -> None:
        work = self._work = self._work or _Uncommitted()
        for grant in grants:
            kept = work.grants.setdefault((grant.backend, grant.bid.name), [])
            if grant not in kept:
                kept.append(grant)
                grant.add_user(work)
            if guarded:
                savepoints = set(self.connection.savepoint_ids)
                work.guarded[grant] = work.guarded.get(grant, savepoints) & savepoints

    def idle_grants(self, backend: Backend, names: tuple[str, ...]) -> dict[str, Grant]:
        """Those that no lease has any more, so that the caller may have them again."""
        kept = self._work.grants if self._work else {}
        return {
            name: grant
            for name in names
            for grant in kept.get((backend, name), ())
            if all(isinstance(user, _Uncommitted) for user in grant.users())
            and not (grant.inherited or grant.lost)
        }

    def guarding_grants(self) -> list[Grant]:
        return [g for g in tuple(self._work.guarded) if not g.inherited] if self._work else []

    def rolled_back_to(self, savepoint: str) -> None:
        if work := self._work:
            work.guarded = {g: ids for g, ids in work.guarded.items() if savepoint not in ids}

    def let_go(self) -> None:
        if work := self._work:
            self._work, work.active = None, False
            run(release_unused(g for kept in work.grants.values() for g in kept if not g.inherited))


#: In the context and not the thread, so that a coroutine run by async_to_sync() sees them too.
begun: ContextVar[tuple[Transaction, ...]] = ContextVar("dlock_begun", default=())


def open_transactions() -> list[Transaction]:
    known = begun.get()
    return [each for each in known if each.surrounds_caller] if known else []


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
        transaction.let_go()


def _unfinished(transactions: tuple[Transaction, ...]) -> tuple[Transaction, ...]:
    return tuple(each for each in transactions if not each.over)
