"""The database backend: PostgreSQL, MySQL, MariaDB or SQLite."""

from django_dlock.backends.database.backend import DatabaseBackend

__all__ = ["DatabaseBackend"]
