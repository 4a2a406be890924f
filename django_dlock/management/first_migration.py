"""Making the lock's own tables, on a database where several hosts are about to migrate.

Until they exist only the server's own kind of lock can keep those hosts apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections, transaction
from django.db.migrations.executor import MigrationExecutor

from django_dlock.backends.base import Backend
from django_dlock.backends.database import DatabaseBackend

APP = "django_dlock"
MYSQL_NAME, MYSQL_PATIENCE = "django_dlock.migrate", 600
POSTGRESQL_KEY = 1684827492, 0


def migrate_lock_tables(backend: Backend) -> None:
    for part in (backend, *backend.parts):
        if isinstance(part, DatabaseBackend) and part.needs_migrations:
            with suppress(ImproperlyConfigured):
                part.read(APP)  # Django's own connection would wait for a dead server for ever.
            connection = connections[part.database]
            try:
                with _alone(connection):
                    # Not the migrate command, whose signals expect other apps' tables.
                    executor = MigrationExecutor(connection)
                    executor.migrate(executor.loader.graph.leaf_nodes(APP))
            except DatabaseError as error:
                raise part.alias.refuse(f"the lock tables could not be made: {error}") from error
            finally:
                connection.close()


@contextmanager
def _alone(connection: Any) -> Iterator[None]:
    if connection.vendor == "postgresql":
        # Within one transaction, which is all that a pooler keeps together.
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute("SELECT pg_advisory_xact_lock(%s, %s)", POSTGRESQL_KEY)
            yield
    else:
        with connection.cursor() as cursor:  # Closing the connection frees it.
            cursor.execute("SELECT GET_LOCK(%s, %s)", (MYSQL_NAME, MYSQL_PATIENCE))
            if not cursor.fetchone()[0]:
                raise DatabaseError("another host has been making them for ten minutes.")
        yield
