"""PostgreSQL, directly or through a pooler."""

import math
import os
import selectors
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet
from zlib import crc32

from django_dlock.backends.base import TIMEOUT
from django_dlock.backends.database.rows import STATEMENTS, digest, prepare
from django_dlock.backends.database.session import Session, connect_like_django
from django_dlock.backends.inbox import Subscription, inbox
from django_dlock.backends.rules import FORMAT, HELD, Answer, Bid, Entry, Record, micros
from django_dlock.runtime.process import now, per_process

NOW = "(date_part('epoch', clock_timestamp()) * 1e6)::bigint"
# Statements that may grant a name take turns, so a fence drawn before the row is won cannot be
# older than one given out meanwhile. The turn ends with the statement.
TURN = "pg_advisory_xact_lock(1684827491, %s)"
# If a crash undoes a release or a place in the queue, that entry merely expires.
NO_FLUSH = "set_config('synchronous_commit', 'off', true)"
OFFER = (
    " RETURNING set_config('synchronous_commit', "
    "coalesce(%s, current_setting('synchronous_commit')), true), "
    "(SELECT count(pg_notify('dlock_' || left(offer, 12), substr(offer, 13))) "
    "FROM unnest(string_to_array(%s, ' ')) AS offer)"
)
# An entry's token is its first 32 characters, and its state the 34th.
# Two shortcuts for an exclusive lock with a queue. A hand-off through them takes two statements
# that nobody can make start again. The next in line finds out for itself whom else it lets in.
BEHIND_FIRST = "substr(entries, strpos(entries, chr(10)) + 1)"
HAND_ON = (
    f"UPDATE {{table}} SET entries = overlay({BEHIND_FIRST} PLACING 'O' FROM 34) "
    "WHERE digest = %s AND left(entries, 34) = %s "
    f"AND fence >= %s AND {BEHIND_FIRST} <> '' AND split_part(entries, ' ', 3)::bigint > {{now}} "
    f"RETURNING left(entries, 32), {NO_FLUSH}, "
    "pg_notify('dlock_' || split_part(entries, ' ', 9), left(entries, 32))"
)
ACCEPT = (
    "UPDATE {table} SET entries = concat_ws(' ', left(entries, 32), 'H', moment + %s, moment, "
    f"moment, %s || {BEHIND_FIRST}), fence = moment, expires = greatest(expires, moment + %s) "
    f"FROM (SELECT {{now}} AS moment FROM {TURN}) AS turn WHERE digest = %s AND fence < moment "
    "AND left(entries, 32) = %s AND substr(entries, 34, 1) IN ('W', 'O') RETURNING fence"
)
CONFLICTS = ("40001", "40P01")
UNDEFINED_TABLE = "42P01"


#: Those of this process, for the keeper to watch.
sessions: Callable[[], "WeakSet[PostgreSQLSession]"] = per_process(WeakSet)


class PostgreSQLSession(Session):
    listed = staticmethod(" ".join)
    statements = prepare(
        {"now": NOW, "among": "= ANY(string_to_array(%s, ' '))", "turn": f"FROM {TURN} "},
        insert="INSERT INTO {table} ({columns}) SELECT %s, %s, %s, %s, moment, moment + %s, %s "
        f"FROM (SELECT {{now}} AS moment FROM {TURN}) AS turn "
        "ON CONFLICT (digest) DO NOTHING RETURNING fence",
        hand_on=HAND_ON,
        accept=ACCEPT,
        **{name: STATEMENTS[name] + OFFER for name in ("rewrite", "rewrite_front")},
        **{
            name: f"{STATEMENTS[name]} RETURNING {NO_FLUSH}"
            for name in ("release", "delete", "append", "splice")
        },
    )

    def __init__(self, settings: dict[str, Any], alias: str) -> None:
        options = {**settings["OPTIONS"], "connect_timeout": math.ceil(TIMEOUT)}
        options.pop("pool", None)  # A full pool must not keep a lock from being renewed.
        options.pop("server_side_binding", None)
        super().__init__(connect_like_django(settings, alias, options))
        self._overdue_at = math.inf
        #: A pooler makes up its own process id, and keeps neither PREPARE nor LISTEN.
        self.direct = False
        sessions().add(self)
        [(pid,)] = self.run("SELECT pg_backend_pid()", ()).fetchall()
        self.direct = pid == self.connection.info.backend_pid
        if self.direct and hasattr(self.connection, "pgconn"):
            from psycopg import Cursor

            self.connection.prepare_threshold = 0
            self.cursor = Cursor(self.connection)

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        return sqlstate(error) in CONFLICTS

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return sqlstate(error) == UNDEFINED_TABLE

    def acquire(self, bid: Bid) -> Answer:
        if bid.since and self.direct and bid.exclusive:
            key, terms = digest(bid.name), str(Entry.of(bid, HELD)).split(" ", 5)[5]
            values = micros(bid.ttl), terms, micros(bid.ttl), _turn(key), key, bid.token
            for (fence,) in self.execute("accept", values).fetchall():
                return int(fence)
        return super().acquire(bid)

    def release(self, bid: Bid) -> bool:
        if bid.since and bid.exclusive:
            values = digest(bid.name), f"{bid.token} {HELD}", bid.fence
            for token, *_ in self.execute("hand_on", values).fetchall():
                inbox().ring(token)
                return True
        return super().release(bid)

    def insert(self, key: str, name: str, bid: Bid, entry: str) -> int | None:
        values = key, name, FORMAT, bid.token, micros(bid.ttl), entry, _turn(key)
        row = self.execute("insert", values).fetchone()
        return int(row[0]) if row else None

    def update(
        self, statement: str, values: tuple[Any, ...], record: Record, durable: bool
    ) -> bool:
        here = inbox().address
        offers = " ".join(e.inbox + e.token for e in record.offers if e.inbox != here)
        values = *values[:4], _turn(values[4]), *values[4:], None if durable else "off", offers
        return bool(self.execute(statement, values).rowcount)

    def run(self, sql: str, values: Sequence[Any]) -> Any:
        self._overdue_at = now() + TIMEOUT
        try:
            return super().run(sql, values)
        finally:
            self._overdue_at = math.inf

    def interrupt_if_overdue(self) -> None:
        """libpq has no read timeout, so another thread has to end the wait for a dead server."""
        if now() > self._overdue_at:
            with (
                suppress(Exception),
                socket.socket(fileno=os.dup(self.connection.fileno())) as twin,
            ):
                twin.shutdown(socket.SHUT_RDWR)

    def subscribe(self, address: str) -> Subscription:
        self.run(f"LISTEN dlock_{address}", ())
        yield ()
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection.fileno(), selectors.EVENT_READ)
            while True:
                yield self._notifications() if selector.select(0.5) else ()

    def _notifications(self) -> list[str]:
        connection = self.connection
        if hasattr(connection, "pgconn"):
            connection.pgconn.consume_input()
            return [each.extra.decode() for each in iter(connection.pgconn.notifies, None)]
        connection.poll()  # psycopg2
        notifies, connection.notifies = connection.notifies, []
        return [each.payload for each in notifies]


def _turn(key: str) -> int:
    return crc32(key.encode()) >> 1


def sqlstate(error: BaseException | None) -> str | None:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
