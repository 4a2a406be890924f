"""MySQL and MariaDB end a session that is idle for too long, counted in whole seconds."""

import math
import re
from collections.abc import Callable
from typing import ClassVar

from django_dlock.db.vendor import Vendor

WRONG_VALUE, TRANSACTION_IN_PROGRESS = 1231, 1568
LONGEST_TIMEOUT = 2_000_000

# Turning autocommit on is a commit, and 2 is refused as a value: this commits only if in time.
# All values are read before any is set, so the last part puts autocommit back.
COMMIT_IN_TIME = (
    "SET autocommit = 0, autocommit = IF(UTC_TIMESTAMP(6) < @dlock_until, 1, 2), "
    "autocommit = @@autocommit"
)


class MySQL(Vendor):
    not_code: ClassVar = re.compile(
        r"""(?:--\s|#).*|/\*[\s\S]*?(?:\*/|\Z)|`[^`]*`"""
        r"""|'(?:[^'\\]|\\[\s\S])*+'|"(?:[^"\\]|\\[\s\S])*+\""""
    )
    # Not CALL, nor several statements: a commit would discard their further results.
    writes = frozenset({"INSERT", "UPDATE", "DELETE", "REPLACE", "LOAD"})

    _began = _timeout_saved = False

    def begin(self, timer: float | None) -> bool:
        # BEGIN would undo LOCK TABLES. Not every driver can tell whether a transaction is open,
        # but the server refuses the first two settings if one is, or if autocommit is off.
        is_old = self.connection.mysql_is_mariadb and self.connection.mysql_version < (11, 1)
        read_only = "tx_read_only" if is_old else "transaction_read_only"
        settings = f"@@{read_only} = @@{read_only}, autocommit = IF(@@autocommit, 0, 2)"
        self._began = True  # Already, so that restore() undoes it after an interruption.
        try:
            if timer is None:
                self.run(f"SET {settings}")
            else:
                self.timer = self._set_with_timeout(settings, timer)
        except self.connection.Database.Error as error:
            if error.args[0] not in (WRONG_VALUE, TRANSACTION_IN_PROGRESS):
                raise
            self._began = self._timeout_saved = False
        return self._began

    def start_timer(self, seconds: float) -> None:
        until = f"@dlock_until = UTC_TIMESTAMP(6) + INTERVAL {int(seconds * 1e6)} MICROSECOND"
        self.timer = min(seconds, self._set_with_timeout(until, seconds))

    def commit(self, send: Callable[[], object] | None, spare: float) -> bool:
        if self.timer < 1:
            try:
                self.run(COMMIT_IN_TIME)
            except self.connection.Database.Error as error:
                if error.args[0] != WRONG_VALUE:
                    raise
                return False
        return super().commit(send, spare)

    def recover_or_raise(self) -> None:
        self.run("DO 0")

    def restore(self) -> None:
        settings = ["autocommit = 1"] * self._began
        settings += ["wait_timeout = @dlock_wait_timeout"] * self._timeout_saved
        if settings:
            self.run(f"SET {', '.join(settings)}")

    def _set_with_timeout(self, settings: str, seconds: float) -> int:
        if not self._timeout_saved:
            settings += ", @dlock_wait_timeout = @@wait_timeout"
        timeout = max(1, min(math.floor(seconds), LONGEST_TIMEOUT))
        self._timeout_saved = True
        self.run(f"SET {settings}, wait_timeout = {timeout}")
        return timeout
