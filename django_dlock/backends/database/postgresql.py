"""PostgreSQL, directly or through a pooler."""

import math
import os
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from django_dlock.backends.database.connection import Connection, Result, driver_and_parameters
from django_dlock.backends.database.mark import READ_MARK, TIMELINE, mark_values
from django_dlock.backends.database.sql import (
    IN_ROW,
    JOINABLE,
    LOCK_COLUMNS,
    PROMOTION,
    STATEMENTS,
    STILL_WAITING,
    dialect,
    in_dialect,
    insert_lock,
)
from django_dlock.backends.server import TIMEOUT
from django_dlock.backends.waiters import Subscription, waiters
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import new_token, now, per_process

RUN = "date_part('epoch', pg_postmaster_start_time())::numeric::text"
# A pooler can move a connection to a promoted standby. This is 1, or else an error, after which
# we connect again and read the mark.
SAME_RUN = f"(1 / ({RUN} = '<run>')::int)"
# Statements that may grant a name take turns, so a fence drawn before the row is won cannot be
# older than one given out meanwhile. The turn ends with the statement.
TURN = f"pg_advisory_xact_lock(1684827491, %(turn)s * {SAME_RUN})"
MOMENT = f"FROM (SELECT {{now}} AS moment FROM {TURN}) AS turn"
NOTIFY_FIRST = (
    "(SELECT pg_notify('dlock_' || inbox, token) FROM (SELECT inbox, token FROM {entries} "
    "WHERE digest = %(digest)s AND state = 'W' AND expires > {now} "
    "ORDER BY since, token LIMIT 1) AS first)"
)
INSERT_LOCK = f"{insert_lock('moment', MOMENT)} RETURNING fence"
NO_FLUSH = "set_config('synchronous_commit', 'off', true)"
END_STATEMENTS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE state = 'active' AND starts_with(query, %(tag)s)"
)
CONFLICTS = ("40001", "40P01")
UNDEFINED_TABLE = "42P01"
#: The answers of a server that has no timelines, or withholds them.
NO_TIMELINES = ("0A000", "42501", "42883", "55000")

#: This process's connections, and the tags of those that we closed while a statement was running.
_open: Callable[[], WeakSet[PostgreSQLConnection]] = per_process(WeakSet)
_given_up: Callable[[], dict[str, tuple[Any, ...]]] = per_process(dict)


