"""PostgreSQL ends a session that is idle in a transaction for too long.

Every setting is local to the transaction, so a pooler may stand in between.
"""

import math
import re
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from django_dlock.backends.database.postgresql import RUN, sqlstate
from django_dlock.db.vendor import Vendor

IDLE, IN_TRANSACTION = 0, 2
QUERY_CANCELED = "57014"
#: A procedure that commits, and a statement that refuses to run in a transaction.
NEED_AUTOCOMMIT = ("2D000", "25001")
TRANSACTION_CONTROL = frozenset({"BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT"})
LONGEST_TIMEOUT = 2**31 - 1

# Django's foreign keys are checked at the commit, which can wait for a row lock for any time.
CHECK_CONSTRAINTS = "SET LOCAL statement_timeout = {}; SET CONSTRAINTS ALL IMMEDIATE"
TIMER = "SET LOCAL idle_in_transaction_session_timeout = {}"

_run_ids: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class PostgreSQL(Vendor):
    not_code: ClassVar = re.compile(
        r"""--.*|/\*[\s\S]*?(?:\*/|\Z)|\b[Ee]'(?:[^'\\]|\\[\s\S])*+'|'[^']*'|"[^"]*\""""
        r"""|(\$\w*\$)[\s\S]*?(?:\1|\Z)"""
    )
    writes = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "CALL", "DO", "EXECUTE"})

    _constraints_checked = False

    @classmethod
    def is_write(cls, verbs: list[str]) -> bool:
        """Several statements in one string are one transaction already."""
        return not cls.writes.isdisjoint(verbs) and TRANSACTION_CONTROL.isdisjoint(verbs)

    def in_transaction(self) -> bool:
        return bool(self._status() == IN_TRANSACTION)

    def run_id(self) -> str:
        if self.driver not in _run_ids and self._status() in (IDLE, IN_TRANSACTION):
            with self.driver.cursor() as cursor:
                cursor.execute(f"SELECT pg_backend_pid(), {RUN}")
                pid, run_id = cursor.fetchone()
            # Behind a pooler, the next transaction may be on another server.
            _run_ids[self.driver] = run_id if pid == self.driver.info.backend_pid else ""
        return _run_ids.get(self.driver, "")

    def begin(self, timer: float | None) -> bool:
        if self._status() != IDLE:
            return False
        self.run("BEGIN" if timer is None else f"BEGIN; {TIMER.format(_milliseconds(timer))}")
        self.timer = math.inf if timer is None else timer
        return True

    def needs_autocommit(self, error: Exception) -> bool:
        return sqlstate(error.__cause__) in NEED_AUTOCOMMIT

    def start_timer(self, seconds: float) -> None:
        self.run(f"{CHECK_CONSTRAINTS.format(0)}; {TIMER.format(_milliseconds(seconds))}")
        self.timer, self._constraints_checked = seconds, True

    def commit(self, send: Callable[[], object] | None, spare: float) -> bool:
        if self._constraints_checked:
            return super().commit(send, spare)
        try:
            self.run(f"SAVEPOINT dlock; {CHECK_CONSTRAINTS.format(_milliseconds(spare))}; COMMIT")
        except self.connection.Database.Error as error:
            if sqlstate(error) != QUERY_CANCELED or self._status() == IDLE:
                raise
            self.run("ROLLBACK TO dlock")
            return False
        return True

    def roll_back(self) -> None:
        if self._status() != IDLE:
            super().roll_back()

    recover_or_raise = roll_back

    def run(self, sql: str) -> None:
        if hasattr(self.driver, "pgconn"):
            self.driver.execute(sql, prepare=False).close()
        else:
            super().run(sql)

    def _status(self) -> Any:
        if not hasattr(self.driver, "pgconn"):
            return self.driver.get_transaction_status()
        # In psycopg's pipeline mode, it is the pipeline that commits.
        return None if self.driver.pgconn.pipeline_status else self.driver.pgconn.transaction_status


def _milliseconds(seconds: float) -> int:
    return max(1, min(int(seconds * 1000), LONGEST_TIMEOUT))
