"""atomic=True: the user's own database decides which holder may commit.

A holder writes its token into the name's claim row before it reads anything, and deletes that row
inside its transaction. A later holder overwrites the token, so the earlier one finds nothing to
delete and rolls back. This holds whatever has happened to the lock store.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, Error, connections, transaction

from django_dlock.backends.database.sql import digest
from django_dlock.core.grant import Grant
from django_dlock.core.lease import Lease, unguarded
from django_dlock.errors import LockLost
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import now, per_process

TABLE = "django_dlock_claim"
INSERT = f"INSERT INTO {TABLE} (digest, token, staked) VALUES (%s, %s, %s) "
ON_CONFLICT = "ON CONFLICT (digest) DO UPDATE SET token = %s, staked = %s"
ON_CONFLICT_MYSQL = "ON DUPLICATE KEY UPDATE token = %s, staked = %s"
DELETE = f"DELETE FROM {TABLE} WHERE digest = %s AND token = %s"
STALE = f"SELECT digest, token FROM {TABLE} WHERE staked < %s LIMIT 100"

#: A claim this old is taken for a dead holder's. Were it alive, it would fail to commit.
LONGEST_CLAIM = 86400
SWEEP_INTERVAL = 60.0

#: Each is a name's digest and a token.
Claims = list[tuple[str, str]]

_next_sweep: Callable[[], dict[str, float]] = per_process(dict)
#: The databases on which an open block has claimed a grant's name.
_claimed: WeakKeyDictionary[Grant, set[str]] = WeakKeyDictionary()


def guard_transaction(lease: Lease, database: str) -> None:
    """Open the guarded transaction, which leaving the lease ends. On failure, leave it now."""
    manager = _guarded_transaction(lease, database)
    try:
        manager.__enter__()
    except BaseException:
        run(lease.leave(quietly=True))
        raise
    lease.guard = manager


@contextmanager
def _guarded_transaction(lease: Lease, database: str) -> Iterator[None]:
    if database not in connections:
        raise ImproperlyConfigured(f"atomic={database!r} is not an alias in DATABASES.")
    connection = connections[database]
    # An outer block that has claimed a name answers for it.
    grants = [grant for grant in lease.grants if database not in _claimed.get(grant, ())]
    claims = [(_key(grant), grant.bid.token) for grant in grants]
    joins = not connection.get_autocommit()
    staked = committed = False
    for grant in grants:
        _claimed.setdefault(grant, set()).add(database)
    try:
        if not joins:
            _sweep(connection)
            with transaction.atomic(database) if len(claims) > 1 else nullcontext():
                _stake(connection, claims)
        with transaction.atomic(database):
            if joins:
                _stake(connection, claims)
            staked = True
            try:
                yield
                redeemed = _redeem(connection, lease, grants, claims)
            except BaseException:
                if joins:  # The savepoint undoes the body, so the rest may still commit.
                    run(lease.leave(quietly=True))
                raise
        committed = redeemed
    except DatabaseError as error:
        if not staked and _lacks_table(connection):
            raise ImproperlyConfigured(
                f"atomic needs the table {TABLE} in the database {database!r}. Add django_dlock "
                f'to INSTALLED_APPS and run "manage.py migrate --database {database}".'
            ) from error
        raise
    finally:
        for grant in grants:
            _claimed[grant].discard(database)
        if not (committed or joins):
            with suppress(Error):
                unguarded(_delete, connection, claims)


def _redeem(connection: Any, lease: Lease, grants: list[Grant], claims: Claims) -> bool:
    """Delete our claims, or raise. False if the transaction is going to roll back anyway."""
    if connection.needs_rollback:
        return False
    if _delete(connection, claims) != len(claims):
        for grant in grants:
            grant.report_loss()
        raise LockLost(f"The lock {lease.name!r} has another holder.", lease.name)
    lease.release()  # Left inside the transaction, the lock goes right after the commit.
    return True


def _lacks_table(connection: Any) -> bool:
    try:
        return TABLE not in connection.introspection.table_names()
    except Error:
        return False


def _key(grant: Grant) -> str:
    return digest(f"{grant.backend.alias.name}\0{grant.bid.name}")


def _stake(connection: Any, claims: Claims) -> None:
    sql = INSERT + (ON_CONFLICT_MYSQL if connection.vendor == "mysql" else ON_CONFLICT)
    staked = int(time.time())
    with connection.cursor() as cursor:
        for key, token in claims:
            cursor.execute(sql, (key, token, staked, token, staked))


def _delete(connection: Any, claims: Claims) -> int:
    deleted = 0
    with connection.cursor() as cursor:
        for claim in claims:
            cursor.execute(DELETE, claim)
            deleted += cursor.rowcount
    return deleted


def _sweep(connection: Any) -> None:
    if now() > _next_sweep().get(connection.alias, -math.inf):
        _next_sweep()[connection.alias] = now() + SWEEP_INTERVAL
        with connection.cursor() as cursor:
            cursor.execute(STALE, (int(time.time()) - LONGEST_CLAIM,))
            stale = list(cursor.fetchall())
        _delete(connection, stale)
