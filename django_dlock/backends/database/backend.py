"""Locks as rows under a unique constraint, on private autocommit connections."""

import atexit
import functools
import sqlite3
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, ClassVar
from weakref import WeakSet

from django.apps import apps
from django.db import Error, connections, router
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.utils import load_backend

from django_dlock.backends.base import Alias, Backend, canonical_host
from django_dlock.backends.database import postgresql, sqlite
from django_dlock.backends.database.mysql import MySQLSession
from django_dlock.backends.database.postgresql import PostgreSQLSession
from django_dlock.backends.database.rows import digest
from django_dlock.backends.database.session import Session
from django_dlock.backends.inbox import Listener, Subscription, inbox
from django_dlock.backends.pool import THREADS, Pool
from django_dlock.backends.rules import Answer, Bid, Record
from django_dlock.runtime.flows import Blocking, Flow, Step
from django_dlock.runtime.process import per_process

SESSIONS: dict[str, Callable[[dict[str, Any], str], Session]] = {
    "postgresql": PostgreSQLSession,
    "mysql": MySQLSession,
    "sqlite": sqlite.SQLiteSession,
}
DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
IDLE_TIMEOUT = 10.0
#: Four round trips and a write to the disk.
SHORTEST_TURN = 0.0015

_backends: Callable[[], "WeakSet[DatabaseBackend]"] = per_process(WeakSet)


class DatabaseBackend(Backend):
    option_types: ClassVar = {"database": (str,)}

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self.database = database = alias.options.get("database", "default")
        if database not in connections.settings:
            known = ", ".join(map(repr, connections.settings))
            raise alias.refuse(f'"database" must be one of {known}, not {database!r}.')
        self._settings = settings = connections.settings[database]
        wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper
        self._vendor = wrapper.vendor
        self._refuse_unusable_database()
        self._name = settings["NAME"]
        on_server = self._vendor != "sqlite"
        port = str(settings["PORT"] or DEFAULT_PORTS.get(self._vendor))
        self.stores = [(canonical_host(settings["HOST"]), port) if on_server else str(self._name)]
        if on_server:
            self.shortest_turn = SHORTEST_TURN
        self._mutex = nullcontext() if on_server else sqlite.mutex
        errors = (Error, OSError, wrapper.Database.Error if on_server else sqlite3.Error)
        self._pool = Pool(alias, self._connect, errors, THREADS, IDLE_TIMEOUT)
        self._notifies = False
        self._listener = Listener(self._subscribe)
        _backends().add(self)

    def acquire(self, bid: Bid) -> Flow[Answer]:
        bid.inbox = inbox().address
        return self._call("acquire", bid)

    def release(self, bid: Bid) -> Flow[bool]:
        resends = self._pool.resends
        held = yield from self._call("release", bid)
        return bool(held) or self._pool.resends != resends

    def renew(self, bids: list[Bid]) -> Flow[list[bool | None]]:
        return self._call("renew", bids, urgent=True)

    def transfer(self, bid: Bid, heir: Bid) -> Flow[bool]:
        change = digest(bid.name), True, Record.transfer, bid, heir
        return bool((yield from self._call("change", *change)))

    def revoke(self, bid: Bid) -> Flow[bool]:
        change = digest(bid.name), True, Record.revoke, bid
        return bool((yield from self._call("change", *change)))

    def read(self, name: str | None = None) -> Flow[dict[str, Record]]:
        return self._call("read", name)

    def sweep(self) -> Flow[None]:
        # Only while in use: between a user's tests the database may be out of bounds, or gone.
        if self._pool.in_use and self._name == self._settings["NAME"]:
            yield from self._call("sweep")

    def rings(self) -> bool:
        return self._notifies and self._listener.listening()

    def tend(self) -> None:
        self._pool.close_idle()
        for session in list(postgresql.sessions()):
            session.interrupt_if_overdue()

    def close(self) -> None:
        self._listener.close()
        self._pool.close()

    def _refuse_unusable_database(self) -> None:
        refuse = self.alias.refuse
        if self._vendor not in SESSIONS:
            raise refuse(
                f"the database {self.database!r} is not PostgreSQL, MySQL, MariaDB or SQLite. "
                'Name one that is in "OPTIONS": {"database": ...}, or use the Redis backend.'
            )
        if self._vendor == "sqlite":
            return
        if not apps.is_installed("django_dlock"):
            raise refuse('add "django_dlock" to INSTALLED_APPS, and run "manage.py migrate".')
        if not router.allow_migrate_model(self.database, apps.get_model("django_dlock.Lock")):
            raise refuse(
                f"a router keeps django_dlock's tables out of the database {self.database!r}. "
                'Allow them there, or name their database in "OPTIONS": {"database": ...}.'
            )

    def _call(self, operation: str, *args: Any, urgent: bool = False) -> Flow[Any]:
        if self._name != self._settings["NAME"]:  # The test runner has switched databases.
            self._name = self._settings["NAME"]
            self.close()
        return self._pool.call(self._step, (operation, args), urgent)

    def _step(self, session: Session, operation: str, args: Any) -> Step:
        return Blocking(self._pool.executor, self._perform, session, operation, args)

    def _perform(self, session: Session, operation: str, args: Any) -> Any:
        try:
            with self._mutex:
                return getattr(session, operation)(*args)
        except Exception as error:
            if session.is_missing_table(error):
                raise self.alias.refuse(
                    "the lock table does not exist. Run "
                    f'"manage.py migrate django_dlock --database {self.database}".'
                ) from error
            raise

    def _connect(self) -> Session:
        session = SESSIONS[self._vendor](self._settings, self.database)
        if isinstance(session, PostgreSQLSession):
            self._notifies = session.direct
        return session

    def _subscribe(self, address: str) -> Subscription:
        with closing(self._connect()) as session:
            assert isinstance(session, PostgreSQLSession)
            yield from session.subscribe(address)


@atexit.register
def _close_all() -> None:
    for backend in list(_backends()):
        backend.close()


def _closing_first(method: Callable[..., Any]) -> Callable[..., Any]:
    """PostgreSQL neither drops nor clones a test database that anyone is connected to."""

    @functools.wraps(method)
    def wrapper(creation: BaseDatabaseCreation, *args: Any, **kwargs: Any) -> Any:
        _close_all()
        if creation.connection.vendor == "sqlite":
            sqlite.remove_lock_file(creation.connection.settings_dict["NAME"])
        return method(creation, *args, **kwargs)

    return wrapper


for _name in ("destroy_test_db", "clone_test_db"):
    setattr(BaseDatabaseCreation, _name, _closing_first(getattr(BaseDatabaseCreation, _name)))
