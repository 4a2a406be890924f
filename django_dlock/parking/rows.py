"""The table of parked tasks. A row only moves rightwards, apart from being parked again.

    DEBOUNCING --> SENT <--> PARKED --> RUNNING or DISCARDED --> ENDED --> deleted

The first three are *waiting*. SENT means that a worker or the broker has the task, and may lose
it. Each row has a `due` time at which a worker acts on it unless something else has happened by
then, so a process can die between any two statements. Times are on the database's clock.
"""

from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.sql import digest
from django_dlock.backends.rules import SECOND, micros
from django_dlock.core.options import LONGEST_DURATION
from django_dlock.core.tables import connected, query
from django_dlock.runtime.process import new_token

DEBOUNCING, SENT, PARKED, RUNNING, DISCARDED, ENDED = "DSPRXE"
WAITING = DEBOUNCING, SENT, PARKED
#: A message that has not started is sent again after this long, and then ever less often.
FIRST_RESEND, LONGEST_RESEND = 5.0, 300.0
NEVER = 100 * LONGEST_DURATION
BATCH = 500

TASKS = "django_dlock_parkedtask"
IS_WAITING = "state IN ('D', 'S', 'P')"
COLUMNS = "id, token, app, state, due, sends, version, runner, fingerprint, expires <= {now}"
INSERT = (
    f"{{insert_new}} INTO {TASKS} (token, app, task_id, fingerprint, debounced, state, since, due, "
    "latest, expires, sends, version, runner, message) VALUES (%(token)s, %(app)s, %(task_id)s, "
    "%(fingerprint)s, %(debounced)s, %(state)s, {now}, {now} + %(due)s, {now} + %(latest)s, "
    "{now} + %(expires)s, 0, 0, '', %(message)s) {or_skip}"
)
DISCARD = f"UPDATE {TASKS} SET state = 'X', due = {{now}}, sends = 0, debounced = NULL"


class Row(NamedTuple):
    #: Its position in every line.
    id: int
    token: str
    app: str
    state: str
    due: int
    sends: int
    #: How often a debounced call has replaced the message.
    version: int
    #: The delivery that started it.
    runner: str
    fingerprint: str
    has_expired: bool


@dataclass
class NewRow:
    #: The digest of the Celery app's name.
    app: str
    task_id: str
    message: bytes
    expires_in: float = NEVER
    fingerprint: str = ""
    token: str = field(default_factory=new_token)
    #: Whether the database may have it, even if the insert has failed.
    was_sent: bool = False

    def park(self) -> None:
        """It counts as sent until it stands in its lines."""
        self._insert(SENT, None, FIRST_RESEND, 0)

    def debounce(self, key: str, quiet: float, longest: float) -> bool:
        """Return False if the key has a row already."""
        return self._insert(DEBOUNCING, digest(key), min(quiet, longest), longest)

    def replace(self, quiet: float) -> bool:
        """Take over the debounced row with this token. Only one that is not sent yet is put off."""
        result = query(
            f"UPDATE {TASKS} SET message = %(message)s, version = version + 1, "
            "expires = {now} + %(expires)s, due = {least}({now} + %(expires)s, CASE state "
            "WHEN 'D' THEN {least}({now} + %(quiet)s, latest) ELSE due END) "
            "WHERE token = %(token)s AND debounced IS NOT NULL",
            token=self.token,
            message=self.message,
            expires=micros(self.expires_in),
            quiet=micros(quiet),
        )
        return result.count > 0

    def _insert(self, state: str, debounced: str | None, due: float, latest: float) -> bool:
        values = {
            **vars(self),
            "task_id": digest(self.task_id),
            "debounced": debounced,
            "state": state,
            "due": micros(min(due, self.expires_in)),
            "latest": micros(latest),
            "expires": micros(self.expires_in),
        }

        def insert(db: Connection) -> bool:
            self.was_sent = True
            return db.query(INSERT, values).count > 0

        return connected(insert)


def _select(condition: str, **values: Any) -> list[Row]:
    statement = f"SELECT {COLUMNS} FROM {TASKS} WHERE {condition}"
    return [Row(*each) for each in query(statement, **values).rows]


def by_token(token: str) -> Row | None:
    return next(iter(_select("token = %(token)s", token=token)), None)


def by_task_id(task_id: str) -> list[Row]:
    return _select("task_id = %(task_id)s", task_id=digest(task_id))


def by_debounced_key(key: str) -> Row | None:
    """An expired call makes room for the next, even if no worker has noticed."""
    row = next(iter(_select("debounced = %(key)s", key=digest(key))), None)
    if row and row.has_expired:
        discard([row.id])
        return None
    return row


