"""MySQL and MariaDB."""

import math
from typing import Any

from django_dlock.backends.database.connection import Connection, driver_and_parameters
from django_dlock.backends.database.sql import (
    JOINABLE,
    STILL_WAITING,
    dialect,
    in_dialect,
    insert_lock,
)
from django_dlock.backends.server import TIMEOUT

DEADLOCK, NO_SUCH_TABLE, RECORD_CHANGED = 1213, 1146, 1020

# The server gives a blocked statement up before we do, so that none is left behind.
SETTINGS = "SET autocommit = 1, lock_wait_timeout = {0}, innodb_lock_wait_timeout = {0}"
# With binlog_format=STATEMENT, a lower level cannot write at all.
ISOLATION = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"


class MySQLConnection(Connection):
    shortest_turn = 0.003  # Every write waits for the disk.
    # UTC, since NOW() follows the session's time zone.
    words = dialect(
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
        modulo="MOD",
        equals="= BINARY",
        insert_new="INSERT IGNORE",
        or_skip="",
        or_add="ON DUPLICATE KEY UPDATE",
        new="VALUES({})",
    )
    statements = in_dialect(
        words,
        insert_lock=insert_lock("0", "FROM DUAL"),
        join_sharers="UPDATE {locks} l, {entries} e SET l.owner = %(owner)s, l.fence = %(fence)s, "
        "l.expires = greatest(l.expires, %(expires)s, %(fence)s), e.state = 'H', "
        "e.expires = %(expires)s, e.since = %(since)s, e.fence = %(fence)s "
        f"WHERE {JOINABLE} AND {STILL_WAITING}",
        draw_fence="UPDATE {locks} SET fence = LAST_INSERT_ID(greatest(fence, {now})) "
        "WHERE digest = %(digest)s AND owner = %(token)s",
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        driver, parameters = driver_and_parameters(settings)
        timeouts = ("connect_timeout", "read_timeout", "write_timeout")
        super().__init__(driver.connect(**parameters | dict.fromkeys(timeouts, math.ceil(TIMEOUT))))
        self.run(SETTINGS.format(math.ceil(TIMEOUT) - 1))
        self.run(ISOLATION)

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        return error.args[:1] in ((DEADLOCK,), (RECORD_CHANGED,))

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return error.args[:1] == (NO_SUCH_TABLE,)

    def insert_lock(self, values: dict[str, Any]) -> int:
        # The clock is read when a statement starts, and a whole other grant may pass before
        # this one wins the row. So the fence is drawn afterwards.
        if self.execute("insert_lock", values).count and self.execute("draw_fence", values).count:
            return int(self.cursor.lastrowid)
        return 0
