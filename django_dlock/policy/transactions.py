"""Locks outlive transactions, and a lost lock stops its holder's SQL.

Django has no hook for a rollback or for the moment before a commit, so this module wraps a few
methods of its connections. It is the only one that does.
"""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic

from django_dlock.backends.base import Backend
from django_dlock.errors import LockLost
from django_dlock.policy.hold import Hold, release_unused
from django_dlock.policy.ownership import entered, running_loop
from django_dlock.runtime.flows import run

T = TypeVar("T")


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
            if self.holds.setdefault((hold.backend, hold.bid.name), hold) is not hold:
                self.holds[hold.backend, hold.bid.token] = hold  # Another reader of that name.
            if self not in hold.transactions:
                hold.transactions += (self,)
            if guarded:
                savepoints = set(self.connection.savepoint_ids)
                self._guarded[hold] = self._guarded.get(hold, savepoints) & savepoints

    def check(self) -> None:
        for hold in tuple(self._guarded):
            if hold.lost and not hold.inherited:
                raise hold.error()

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


def unguarded(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """For statements that set up or clean up, which a lost holder still has to make."""
    if not entered.get():
        return function(*args, **kwargs)
    token = entered.set(())
    try:
        return function(*args, **kwargs)
    finally:
        entered.reset(token)


def _check_leases() -> None:
    for reference in entered.get():
        lease = reference()
        if (
            lease
            and lease.guards_sql
            and lease.lost
            and not lease.parked
            and not lease.holds[0].inherited
        ):
            lease.check()


def _check_before_commit(connection: Any) -> None:
    if entered.get():
        _check_leases()
    if (transaction := connection._dlock_transaction) and transaction.holds:
        transaction.check()


def _settle(connection: Any) -> None:
    """The work has been committed or rolled back."""
    if transaction := connection._dlock_transaction:
        if transaction.by_atomic:
            # atomic() is about to turn autocommit on. Until then a query, say by a receiver of
            # lock_released, would begin a transaction that nobody ends.
            transaction.over = True
        else:
            transaction.let_go()


def _end(connection: Any) -> None:
    if transaction := connection._dlock_transaction:
        transaction.over, connection._dlock_transaction = True, None
        known = begun.get()
        begun.set(() if known == (transaction,) else _unfinished(known))
        if transaction.holds:
            transaction.let_go()


def _unfinished(transactions: tuple[Transaction, ...]) -> tuple[Transaction, ...]:
    return tuple(each for each in transactions if not each.over)


#: Django's own versions of the methods below.
_django = SimpleNamespace()


def _replaces(cls: type) -> Callable[[Callable[..., Any]], None]:
    def install(method: Callable[..., Any]) -> None:
        original = getattr(cls, method.__name__)
        setattr(_django, method.__name__, original)
        setattr(cls, method.__name__, functools.wraps(original)(method))

    return install


BaseDatabaseWrapper._dlock_transaction = None  # type: ignore[attr-defined]


@_replaces(BaseDatabaseWrapper)
def validate_no_broken_transaction(self: Any) -> None:
    # Django calls this before each statement. An execute wrapper would cost ten times more.
    if entered.get():
        _check_leases()
    if self.needs_rollback:
        _django.validate_no_broken_transaction(self)


@_replaces(BaseDatabaseWrapper)
def connect(self: Any) -> None:
    # Stopped half way, it would leave a connection without its isolation level.
    unguarded(_django.connect, self)


@_replaces(BaseDatabaseWrapper)
def set_autocommit(
    self: Any, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False
) -> None:
    by_atomic, transaction = force_begin_transaction_with_broken_autocommit, self._dlock_transaction
    try:
        _django.set_autocommit(self, autocommit, by_atomic)
    finally:
        if transaction and (transaction.over or self.autocommit):
            _end(self)
    if not autocommit and not self._dlock_transaction:
        self._dlock_transaction = transaction = Transaction(self, by_atomic)
        known = begun.get()
        begun.set((*_unfinished(known), transaction) if known else (transaction,))


@_replaces(BaseDatabaseWrapper)
def run_and_clear_commit_hooks(self: Any) -> None:
    if self.autocommit:
        _end(self)  # First, because a callback may send a task that needs the lock.
    _django.run_and_clear_commit_hooks(self)


@_replaces(BaseDatabaseWrapper)
def commit(self: Any) -> None:
    try:
        _check_before_commit(self)
    except LockLost:
        self.validate_no_atomic_block()
        try:
            self.rollback()
        except Error:
            self.close()
        raise
    _django.commit(self)
    _settle(self)


@_replaces(BaseDatabaseWrapper)
def rollback(self: Any) -> None:
    _django.rollback(self)
    _settle(self)


@_replaces(BaseDatabaseWrapper)
def close(self: Any) -> None:
    try:
        _django.close(self)
    finally:
        if self.connection is None or self.closed_in_transaction:
            _end(self)


@_replaces(BaseDatabaseWrapper)
def savepoint_commit(self: Any, sid: str) -> None:
    unguarded(_django.savepoint_commit, self, sid)


@_replaces(BaseDatabaseWrapper)
def savepoint_rollback(self: Any, sid: str) -> None:
    unguarded(_django.savepoint_rollback, self, sid)
    if transaction := self._dlock_transaction:
        transaction.rolled_back_to(sid)


@_replaces(Atomic)
def __exit__(self: Any, kind: Any, error: Any, traceback: Any) -> Any:  # noqa: N807
    # In a TestCase, the savepoint just above the test's own stands for the transaction.
    for transaction in begun.get():
        blocks = transaction.connection.atomic_blocks
        if len(blocks) > 1 and blocks[-1] is self and blocks[-2]._from_testcase:
            break
    else:
        return _django.__exit__(self, kind, error, traceback)
    try:
        if kind is None and not transaction.connection.needs_rollback:
            _check_before_commit(transaction.connection)
    except LockLost as loss:
        kind, error = LockLost, loss
        raise
    finally:
        try:
            _django.__exit__(self, kind, error, traceback)
        finally:
            transaction.let_go()
    return None