class PostgreSQLConnection(Connection):
    words = dialect(now="(date_part('epoch', clock_timestamp()) * 1e6)::bigint")
    statements = in_dialect(
        words,
        insert_lock=INSERT_LOCK,
        insert_lock_and_leave_queue=f"WITH won AS ({INSERT_LOCK}), gone AS "
        f"({STATEMENTS['leave_queue']} AND EXISTS (SELECT FROM won)) SELECT fence FROM won",
        update_lock=f"{STATEMENTS['update_lock']} AND {TURN} IS NOT NULL",
        join_sharers="WITH joined AS (UPDATE {locks} l SET owner = %(owner)s, fence = %(fence)s, "
        "expires = greatest(l.expires, %(expires)s, %(fence)s) "
        f"WHERE {JOINABLE} AND {TURN} IS NOT NULL RETURNING 1) UPDATE {{entries}} e "
        f"SET {PROMOTION} WHERE {STILL_WAITING} AND EXISTS (SELECT FROM joined)",
        release_alone=f"{STATEMENTS['release_alone']} RETURNING {NOTIFY_FIRST}",
        put_back=f"WITH won AS (INSERT INTO {{locks}} (digest, name, {LOCK_COLUMNS}) "
        f"SELECT digest, name, {IN_ROW}, owner, fence, {{now}} + ttl, line "
        "FROM json_to_recordset(%(rows)s::json) AS "
        "back(digest text, name text, owner text, fence bigint, ttl bigint, line text) "
        "ON CONFLICT DO NOTHING RETURNING owner), gone AS "
        "(DELETE FROM {entries} WHERE token IN (SELECT owner FROM won)) SELECT owner FROM won",
        confirm_run=f"SELECT {SAME_RUN}",
        wake_first_waiter=f"SELECT {NOTIFY_FIRST}, {NO_FLUSH}",
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        driver, parameters = driver_and_parameters(settings)
        parameters.pop("cursor_factory", None)
        super().__init__(driver.connect(**parameters | {"connect_timeout": math.ceil(TIMEOUT)}))
        self.raw.autocommit = True
        self._database = settings["HOST"], settings["PORT"], settings["USER"]
        #: It begins each statement, so that the server's process can be found even behind a pooler.
        self._tag = f"/* dlock {new_token()[:12]} */ "
        self._overdue_at = math.inf
        with suppress(OSError):  # On Windows a socket is no file.
            self._socket_file = os.fstat(self.raw.fileno())
        # The listener reads the socket between other threads' statements.
        self._mutex = Mutex()
        _open().add(self)
        self._end_statements_given_up()
        [(pid, run, is_standby)] = self.run(
            f"SELECT pg_backend_pid(), {RUN}, pg_is_in_recovery()"
        ).rows
        if is_standby:
            raise driver.OperationalError("the server is a standby")
        self.run_id = run
        self.statements = {name: sql.replace("<run>", run) for name, sql in self.statements.items()}
        # A pooler makes up its own process id, and keeps neither SET, PREPARE nor LISTEN.
        self.notifies = direct = pid == self.raw.info.backend_pid
        if role := settings["OPTIONS"].get("assume_role"):
            self.run("SELECT set_config('role', %(role)s, false)", {"role": role})
        if direct:
            self.run(f"SET statement_timeout = {int(TIMEOUT * 1000)}")
            if hasattr(self.raw, "pgconn"):
                self.raw.prepare_threshold = 0
                self.raw.add_notify_handler(_wake)
            else:  # psycopg2
                self.raw.notifies = SimpleNamespace(append=_wake)

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        return sqlstate(error) in CONFLICTS

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return sqlstate(error) == UNDEFINED_TABLE

    def insert_lock(self, values: dict[str, Any], statement: str = "insert_lock") -> int:
        rows = self.execute(statement, values).rows
        return rows[0][0] if rows else 0

    def insert_lock_and_leave_queue(self, values: dict[str, Any]) -> int:
        return self.insert_lock(values, "insert_lock_and_leave_queue")

    def read_mark(self) -> None:
        try:
            [(timeline,)] = self.run(TIMELINE).rows
        except Exception as error:
            if sqlstate(error) not in NO_TIMELINES:
                raise
            return
        sent = now()
        for (left,) in self.run(READ_MARK, mark_values(timeline)).rows:
            self.grace_ends = sent + left, now() + left

    def confirm_run(self) -> None:
        self.execute("confirm_run", {})

    def wake_first_waiter(self, keys: dict[str, Any]) -> None:
        self.execute("wake_first_waiter", keys)

    def run(self, sql: str, values: Any = None, flush: bool = True, replan: bool = False) -> Result:
        if not flush:
            sql += f", {NO_FLUSH}" if " RETURNING " in sql else f" RETURNING {NO_FLUSH}"
        with self._mutex:
            self._overdue_at = now() + TIMEOUT
            try:
                if replan and hasattr(self.raw, "pgconn"):
                    self.cursor.execute(self._tag + sql, values, prepare=False)
                else:
                    self.cursor.execute(self._tag + sql, values)
                result = Result(self.fetch_rows(), self.cursor.rowcount)
            except BaseException as error:
                if not sqlstate(error):  # The server has not answered.
                    _given_up()[self._tag] = self._database
                raise
            finally:
                self._overdue_at = math.inf
        return result

    def fetch_rows(self) -> list[Any]:
        try:  # Asking psycopg for a description takes longer.
            return self.cursor.fetchall()  # type: ignore[no-any-return]
        except self.raw.ProgrammingError:
            return []

    def listen(self) -> Subscription:
        """Run LISTEN now. The subscription then shares the connection with its statements."""
        self.run(f"LISTEN dlock_{waiters().inbox}")
        return self._receive()

    def interrupt(self) -> None:
        """From another thread. libpq may be closing the socket, and its number is soon reused."""
        duplicate = os.dup(self.raw.fileno())
        if os.path.samestat(os.fstat(duplicate), self._socket_file):
            with socket.socket(fileno=duplicate) as ours:
                ours.shutdown(socket.SHUT_RDWR)
        else:
            os.close(duplicate)

    def _receive(self) -> Subscription:
        with selectors.DefaultSelector() as selector:
            selector.register(self.raw.fileno(), selectors.EVENT_READ)
            while not self.raw.closed:
                yield
                if selector.select(0.5):
                    with self._mutex:
                        self._read_notifications()

    def _read_notifications(self) -> None:
        if hasattr(self.raw, "pgconn"):
            self.raw.pgconn.consume_input()
            for notification in iter(self.raw.pgconn.notifies, None):
                waiters().wake(notification.extra.decode())
        else:
            self.raw.poll()

    def _end_statements_given_up(self) -> None:
        """A server notices a closed connection only when its statement is done."""
        for tag, database in list(_given_up().items()):
            if database == self._database:
                with suppress(self.raw.ProgrammingError):  # We may lack the right.
                    self.run(END_STATEMENTS, {"tag": tag})
                _given_up().pop(tag, None)


def interrupt_overdue() -> None:
    """libpq has no read timeout, so another thread has to end the wait for a silent server."""
    for connection in list(_open()):
        if now() > connection._overdue_at:
            with suppress(Exception):
                connection.interrupt()


def sqlstate(error: BaseException | None) -> str | None:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _wake(notification: Any) -> None:
    waiters().wake(notification.payload)
