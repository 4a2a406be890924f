"""One private autocommit connection, made by the driver itself.

Django only supplies the parameters. So an ENGINE's pool never sees the connection, and no receiver
of `connection_created` runs for it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from django.db.utils import load_backend

from django_dlock.backends.database.sql import PLACEHOLDER, in_words
from django_dlock.backends.rules import Entry
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

ATTEMPTS = 20


class Result(NamedTuple):
    rows: list[Any]
    #: How many rows the statement found to change.
    count: int  # type: ignore[assignment]


def driver_and_parameters(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper(settings)
    return wrapper.Database, wrapper.get_connection_params()


class Connection:
    #: The vendor's words for the fields of a statement.
    words: dict[str, str]
    statements: dict[str, str]
    placeholder = PLACEHOLDER
    #: Whether the server can tell a waiter that its turn has come.
    notifies = False
    #: The least that a turn at a lock takes, hand-off included.
    shortest_turn = 0.0015
    #: Tells this run of this server from every other, where a replica's promotion can be noticed.
    run_id = ""
    #: On our clock, the grace period ends between these two moments.
    grace_ends = -math.inf, -math.inf
    #: Its backend's.
    found_dead: Callable[[str, Entry], None]

    def __init__(self, driver_connection: Any) -> None:
        self.raw = driver_connection
        self.cursor = driver_connection.cursor()

    # What differs between vendors.

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        """Whether the server undid the statement only because of another one."""
        return False

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return False

    def insert_lock(self, values: dict[str, Any]) -> int:
        """Run "insert_lock", and return a fence that was drawn while no other grant could come."""
        raise NotImplementedError

    def insert_lock_and_leave_queue(self, values: dict[str, Any]) -> int:
        if fence := self.insert_lock(values):
            self.execute("leave_queue", values, flush=False)
        return fence

    def read_mark(self) -> None:
        """Set `grace_ends`, once for each connection."""

    def confirm_run(self) -> None:
        """Fail unless the server answers, and is still the one that `run_id` stands for."""

    def wake_first_waiter(self, keys: dict[str, Any]) -> None:
        """Tell a name's first waiter to ask again, if the server can."""

    def run(self, sql: str, values: Any = None, flush: bool = True, replan: bool = False) -> Result:
        """Without `flush` a crash may undo the statement. With `replan` it is not prepared."""
        self.cursor.execute(sql, values)
        return Result(self.fetch_rows(), self.cursor.rowcount)

    def fetch_rows(self) -> list[Any]:
        return self.cursor.fetchall() if self.cursor.description else []

    # What does not.

    def grace_left(self) -> float:
        return max(self.grace_ends[1] - now(), 0)

    def execute(
        self, statement: str, values: dict[str, Any], flush: bool = True, **lists: list[str]
    ) -> Result:
        """Each of `lists` is a parameter that follows IN."""
        return self._send(self.statements[statement], values, flush, lists)

    def query(
        self, template: str, values: dict[str, Any], flush: bool = True, **lists: list[Any]
    ) -> Result:
        """For the tables beside the locks. They grow in bursts, which no kept plan would suit."""
        sql = in_words(template, self.words, self.placeholder)
        return self._send(sql, values, flush, lists, replan=True)

    def _send(
        self,
        sql: str,
        values: dict[str, Any],
        flush: bool,
        lists: dict[str, list[Any]],
        replan: bool = False,
    ) -> Result:
        for name, items in lists.items():
            numbered = {f"{name}{number}": item for number, item in enumerate(items)}
            listed = ", ".join(map(self.placeholder.format, numbered))
            sql, values = (
                sql.replace(self.placeholder.format(name), f"({listed})"),
                values | numbered,
            )
        for _ in range(ATTEMPTS):
            try:
                return self.run(sql, values, flush, replan)
            except Exception as error:
                if not self.is_conflict(error):
                    raise
        raise LockUnavailable("The database keeps undoing the lock's statement.")

    def close(self) -> None:
        with suppress(Exception):
            self.raw.close()
