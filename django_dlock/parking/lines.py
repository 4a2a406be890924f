"""Behind each name stands a line of parked tasks. A task with several names stands in several.

All lines are in one order, so no two tasks can wait for each other. They are no part of the store's
queue: a parked task reserves nothing, and keeps out only other tasks.

A *flag* in the lock store says that a name has a line, so that a task with a free lock needs no
SQL. It is only a hint, and each look at the line corrects it.
"""

from typing import Literal, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.database.sql import digest, escaped, unescaped
from django_dlock.backends.rules import NO_INBOX, SECOND, WAITING, Bid, Entry, Record
from django_dlock.core.holder import describe
from django_dlock.core.scopes import INTERNAL, tenant_schema
from django_dlock.core.settings import get_backend
from django_dlock.core.tables import query
from django_dlock.parking import rows

PLACES = "django_dlock_place"
FLAG_TTL = 300.0
#: How much of a line is read: little at first, and more while all of that could run together.
FEWEST_READ, MOST_READ = 6, 256

STAND = (
    f"{{insert_new}} INTO {PLACES} (line, task, alias, name, tenant, shared, places) "
    "SELECT %(line)s, id, %(alias)s, %(name)s, %(tenant)s, %(shared)s, %(places)s "
    f"FROM {rows.TASKS} WHERE token = %(token)s {{or_skip}}"
)
# With "=" or a join, PostgreSQL would sort the whole of a line that its statistics do not know yet.
FRONT = (
    f"SELECT line, task, shared, places, (SELECT state FROM {rows.TASKS} WHERE id = task) "
    f"FROM {PLACES} WHERE line >= %(line)s ORDER BY line, task LIMIT %(most)s"
)


class Line(NamedTuple):
    alias: str
    #: As it is stored, with its scope.
    name: str

    @classmethod
    def stored_as(cls, alias: str, name: str) -> Line:
        return cls(unescaped(alias), unescaped(name))

    @property
    def digest(self) -> str:
        return digest(f"{self.alias}\0{self.name}")

    def flag_left(self) -> float:
        """For how many seconds its flag stays up. It is 0 if the flag is down."""
        for record in get_backend(self.alias).read(INTERNAL + self.digest).values():
            for entry in record.entries:
                return (entry.expires - record.now) / SECOND
        return 0

    def set_flag(self, up: bool) -> None:
        backend, key = get_backend(self.alias), self.digest
        bid = Bid(INTERNAL + key, key[:32], FLAG_TTL, describe("function", __name__))
        (backend.acquire if up else backend.release)(bid)


class Place(NamedTuple):
    line: Line
    shared: bool
    limit: int

    def take(self, token: str) -> None:
        """It is safe to repeat."""
        query(
            STAND,
            flush=False,
            token=token,
            line=self.line.digest,
            alias=escaped(self.line.alias),
            name=escaped(self.line.name),
            tenant=escaped(tenant_schema()),
            shared=int(self.shared),
            places=self.limit,
        )


def look_up(column: Literal["id", "token"], key: int | str) -> tuple[rows.Row | None, list[Line]]:
    """A task's row, and the lines in which it stands."""
    joined = f"{rows.TASKS} LEFT JOIN {PLACES} ON task = id WHERE {column} = %(key)s"
    found = query(f"SELECT alias, name, {rows.COLUMNS} FROM {joined}", key=key).rows
    row = rows.Row(*found[0][2:]) if found else None
    return row, [Line.stored_as(alias, name) for alias, name, *_ in found if name]


def line_after(previous: Line | None) -> Line | None:
    """For going through all lines, at a cost that does not depend on their lengths."""
    statement = f"SELECT alias, name FROM {PLACES} WHERE line > %(line)s ORDER BY line LIMIT 1"
    found = query(statement, line=previous.digest if previous else "").rows
    return Line.stored_as(*found[0]) if found else None


def ready(line: Line) -> list[rows.Row]:
    """The parked tasks in a line that could have all their names now."""
    admitted, found = {line: _admitted(line)}, []

    def admits(other: Line, task: int) -> bool:
        if other not in admitted:
            admitted[other] = _admitted(other)
        return task in admitted[other]

    for task in admitted[line]:
        row, its_lines = look_up("id", task)
        if row and row.state == rows.PARKED and all(admits(each, task) for each in its_lines):
            found.append(row)
    return found


def _admitted(line: Line) -> list[int]:
    """The ids of the parked tasks that the lock's own rule would let in, after its waiters."""
    front, states = _front(line)
    try:
        # Before the lock is read. Then either we see it free, or its holder sees the flag.
        _correct_flag(line, bool(front))
        if rows.PARKED not in states.values():
            return []
        record = get_backend(line.alias).read(line.name).get(line.name)
    except ImproperlyConfigured:  # The alias may be gone. The task's code says what it needs now.
        record = None
    admitted = Record(0, entries=[*(record.entries if record else ()), *front]).admitted()
    return [int(each.token) for each in admitted if states.get(each.token) == rows.PARKED]


def _correct_flag(line: Line, has_tasks: bool) -> None:
    left = line.flag_left()
    if left and not has_tasks:
        line.set_flag(False)
        left, has_tasks = 0, bool(_front(line)[0])  # One may just have come, and seen it up.
    if has_tasks and left < FLAG_TTL / 2:
        line.set_flag(True)


def _front(line: Line) -> tuple[list[Entry], dict[str, str]]:
    """The first tasks that could run together, as entries, and the state of each.

    This is also where the places of tasks that have started or been discarded go, a few at a time.
    """
    most, key = FEWEST_READ, line.digest
    while True:
        found = [each[1:] for each in query(FRONT, line=key, most=most).rows if each[0] == key]
        gone = [task for task, *_, state in found if state not in rows.WAITING]
        if len(gone) > len(found) / 2:
            statement = f"DELETE FROM {PLACES} WHERE line = %(line)s AND task IN %(gone)s"
            query(statement, flush=False, lists={"gone": gone}, line=key)
        states = {str(task): state for task, *_, state in found if state in rows.WAITING}
        waiting = [
            Entry(str(task), WAITING, 1, 0, 0, bool(shared), limit, 0, NO_INBOX, "")
            for task, shared, limit, _ in found
            if str(task) in states
        ]
        front = Record(0, entries=waiting).admitted()
        if len(found) < most or len(front) < len(waiting) or (front and most == MOST_READ):
            return front, {each.token: states[each.token] for each in front}
        most = min(most * 8, MOST_READ)
