"""SQLite, in a file beside the database.

A second connection to the database itself would block behind the caller's own transaction.
"""

import math
import os
import shutil
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from django_dlock.backends.database.connection import Connection, Result
from django_dlock.backends.database.sql import (
    ENTRIES,
    JOINABLE,
    LOCKS,
    PROMOTION,
    STILL_WAITING,
    dialect,
    in_dialect,
    insert_lock,
)
from django_dlock.backends.server import TIMEOUT
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now

MEMORY = ":memory:"
SUFFIX = ".dlock"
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
CREATE TABLE IF NOT EXISTS {LOCKS} (
    digest TEXT PRIMARY KEY, name TEXT, version INTEGER, owner TEXT,
    fence INTEGER, expires INTEGER, entries TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS {ENTRIES} (
    token TEXT PRIMARY KEY, digest TEXT, state TEXT, expires INTEGER, since INTEGER, fence INTEGER,
    shared INTEGER, places INTEGER, ttl INTEGER, inbox TEXT, holder TEXT
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS queue ON {ENTRIES} (digest, since);
CREATE TABLE IF NOT EXISTS clock AS SELECT 0 AS floor;
CREATE TRIGGER IF NOT EXISTS inserted AFTER INSERT ON {LOCKS} {ADVANCE};
CREATE TRIGGER IF NOT EXISTS granted AFTER UPDATE OF fence ON {LOCKS} {ADVANCE};
CREATE TRIGGER IF NOT EXISTS joined AFTER UPDATE OF state ON {ENTRIES}
WHEN old.state = 'W' AND new.state = 'H' BEGIN
    UPDATE {LOCKS} SET owner = CASE new.places WHEN 0 THEN owner ELSE new.token END,
    fence = new.fence, expires = max(expires, new.expires, new.fence) WHERE digest = new.digest;
END;
CREATE TABLE IF NOT EXISTS django_dlock_parkedtask (
    id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT UNIQUE, app TEXT, task_id TEXT,
    fingerprint TEXT, debounced TEXT UNIQUE, state TEXT, since INTEGER, due INTEGER, latest INTEGER,
    expires INTEGER, sends INTEGER, version INTEGER, runner TEXT, message BLOB
);
CREATE INDEX IF NOT EXISTS parked_id ON django_dlock_parkedtask (task_id);
CREATE INDEX IF NOT EXISTS parked_due ON django_dlock_parkedtask (app, due);
CREATE TABLE IF NOT EXISTS django_dlock_place (
    line TEXT, task INTEGER, alias TEXT, name TEXT, tenant TEXT, shared INTEGER, places INTEGER,
    PRIMARY KEY (line, task)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS place_task ON django_dlock_place (task);
CREATE TABLE IF NOT EXISTS django_dlock_incident (
    id TEXT PRIMARY KEY, at INTEGER, kind TEXT, alias TEXT, lock_id TEXT, name TEXT, scope TEXT,
    tenant TEXT, who TEXT, detail TEXT, words TEXT, events INTEGER, refusals INTEGER, waited INTEGER
);
CREATE INDEX IF NOT EXISTS incident_at ON django_dlock_incident (at);
CREATE INDEX IF NOT EXISTS incident_lock ON django_dlock_incident (lock_id, at);
"""

#: One statement at a time, and none while the process forks.
mutex = Mutex(reentrant=True)
_connections: WeakSet[SQLiteConnection] = WeakSet()
_in_memory: dict[tuple[int, int], sqlite3.Connection] = {}


def lock_file(database: Any) -> str:
    """The path of the locks' file for a database's NAME."""
    name = str(database)
    if name in ("", MEMORY) or "mode=memory" in name or name.startswith(f"file:{MEMORY}"):
        return MEMORY
    path = unquote(urlsplit(name).path) if name.startswith("file:") else name
    return os.path.realpath(path) + SUFFIX


def remove_lock_file(database: Any) -> None:
    if (path := lock_file(database)) != MEMORY:
        for suffix in ("", "-wal", "-shm", COMMIT_SUFFIX):
            Path(path + suffix).unlink(missing_ok=True)


class SQLiteConnection(Connection):
    placeholder = ":{}"
    shortest_turn = 0.0005
    words = dialect(
        NOW, greatest="max", least="min", modulo="%", insert_new="INSERT OR IGNORE", or_skip=""
    )
    statements = in_dialect(
        words,
        placeholder,
        insert_lock=insert_lock("{now}", ""),
        # The trigger "joined" changes the lock's row.
        join_sharers=f"UPDATE {{entries}} AS e SET {PROMOTION} WHERE {STILL_WAITING} "
        f"AND EXISTS (SELECT 1 FROM {{locks}} l WHERE {JOINABLE})",
        read_fence="SELECT fence FROM {locks} WHERE digest = %(digest)s AND owner = %(token)s",
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        self._path = lock_file(settings["NAME"])
        self._key = os.getpid(), id(settings)
        with mutex:
            self._open()
            _connections.add(self)

    def _open(self) -> None:
        if self._path == MEMORY and self._key not in _in_memory:
            _in_memory[self._key] = _connect(MEMORY)
        super().__init__(_in_memory[self._key] if self._path == MEMORY else _connect(self._path))
        self._closed = False

    def insert_lock(self, values: dict[str, Any]) -> int:
        inserted = self.execute("insert_lock", values).count
        rows = self.execute("read_fence", values).rows if inserted else []
        return rows[0][0] if rows else 0

    def run(self, sql: str, values: Any = None, flush: bool = True, replan: bool = False) -> Result:
        with mutex:
            if self._closed:  # For a fork.
                self._open()
            result: Result = _patiently(super().run, sql, values)
        return result

    def close(self) -> None:
        if self._path != MEMORY:
            with mutex:
                super().close()
                self._closed = True


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    if path != MEMORY:
        _share_like_database(path)
    _patiently(connection.executescript, SCHEMA)
    return connection


def _share_like_database(path: str) -> None:
    """Whoever can write the database has to be able to lock, even if root has locked first."""
    database = path.removesuffix(SUFFIX)
    with suppress(OSError):  # Only the file's owner may, and the database may not exist yet.
        shutil.copymode(database, path)
    if hasattr(os, "chown"):
        owner = os.stat(database if os.path.exists(database) else os.path.dirname(path))
        for user, group in ((-1, owner.st_gid), (owner.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, user, group)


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
    mutex.lock.acquire()
    for connection in list(_connections):
        connection.close()


def _after_fork() -> None:
    with suppress(RuntimeError):
        mutex.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
