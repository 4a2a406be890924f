"""SQLite has no server to refuse a late commit. The next holder waits for it instead.

A holder locks a file beside the database, then looks at its lease, then commits. A new holder
waits for that file before its first statement. So it sees every commit that passed the check.
"""

import functools
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from django.core.files import locks
from django.db import OperationalError

from django_dlock.backends.database.sqlite import COMMIT_SUFFIX, MEMORY, is_busy, lock_file
from django_dlock.core.grant import Grant
from django_dlock.db.vendor import Vendor
from django_dlock.runtime.process import now

#: That of Python's sqlite3.
DEFAULT_TIMEOUT = 5.0

_caught_up: WeakKeyDictionary[Grant, set[str]] = WeakKeyDictionary()


class SQLite(Vendor):
    writes = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE"})

    _file: int | None = None
    _busy_timeout: int | None = None
    _pauses: Iterator[None] | None = None

    def in_transaction(self) -> bool:
        return bool(self.driver.in_transaction)

    def begin(self, timer: float | None) -> bool:
        if self.in_transaction():
            return False
        self.run("BEGIN")
        return True

    def keep_result(self, cursor: Any, result: Any) -> Any:
        """SQLite does not commit while a RETURNING has rows that nobody has fetched."""
        if cursor.cursor.description is None:
            return result
        cursor.cursor = Fetched(cursor.cursor)
        return cursor.cursor

    def start_timer(self, seconds: float) -> None:
        if self._busy_timeout is None:
            # A commit must not wait for readers with the file locked: one may be waiting for it.
            [(self._busy_timeout,)] = self.driver.execute("PRAGMA busy_timeout")
            self.run("PRAGMA busy_timeout = 0")
        self._unlock()
        self._file = _lock(self.connection, locks.LOCK_SH)
        self.timer = 0

    def commit(self, send: Callable[[], object] | None, spare: float) -> bool:
        try:
            return super().commit(send, spare)
        except (sqlite3.OperationalError, OperationalError) as error:
            self._unlock()
            self._pauses = self._pauses or _pauses((self._busy_timeout or 0) / 1000)
            if is_busy(error.__cause__ or error):
                for _ in self._pauses:
                    return False
            raise

    def roll_back(self) -> None:
        self.driver.rollback()

    def restore(self) -> None:
        self._unlock()
        if self._busy_timeout is not None:
            self.run(f"PRAGMA busy_timeout = {self._busy_timeout}")

    def _unlock(self) -> None:
        file, self._file = self._file, None
        _unlock(file)


class Fetched:
    """A cursor whose rows are in memory, until it runs another statement."""

    def __init__(self, cursor: Any) -> None:
        rows = cursor.fetchall()
        self._cursor: Any = cursor._cursor if isinstance(cursor, Fetched) else cursor
        self._rows: Iterator[Any] = iter(rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute"):
            self._rows = self._cursor
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __next__(self) -> Any:
        return next(self._rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self._rows, self._cursor.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)


def wait_for_commits(connection: Any, grants: list[Grant]) -> None:
    """Wait for earlier holders' commits, once for each grant and database."""
    for grant in grants:
        if connection.alias not in _caught_up.get(grant, ()):
            _unlock(_lock(connection, locks.LOCK_EX))
            _caught_up.setdefault(grant, set()).add(connection.alias)


def _lock(connection: Any, mode: int) -> int | None:
    """Return the locked file, or None for a database that no other process can write to."""
    settings = connection.settings_dict
    file = _open(_path(settings["NAME"]))
    if file is None or locks.lock(file, mode | locks.LOCK_NB):
        return file
    try:
        for _ in _pauses(settings["OPTIONS"].get("timeout", DEFAULT_TIMEOUT)):
            if locks.lock(file, mode | locks.LOCK_NB):
                return file
        raise OperationalError("database is locked")
    except BaseException:
        os.close(file)
        raise


def _unlock(file: int | None) -> None:
    if file is not None:
        locks.unlock(file)  # Closing is not enough if another thread has forked meanwhile.
        os.close(file)


@functools.lru_cache(maxsize=64)
def _path(database: Any) -> str | None:
    path = lock_file(database)
    return None if path == MEMORY else path + COMMIT_SUFFIX


def _open(path: str | None) -> int | None:
    if path is None:
        return None
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY)
    if not os.access(os.path.dirname(path), os.W_OK):
        return None  # SQLite could not make its journal either.
    file = os.open(path, os.O_RDONLY | os.O_CREAT)
    with suppress(PermissionError):  # Another user has just made it.
        os.chmod(path, 0o644)  # It is empty, and every user of the database has to open it.
    return file


def _pauses(timeout: float) -> Iterator[None]:
    started = now()
    while (waited := now() - started) < timeout:
        time.sleep(min(0.0001 + waited / 4, 0.01))
        yield
