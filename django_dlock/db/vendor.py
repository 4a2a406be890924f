"""What the guard needs from each kind of database."""

import math
import re
from collections.abc import Callable
from typing import Any, ClassVar


class Vendor:
    """The user's connection, for the length of one guarded commit.

    Its statements go to the driver, so Django's log and execute wrappers do not see them.
    This base class serves the databases that we know nothing about, and has no timer.
    """

    #: Comments and quotations.
    not_code: ClassVar = re.compile(r"""--.*|/\*[\s\S]*?(?:\*/|\Z)|'[^']*'|"[^"]*"|`[^`]*`""")
    #: The verbs that get a transaction of their own in autocommit.
    writes: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.driver = connection.connection
        #: Once it has answered us, the server accepts a commit for no longer than this. It is
        #: infinite until a timer starts, and 0 for a database that has none.
        self.timer = math.inf

    @classmethod
    def is_write(cls, verbs: list[str]) -> bool:
        return len(verbs) == 1 and verbs[0] in cls.writes

    def in_transaction(self) -> bool:
        """False only if there is certainly nothing to commit."""
        return True

    def run_id(self) -> str:
        """Which run of which server the transaction is on, or "" if that is unknown."""
        return ""

    def begin(self, timer: float | None) -> bool:
        """Open a transaction for one write, with or without a timer. False if one is open."""
        raise NotImplementedError

    def keep_result(self, cursor: Any, result: Any) -> Any:
        """Make the write's rows readable after the commit. Return what execute() should."""
        return result

    def needs_autocommit(self, error: Exception) -> bool:
        """Whether the write failed only because it was in a transaction."""
        return False

    def start_timer(self, seconds: float) -> None:
        self.timer = 0

    def commit(self, send: Callable[[], object] | None, spare: float) -> bool:
        """Commit by `send`, or by itself the transaction of `begin`.

        Return False, with nothing committed, rather than wait for more than `spare` seconds.
        """
        if send:
            send()
        else:
            self.run("COMMIT")
        return True

    def roll_back(self) -> None:
        if self.connection.autocommit:  # psycopg2's rollback() would do nothing.
            self.run("ROLLBACK")
        else:
            self.driver.rollback()

    def recover_or_raise(self) -> None:
        """Leave the caller's transaction as a failed commit does. Raise if the server is gone."""

    def restore(self) -> None:
        """Undo whatever outlasts the transaction."""

    def run(self, sql: str) -> None:
        cursor = self.driver.cursor()
        cursor.execute(sql)
        cursor.close()
