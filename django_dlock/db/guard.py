"""A holder's write lands within its lease or not at all.

Looking at the lease before a statement is not enough, because the statement can be held up on its
way. So a write is never its own commit, and a commit takes three steps: the server starts a timer
after which it refuses to commit; we see that the lease outlasts that timer; we commit. No two
clocks are compared.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import TracebackType
from typing import Any, Self

from django.db import Error

from django_dlock.backends.database import DatabaseBackend
from django_dlock.core.grant import Grant
from django_dlock.db import statements
from django_dlock.db.mysql import MySQL
from django_dlock.db.postgresql import PostgreSQL
from django_dlock.db.sqlite import SQLite, wait_for_commits
from django_dlock.db.vendor import Vendor
from django_dlock.errors import LockLost
from django_dlock.runtime.process import now

VENDORS: dict[str, type[Vendor]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}

#: The timer's part of what is left of the lease. A lease that is being renewed has two thirds of
#: its ttl left at the least, so it still outlasts a timer that was set before a long statement.
TIMER_SHARE = 0.5
#: Its part of the time for which the lease is sure. A process that stalls for longer than the
#: timer loses its session, so this is about as large as MARGIN and a round trip allow.
SURE_SHARE = 0.7
#: The lease has to be this many times the timer, since the commit itself takes time too.
MARGIN = 1.2
#: A commit waits for a silent store rather than start with less time than this.
TO_COMMIT = 0.5


def execute(
    cursor: Any, grants: list[Grant], send: Callable[[], Any], sql: Any, params: Any, many: bool
) -> Any:
    """Run a holder's statement, which `send` gives to Django."""
    connection = cursor.db
    time_left(grants)
    if connection.vendor == "sqlite":
        wait_for_commits(connection, grants)
    vendor = VENDORS.get(connection.vendor, Vendor)
    text = statements.text_of(sql, connection)
    verbs = statements.verbs(text, vendor.not_code)
    if verbs in (["COMMIT"], ["END"]):
        return commit(connection, grants, send)
    if not (connection.autocommit and vendor.is_write(verbs) and connection.connection):
        return send()
    # The timer would run while a bulky statement is on its way, so it starts afterwards.
    return _write(cursor, grants, send, timer_first=not (many or statements.is_bulky(text, params)))


def commit(connection: Any, grants: list[Grant], send: Callable[[], Any]) -> Any:
    """Commit the caller's transaction by `send`. Roll it back if the lease does not allow that."""
    results = []
    with Commit(connection, grants) as guarded:
        if guarded.vendor.in_transaction():
            guarded.finish(lambda: results.append(send()))
            return results[0]
        time_left(grants)
    return send()


def time_left(grants: list[Grant], ahead: float = 0) -> float:
    """For how long they are all sure. It waits for a store that is silent, or raises LockLost."""
    while True:
        until = math.inf
        for grant in grants:
            until = min(until, grant.make_sure(ahead))
        if (left := until - now()) > 0 or any(grant.ended for grant in grants):
            return left


def _write(cursor: Any, grants: list[Grant], send: Callable[[], Any], timer_first: bool) -> Any:
    guarded = Commit(cursor.db, grants)
    try:
        with guarded:
            if guarded.begin(timer_first):
                result = guarded.vendor.keep_result(cursor, send())
                guarded.finish(None)
                return result
    except Error as error:
        if not guarded.vendor.needs_autocommit(error):
            raise
        time_left(grants)
    return send()


