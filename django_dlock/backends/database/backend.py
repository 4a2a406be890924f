"""Locks as rows under a unique constraint, on private autocommit connections."""

import atexit
import sqlite3
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from django.apps import apps
from django.db import connections
from django.db.utils import load_backend

from django_dlock.backends.base import Alias, canonical_host
from django_dlock.backends.database import bulk, postgresql
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.mysql import MySQLConnection
from django_dlock.backends.database.operation import Operation
from django_dlock.backends.database.postgresql import PostgreSQLConnection
from django_dlock.backends.database.sqlite import SQLiteConnection
from django_dlock.backends.grace import ForgetfulBackend
from django_dlock.backends.pool import Pool
from django_dlock.backends.rules import Answer, Bid, Record, Refusal
from django_dlock.backends.waiters import Listener, Subscription
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now, per_process

VENDORS: dict[str, Any] = {
    "postgresql": PostgreSQLConnection,
    "mysql": MySQLConnection,
    "sqlite": SQLiteConnection,
}
DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
CONNECTIONS = 6
IDLE_TIMEOUT = 10.0
SECOND_LOOK = 0.02

_backends: Callable[[], WeakSet[DatabaseBackend]] = per_process(WeakSet)


class DatabaseBackend(ForgetfulBackend):
    option_types: ClassVar = {"database": (str,)}

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self.database = database = alias.options.get("database", "default")
        if database not in connections.settings:
            known = ", ".join(map(repr, connections.settings))
            raise alias.refuse(f'"database" must be one of {known}, not {database!r}.')
        self.databases = [database]
        self._settings = settings = connections.settings[database]
        wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper
        self._vendor = wrapper.vendor
        #: SQLite keeps its locks in a file of their own.
        self.needs_migrations = self._vendor != "sqlite"
        self._refuse_unusable_database()
        self.forgets = self._vendor == "postgresql"
        self._name = settings["NAME"]
        on_server = self._vendor != "sqlite"
        port = str(settings["PORT"] or DEFAULT_PORTS.get(self._vendor))
        self.stores = [(canonical_host(settings["HOST"]), port) if on_server else str(self._name)]
        self.shortest_turn = VENDORS[self._vendor].shortest_turn
        errors = (wrapper.Database.Error if on_server else sqlite3.Error,)
        self._pool = Pool(
            alias, self._server.breaker, self._connect, errors, CONNECTIONS, one_per_caller=True
        )
        self._turns: WeakValueDictionary[str | None, Mutex] = WeakValueDictionary()
        self._notifies = self._is_down = False
        self._listener = Listener(self._subscribe)
        _backends().add(self)

    def _acquire(self, bid: Bid) -> Answer:
        return self.call(bid.name, lambda db: Operation(db, bid).acquire())

    def _release(self, bid: Bid) -> bool:
        return self.call(bid.name, lambda db: Operation(db, bid).release())

    def _renew(self, bids: list[Bid]) -> list[bool | None]:
        return self.call(None, lambda db: bulk.renew(db, bids))

    def _transfer(self, bid: Bid, successor: Bid) -> bool:
        return self.call(bid.name, lambda db: Operation(db, bid).apply(Record.transfer, successor))

    def _reclaim(self, bids: list[Bid]) -> list[bool | None]:
        return self.call(None, lambda db: bulk.reclaim(db, bids))

    def _read_marks(self, names: list[str]) -> list[tuple[object, float] | None]:
        def read(db: Connection) -> list[tuple[object, float] | None]:
            db.confirm_run()  # The stored mark was read on connecting, and holds for the whole run.
            return [(db.run_id, db.grace_left())] * len(names)

        if self._is_down:  # Do not queue behind calls to a dead host: its standby may be up now.
            self._turns = WeakValueDictionary()
            self._pool.close()
        try:
            readings = self.call("", read)
        except LockUnavailable:
            self._is_down = True
            raise
        self._is_down = False
        return readings

    def revoke(self, bid: Bid) -> bool:
        return self.call(bid.name, lambda db: Operation(db, bid).apply(Record.revoke))

    def read(self, name: str | None = None) -> dict[str, Record]:
        return self.call(name or "", lambda db: bulk.read(db, name))

    def sweep(self) -> None:
        # Only while in use: between a user's tests the database may be out of bounds, or gone.
        if self._pool.is_open and self._name == self._settings["NAME"]:
            self.call("", bulk.sweep)

    def wakes_waiters(self) -> bool:
        return self._notifies and self._listener.listening()

    def pause(self, refusal: Refusal, stalled: float) -> float:
        pause = super().pause(refusal, stalled)
        # A release that began just before the waiter's row was there does not tell it.
        return pause if refusal.ahead or stalled > SECOND_LOOK else min(pause, SECOND_LOOK)

    def tend(self, holding: bool) -> None:
        super().tend(holding)
        self._pool.close_idle(IDLE_TIMEOUT, keep_one=holding)
        postgresql.interrupt_overdue()

    def close(self) -> None:
        self._listener.close()
        self._pool.close()

    def uses(self, database: str) -> bool:
        return connections.settings.get(database) is self._settings

    def _refuse_unusable_database(self) -> None:
        refuse = self.alias.refuse
        if self._vendor not in VENDORS:
            raise refuse(
                f"the database {self.database!r} is not PostgreSQL, MySQL, MariaDB or SQLite. "
                'Name one that is in "OPTIONS": {"database": ...}, or use the Redis backend.'
            )
        if self.needs_migrations and not apps.is_installed("django_dlock"):
            raise refuse('add "django_dlock" to INSTALLED_APPS, and run "manage.py migrate".')

    def call[T](
        self, name: str | None, work: Callable[[Connection], T], borrows: bool = False
    ) -> T:
        """Work with a private connection. If that has been dropped, the work is done again."""
        if self._name != self._settings["NAME"]:  # The test runner has switched databases.
            self._name = self._settings["NAME"]
            self.close()
        asked = now()
        # Threads take turns at a name, so a crowd on one uses one connection and delays no other.
        turn = self._turns.setdefault(name, Mutex(reentrant=True))
        with turn:  # Only the variable keeps it in `_turns`.
            result: T = (self._pool.borrow if borrows else self._pool.call)(
                self._perform, work, asked
            )
        return result

    def _perform[T](self, db: Connection, work: Callable[[Connection], T]) -> T:
        try:
            return work(db)
        except Exception as error:
            if db.is_missing_table(error):
                raise self.alias.refuse(
                    "a lock table does not exist. Run "
                    f'"manage.py migrate django_dlock --database {self.database}".'
                ) from error
            raise

    def _connect(self) -> Connection:
        db: Connection = VENDORS[self._vendor](self._settings)
        try:
            self._perform(db, type(db).read_mark)
        except BaseException:
            db.close()
            raise
        db.found_dead = self.found_dead
        self._notifies, self._server.run_id = db.notifies, db.run_id
        return db

    def _subscribe(self) -> Subscription:
        subscription: Subscription = self.call("", PostgreSQLConnection.listen)  # type: ignore[arg-type]
        return subscription


@atexit.register
def close_all() -> None:
    for backend in list(_backends()):
        backend.close()
