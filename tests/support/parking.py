"""Looking at parked tasks, and making some without Celery."""

from django_dlock.core.scopes import stored_name
from django_dlock.core.tables import query
from django_dlock.parking import rows
from django_dlock.parking.lines import PLACES, Line, Place
from django_dlock.parking.listing import list_parked
from lab import wait_until


def empty_the_table():
    for table in (rows.TASKS, PLACES):
        query(f"DELETE FROM {table}")


def parked_behind(name):
    return sum(info.tasks for info in list_parked() if info.name == name)


def until_parked(name, count=1, patience=40):
    """Until so many have come to rest, and not only taken their places."""
    statement = f"SELECT count(*) FROM {PLACES} JOIN {rows.TASKS} ON id = task WHERE state = 'P' "
    statement += "AND line = %(line)s"
    line = Line("default", name).digest
    wait_until(
        lambda: query(statement, line=line).rows[0][0] == count, f"{count} to be parked", patience
    )


def park(*names, shared=False, limit=1, using="default", scope="", message=b""):
    """Return the row."""
    row = rows.NewRow("app", "id", message)
    row.park()
    for name in names:
        Place(Line(using, stored_name(scope, name)), shared, limit).take(row.token)
    rows.rest(row.token)
    return rows.by_token(row.token)
