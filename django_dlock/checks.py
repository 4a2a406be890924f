"""System checks. Only `check --deploy` and `check --database` talk to a server."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, register
from django.core.checks import Warning as Caution
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from django_dlock.backends.base import Backend
from django_dlock.backends.database import DatabaseBackend
from django_dlock.backends.locmem import LocMemBackend
from django_dlock.backends.quorum import QuorumBackend
from django_dlock.core.scopes import tenant_schema
from django_dlock.core.settings import build, configured, get_backend
from django_dlock.core.trial import try_out
from django_dlock.errors import LockError

TAG = "dlock"
NEARLY_DLOCK = re.compile(r"(DJANGO_)?(D_?|DISTRIBUTED_)LOCKS?(_\w+)?")


@register(TAG)
def check_settings(**_: Any) -> list[CheckMessage]:
    """Whatever the first lock would refuse, and what is probably a slip."""
    try:
        aliases = configured()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="django_dlock.E001")]
    refusals = []
    for alias in aliases:
        try:
            _check_routers(build(alias, {}))
        except ImproperlyConfigured as error:
            refusals.append(str(error))
        except Exception as error:  # From a driver that was given a value of the wrong kind.
            refusals.append(f"DLOCK[{alias!r}]: {error!r}")
    # A quorum repeats what is wrong with a member.
    errors = [Error(refusal, id="django_dlock.E001") for refusal in dict.fromkeys(refusals)]
    return [*errors, *_slips(), *_short_histories(), *_stale_snapshots()]


@register(TAG, deploy=True)
def check_deployment(**_: Any) -> list[CheckMessage]:
    return [
        message
        for backend in _backends()
        for message in (*_risks(backend), *_ask_server(backend, _try_out))
    ]


@register(Tags.database)
def check_lock_tables(databases: Sequence[str] | None = None, **_: Any) -> list[CheckMessage]:
    # migrate runs this check just before it makes the table.
    if not databases or sys.argv[1:2] == ["migrate"]:
        return []
    return [
        message
        for backend in _backends()
        if isinstance(backend, DatabaseBackend) and backend.database in databases
        for message in _ask_server(backend, _read)
    ]


def _backends() -> list[Backend]:
    """Those that `check_settings` has no error for."""
    backends = []
    with suppress(ImproperlyConfigured):
        for alias in configured():
            with suppress(Exception):
                backends.append(get_backend(alias))
    return backends


def _check_routers(backend: Backend) -> None:
    # Inside a tenant they answer for its schema, and the lock's tables are in the public one.
    if isinstance(backend, DatabaseBackend) and backend.needs_migrations and not tenant_schema():
        database = backend.database
        if not router.allow_migrate_model(database, apps.get_model("django_dlock.Lock")):
            raise backend.alias.refuse(
                f"a router keeps django_dlock's tables out of the database {database!r}. Allow "
                'them there, or name their database in "OPTIONS": {"database": ...}. With '
                "django-tenants, put the app in SHARED_APPS."
            )


def _slips() -> Iterator[CheckMessage]:
    if "default" not in configured():
        yield Caution(
            'DLOCK has no "default" alias, so a lock without using= will fail.',
            hint='Name one of the aliases "default".',
            id="django_dlock.W001",
        )
    if not getattr(settings, "DLOCK", None):
        for name in filter(NEARLY_DLOCK.fullmatch, set(dir(settings)) - {"DLOCK"}):
            yield Caution(
                f"The setting {name} is ignored, so locks are kept in the default database.",
                hint="The only setting is DLOCK.",
                id="django_dlock.W002",
            )


def _short_histories() -> Iterator[CheckMessage]:
    for alias, entry in configured().items():
        history = entry.get("HISTORY") if isinstance(entry, Mapping) else None
        if isinstance(history, int | float) and 0 < history < 3600:
            yield Caution(
                f"DLOCK[{alias!r}] keeps incidents for only {history} seconds.",
                hint=f"For days, write timedelta(days={history}).",
                id="django_dlock.W010",
            )


def _stale_snapshots() -> Iterator[CheckMessage]:
    for alias, database in connections.settings.items():
        if database["ATOMIC_REQUESTS"] and re.search(
            "repeatable|serializable", _isolation(alias), re.IGNORECASE
        ):
            yield Caution(
                f"The database {alias!r} has ATOMIC_REQUESTS and an isolation level above read "
                "committed. A view's snapshot can be older than its lock, and miss what the "
                "previous holder wrote.",
                hint="Use read committed, or mark the locked views non_atomic_requests and give "
                "their locks atomic=True.",
                id="django_dlock.W003",
            )


def _isolation(alias: str) -> str:
    """What a database's settings say about its isolation level."""
    options, vendor = connections.settings[alias]["OPTIONS"], connections[alias].vendor
    if vendor == "mysql":  # None leaves it to the server, whose default is not Django's.
        return options.get("isolation_level", "read committed") or "repeatable read"
    if vendor == "postgresql" and "isolation_level" in options:
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        with suppress(ValueError):  # Django refuses it when it connects.
            return str(IsolationLevel(options["isolation_level"]).name)
    return str(options.get("options", ""))


def _risks(backend: Backend) -> Iterator[CheckMessage]:
    where, options = f"DLOCK[{backend.alias.name!r}]", backend.alias.options
    if isinstance(backend, LocMemBackend) and not settings.DEBUG:
        yield Error(
            f"{where} keeps locks in memory, where no other process sees them.",
            hint="Use the database or Redis backend outside tests.",
            id="django_dlock.E002",
        )
    if options.get("allow_unsafe_storage"):
        yield Caution(
            f"{where} has allow_unsafe_storage. If its Redis does not say which run it is, a "
            "failover or a restart from an old snapshot may give one lock to two holders.",
            hint="Allow INFO on the server, and remove the option.",
            id="django_dlock.W004",
        )
    if options.get("replicas") in (0, "0"):
        yield Caution(
            f"{where} waits for no replica, so it may go on using a primary that was replaced.",
            hint='Remove "replicas" to wait for those that are online.',
            id="django_dlock.W005",
        )
    if isinstance(backend, QuorumBackend) and len(options["members"]) == 2:
        yield Caution(
            f"{where} has two members, so it stops when either one does.",
            hint="Add a third.",
            id="django_dlock.W006",
        )


def _read(backend: Backend) -> list[CheckMessage]:
    backend.read("check")
    return []


def _try_out(backend: Backend) -> list[CheckMessage]:
    if try_out(backend):
        return []
    return [
        Caution(
            f"DLOCK[{backend.alias.name!r}] did not wake a waiter, so hand-offs will be slow.",
            hint="Allow PUBLISH and SUBSCRIBE, on the channels that match *dlock:*.",
            id="django_dlock.W009",
        )
    ]


def _ask_server(
    backend: Backend, ask: Callable[[Backend], list[CheckMessage]]
) -> Iterator[CheckMessage]:
    if isinstance(backend, QuorumBackend):  # Each member is asked as an alias of its own.
        return
    try:
        yield from ask(backend)
    except LockError as error:
        yield Caution(str(error), id="django_dlock.W007")
    except ImproperlyConfigured as error:
        if isinstance(backend, DatabaseBackend):  # An error would block a pending migration.
            yield Caution(str(error), id="django_dlock.W008")
        else:
            yield Error(str(error), id="django_dlock.E003")
