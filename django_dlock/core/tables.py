"""The tables that are in a database whatever the lock backend, since a cache may be cleared.

They are reached as lock rows are, on a private connection, and on the same one if locks are in
that database too. So nothing here takes part in the user's transaction.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.dispatch import receiver

from django_dlock.backends.base import Alias
from django_dlock.backends.database.backend import VENDORS, DatabaseBackend
from django_dlock.backends.database.connection import Connection, Result
from django_dlock.backends.database.sqlite import MEMORY, lock_file
from django_dlock.core.off_limits import is_off_limits
from django_dlock.core.renewer import renewer
from django_dlock.core.scopes import INTERNAL
from django_dlock.core.settings import BACKEND_SETTINGS, configured, get_backend
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import per_process

_chosen: Callable[[], list[DatabaseBackend]] = per_process(list)


class _Tables(Alias):
    """Stands for a DLOCK alias where none keeps its locks in the database."""

    def refuse(self, problem: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(f"The database {self.name!r}: {problem}")

    def unavailable(self, reason: object) -> LockUnavailable:
        return LockUnavailable(f"The database {self.name!r} is unavailable ({reason}).")


def query(
    template: str, flush: bool = True, lists: dict[str, list[Any]] | None = None, **values: Any
) -> Result:
    """Run one statement, which commits by itself and has to be safe to send twice."""
    return connected(lambda db: db.query(template, values, flush, **lists or {}))


def connected[T](work: Callable[[Connection], T], borrows: bool = False) -> T:
    """With `borrows`, locks do not wait for the work if it is slow."""
    chosen = _chosen()
    backend = next(iter(chosen), None)
    if backend is None or not backend.uses(backend.database):
        chosen[:] = [backend := _backend_for(_database())]
    if is_off_limits(backend.database):
        raise LockUnavailable(f"This test may not use the database {backend.database!r}.")
    return backend.call(INTERNAL + ("borrowed" if borrows else "own"), work, borrows)


def is_in_memory() -> bool:
    database = connections[_database()]
    return database.vendor == "sqlite" and lock_file(database.settings_dict["NAME"]) == MEMORY


def _database() -> str:
    """Not `db_for_write`, whose answer may depend on the tenant or the request."""
    if not apps.is_installed("django_dlock"):
        raise ImproperlyConfigured('Add "django_dlock" to INSTALLED_APPS, and run "migrate".')
    model = apps.get_model("django_dlock.ParkedTask")
    for database in (DEFAULT_DB_ALIAS, *connections):
        if connections[database].vendor in VENDORS and router.allow_migrate_model(database, model):
            return database
    if connections[DEFAULT_DB_ALIAS].vendor in VENDORS:
        return DEFAULT_DB_ALIAS  # Inside a tenant, routers answer for its schema.
    raise ImproperlyConfigured("DATABASES has no PostgreSQL, MySQL, MariaDB or SQLite database.")


def _backend_for(database: str) -> DatabaseBackend:
    for alias in configured():
        with suppress(ImproperlyConfigured):
            backend = get_backend(alias)
            if isinstance(backend, DatabaseBackend) and backend.uses(database):
                return backend
    backend = DatabaseBackend(_Tables(database, {"database": database}, 0, 0, get_backend))
    renewer().watch([backend])
    return backend


@receiver(setting_changed)
def _choose_again(setting: str, **_: Any) -> None:
    while setting in BACKEND_SETTINGS and _chosen():
        _chosen().pop().close()
