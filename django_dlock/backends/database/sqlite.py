"""SQLite, in a file beside the database.

A second connection to the database itself would block behind the caller's own transaction.
"""

import json
import math
import os
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from django_dlock.backends.base import TIMEOUT
from django_dlock.backends.database.rows import TABLE, prepare
from django_dlock.backends.database.session import Session
from django_dlock.backends.rules import FORMAT, Bid, micros
from django_dlock.runtime.process import now

MEMORY = ":memory:"
#: Added to the locks' file, it names the one that orders holders' commits.
COMMIT_SUFFIX = "-commit"
# SQLite's clock counts milliseconds. Keeping it ahead of every fence that it gave makes
# fences rise within one.
NOW = (
    "max(CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000,"
    " (SELECT floor FROM clock))"
)
ADVANCE = (
    f"BEGIN UPDATE clock SET floor = new.fence + 1 WHERE new.fence BETWEEN floor AND {NOW}; END"
)
SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS {TABLE} (
    digest TEXT PRIMARY KEY, name TEXT, version INTEGER, owner TEXT,
    fence INTEGER, expires INTEGER, entries TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS clock AS SELECT 0 AS floor;
CREATE TRIGGER IF NOT EXISTS inserted AFTER INSERT ON {TABLE} {ADVANCE};
CREATE TRIGGER IF NOT EXISTS granted AFTER UPDATE OF fence ON {TABLE} {ADVANCE};
"""

#: One operation at a time, and none while the process forks.
mutex = threading.RLock()
_sessions: "WeakSet[SQLiteSession]" = WeakSet()
_in_memory: dict[tuple[int, str], sqlite3.Connection] = {}


def lock_file(database: Any) -> str:
    """The path of the locks' file for a database's NAME."""
    name = str(database)
    if name in ("", MEMORY) or "mode=memory" in name or name.startswith(f"file:{MEMORY}"):
        return MEMORY
    path = unquote(urlsplit(name).path) if name.startswith("file:") else name
    return f"{os.path.realpath(path)}.dlock"


def remove_lock_file(database: Any) -> None:
    if (path := lock_file(database)) != MEMORY:
        for suffix in ("", "-wal", "-shm", COMMIT_SUFFIX):
            Path(path + suffix).unlink(missing_ok=True)


class SQLiteSession(Session):
    listed = staticmethod(json.dumps)
    statements = {
        name: sql.replace("%s", "?")
        for name, sql in prepare(
            {"now": NOW, "greatest": "max", "among": "IN (SELECT value FROM json_each(%s))"},
            insert="INSERT OR IGNORE INTO {table} ({columns}) "
            "VALUES (%s, %s, %s, %s, {now}, {now} + %s, %s)",
            fence="SELECT fence FROM {table} WHERE digest = %s AND owner = %s",
        ).items()
    }

    def __init__(self, settings: dict[str, Any], alias: str) -> None:
        self._path = lock_file(settings["NAME"])
        self._alias = alias
        with mutex:
            self._open()
            _sessions.add(self)

    def _open(self) -> None:
        key = os.getpid(), self._alias
        connection = _in_memory.get(key) if self._path == MEMORY else None
        super().__init__(connection or _connect(self._path))
        self._closed = False
        if self._path == MEMORY:
            _in_memory[key] = self.connection

    def insert(self, key: str, name: str, bid: Bid, entry: str) -> int | None:
        if self.execute("insert", (key, name, FORMAT, bid.token, micros(bid.ttl), entry)).rowcount:
            for (fence,) in self.execute("fence", (key, bid.token)).fetchall():
                return int(fence)
        return None

    def run(self, sql: str, values: Any) -> Any:
        if self._closed:  # For a fork.
            self._open()
        return _patiently(self.cursor.execute, sql, values)

    def close(self) -> None:
        if self._path != MEMORY:
            with mutex:
                super().close()
                self._closed = True


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    _patiently(connection.executescript, SCHEMA)
    return connection


def is_busy(error: Any) -> bool:
    return bool(error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY)


def _patiently(execute: Any, *args: Any) -> Any:
    """Retry while another process writes. SQLite's own pauses are a hundred writes long."""
    started = math.inf
    while True:
        try:
            return execute(*args)
        except sqlite3.OperationalError as error:
            started = min(started, now())
            waited = now() - started
            if not is_busy(error) or waited > TIMEOUT:
                raise
            time.sleep(min(0.00005 + waited / 4, 0.01))


def _before_fork() -> None:
    # A child would inherit SQLite's record of file locks that only the parent has, and could
    # end up writing to a log that the others have deleted.
    mutex.acquire()
    for session in list(_sessions):
        session.close()


def _after_fork() -> None:
    with suppress(RuntimeError):
        mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