def due(app: str) -> list[Row]:
    # An index can be searched for the value of a subquery, and not for that of a running clock.
    return _select(f"app = %(app)s AND due <= (SELECT {{now}}) ORDER BY due LIMIT {BATCH}", app=app)


def next_due(app: str) -> float:
    """In how many seconds."""
    [(left,)] = query(f"SELECT min(due) - {{now}} FROM {TASKS} WHERE app = %(app)s", app=app).rows
    return NEVER if left is None else float(left) / SECOND


def take(row: Row) -> tuple[int, bytes] | None:
    """Be the one who acts on a row that is as we saw it. Return its version and its message."""
    taken = query(
        f"UPDATE {TASKS} SET state = %(next)s, due = {{now}} + %(pause)s, sends = sends + 1 "
        "WHERE id = %(id)s AND state = %(state)s AND due = %(due)s",
        flush=False,
        **row._asdict(),
        next=DISCARDED if row.state == DISCARDED else SENT,
        pause=micros(min(FIRST_RESEND * 2 ** min(row.sends, 20), LONGEST_RESEND)),
    )
    read = f"SELECT version, message FROM {TASKS} WHERE id = %(id)s AND state NOT IN ('R', 'E')"
    for version, message in query(read, id=row.id).rows if taken.count else ():
        return version, bytes(message)
    return None


def send_again(token: str, pause: float) -> None:
    """For a message that is known not to be on its way."""
    query(
        f"UPDATE {TASKS} SET due = {{now}} + %(pause)s, sends = 0 "
        "WHERE token = %(token)s AND state = 'S'",
        flush=False,
        token=token,
        pause=micros(pause),
    )


def postpone(tokens: list[str]) -> None:
    """For messages that are known to be on their way."""
    statement = (
        f"UPDATE {TASKS} SET due = {{now}} + %(pause)s WHERE state = 'S' AND token IN %(all)s"
    )
    for batch in batched(tokens, BATCH, strict=False):
        query(statement, flush=False, lists={"all": list(batch)}, pause=micros(FIRST_RESEND))


def rest(token: str) -> None:
    """It stands in its lines now, and nothing but its expiry is due."""
    query(
        f"UPDATE {TASKS} SET state = 'P', due = expires, sends = 0 "
        "WHERE token = %(token)s AND state = 'S'",
        flush=False,
        token=token,
    )


def start(token: str, version: int, runner: str, state: str, keep_for: float) -> bool:
    """Say whether this runner is the one. The row stays as a receipt, without its message."""
    result = query(
        f"UPDATE {TASKS} SET state = %(state)s, runner = %(runner)s, due = {{now}} + %(keep)s, "
        "debounced = NULL, message = %(nothing)s WHERE token = %(token)s AND (runner = %(runner)s "
        f"OR {IS_WAITING} AND version = %(version)s AND expires > {{now}})",
        token=token,
        version=version,
        runner=runner,
        state=state,
        keep=micros(keep_for),
        nothing=b"",
    )
    return result.count > 0


def end(token: str, keep_for: float, version: int | None = None) -> None:
    """With `version`, a message that has been replaced since is left to run."""
    query(
        f"UPDATE {TASKS} SET state = 'E', due = {{now}} + %(keep)s, debounced = NULL, "
        "message = %(nothing)s WHERE token = %(token)s"
        + ("" if version is None else " AND version = %(version)s"),
        flush=False,
        token=token,
        version=version,
        keep=micros(keep_for),
        nothing=b"",
    )


def stop_debouncing(token: str) -> None:
    """Later calls get a row of their own."""
    query(f"UPDATE {TASKS} SET debounced = NULL WHERE token = %(token)s", token=token)


def discard(ids: list[int]) -> int:
    """Return how many were still waiting. A worker then stores their results."""
    return _discard_where("id", ids)


def discard_task_ids(task_ids: set[str]) -> int:
    return _discard_where("task_id", list(map(digest, task_ids)))


def _discard_where(column: str, keys: list[Any]) -> int:
    statement = f"{DISCARD} WHERE {IS_WAITING} AND {column} IN %(keys)s"
    batches = batched(keys, BATCH, strict=False)
    return sum(query(statement, lists={"keys": list(batch)}).count for batch in batches)


def delete(ids: list[int]) -> None:
    query(f"DELETE FROM {TASKS} WHERE id IN %(ids)s", flush=False, lists={"ids": ids})