class Commit:
    """One guarded commit. Leaving it cleans up, and says what a failure means."""

    def __init__(self, connection: Any, grants: list[Grant]) -> None:
        self.vendor = VENDORS.get(connection.vendor, Vendor)(connection)
        self._connection = connection
        self._grants = grants
        self._own_transaction = False
        #: The earliest moment at which the server's timer can have started.
        self._timer_set = math.inf
        #: For a commit that has been sent, the time after which it can no longer land.
        self._lands_by: float | None = None

    def begin(self, with_timer: bool) -> bool:
        timer = self._choose_timer() if with_timer else None
        # Until begin() returns, an interruption has to assume that the transaction is open.
        self._timer_set, self._own_transaction = now(), True
        self._own_transaction = self.vendor.begin(timer)
        return self._own_transaction

    def finish(self, send: Callable[[], object] | None) -> None:
        vendor = self.vendor
        while True:
            left = min(self._lease_left(), self._sure_left())
            if left <= vendor.timer * MARGIN:
                if 0 < vendor.timer < math.inf and self._sure_left() < TO_COMMIT * MARGIN:
                    # It must not end the session while we wait for the store.
                    self._start_timer(self._lease_left())
                self._start_timer(self._choose_timer())
                continue
            spare = (left - vendor.timer) / 2
            self._lands_by = now() + vendor.timer + spare
            committed = vendor.commit(send, spare)
            self._lands_by, vendor.timer = None, math.inf
            if committed:
                return

    def _start_timer(self, seconds: float) -> None:
        self._timer_set = now()
        self.vendor.start_timer(seconds)

    def _choose_timer(self) -> float:
        sure = time_left(self._forgettable, TO_COMMIT)
        return min(sure * SURE_SHARE, self._lease_left() * TIMER_SHARE)

    def _lease_left(self) -> float:
        deadline = math.inf
        for grant in self._grants:
            if grant.lost:
                raise grant.error()
            deadline = min(deadline, grant.deadline)
        return deadline - now()

    def _sure_left(self) -> float:
        return min([math.inf, *(grant.sure_until for grant in self._forgettable)]) - now()

    @cached_property
    def _forgettable(self) -> list[Grant]:
        """A lock in this very run of this server cannot be forgotten before the commit is."""
        return [g for g in self._grants if g.backend.forgets and not self._is_kept_here(g)]

    def _is_kept_here(self, grant: Grant) -> bool:
        backend = grant.backend
        run_id = isinstance(backend, DatabaseBackend) and backend.confirmed_by(grant.bid)
        return bool(run_id) and run_id == self.vendor.run_id()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        driver_error = self._connection.Database.Error
        try:
            if error is not None:
                self._clean_up_after(error)
        finally:
            self._restore()
        if isinstance(error, driver_error):
            self._connection.wrap_database_errors.__exit__(kind, error, tb)

    def _restore(self) -> None:
        try:
            self.vendor.restore()
        except BaseException as error:
            if self._own_transaction:  # Autocommit may still be off.
                self._give_up_connection()
            # The commit stands, so a dead connection is the next statement's error.
            if not isinstance(error, self._connection.Database.Error):
                raise

    def _clean_up_after(self, error: BaseException) -> None:
        driver_error = self._connection.Database.Error
        try:
            if self._own_transaction or isinstance(error, LockLost):
                self.vendor.roll_back()
            else:
                self.vendor.recover_or_raise()
        except driver_error:
            self._give_up_connection()
            if isinstance(error, (Error, driver_error)):
                self._raise_if_late(error)
        except BaseException:
            self._give_up_connection()
            raise

    def _give_up_connection(self) -> None:
        if self._lands_by is not None:
            for grant in self._grants:  # The commit may be on its way still.
                grant.keep_until(self._lands_by)
        with suppress(Error):
            self._connection.close()
        if self._connection.connection is None:
            # Or atomic() would connect again only to turn autocommit on, and might fail at that.
            self._connection.closed_in_transaction = True

    def _raise_if_late(self, error: BaseException) -> None:
        late = [grant for grant in self._grants if grant.lost]
        if not late and now() - self._timer_set > self.vendor.timer:
            late = [min(self._grants, key=lambda grant: grant.sure_until)]
        if late:
            late[0].report_loss()
            name = late[0].name
            outcome = (
                "The write was not committed."
                if self._lands_by is None
                else "The commit was not answered: it may have gone through, within the lease."
            )
            raise LockLost(f"The lock {name!r} was lost. {outcome}", name) from error
