"""MySQL and MariaDB."""

import math
from typing import Any

from django_dlock.backends.base import TIMEOUT
from django_dlock.backends.database.rows import prepare
from django_dlock.backends.database.session import Session, connect_like_django
from django_dlock.backends.rules import FORMAT, Bid, micros

LOCK_WAIT_TIMEOUT, DEADLOCK, NO_SUCH_TABLE, RECORD_CHANGED = 1205, 1213, 1146, 1020


class MySQLSession(Session):
    statements = prepare(
        # UTC, since NOW() follows the session's time zone.
        {
            "now": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
            "concat": "concat",
            "plus": ",",
            "among": "IN %s",
        },
        insert="INSERT IGNORE INTO {table} ({columns}) VALUES (%s, %s, %s, %s, 0, {now} + %s, %s)",
        draw="UPDATE {table} SET fence = LAST_INSERT_ID({now}) WHERE digest = %s AND owner = %s",
    )

    def __init__(self, settings: dict[str, Any], alias: str) -> None:
        timeouts = ("connect_timeout", "read_timeout", "write_timeout")
        options = {
            **settings["OPTIONS"],
            **dict.fromkeys(timeouts, math.ceil(TIMEOUT)),
            "isolation_level": "read committed",  # No gap locks.
        }
        super().__init__(connect_like_django(settings, alias, options))

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        return error.args[:1] in ((DEADLOCK,), (LOCK_WAIT_TIMEOUT,), (RECORD_CHANGED,))

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return error.args[:1] == (NO_SUCH_TABLE,)

    def insert(self, key: str, name: str, bid: Bid, entry: str) -> int | None:
        values = key, name, FORMAT, bid.token, micros(bid.ttl), entry
        # The clock is read when a statement starts, and a whole other grant may pass before
        # this one wins the row. So the fence is drawn afterwards.
        if (
            self.execute("insert", values).rowcount
            and self.execute("draw", (key, bid.token)).rowcount
        ):
            return int(self.cursor.lastrowid)
        return None
