"""What operators see of parked tasks, and discarding them. No message is read here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.database.sql import escaped, unescaped
from django_dlock.backends.rules import SECOND
from django_dlock.core.holder import this_program
from django_dlock.core.scopes import scope_and_name, stored_name
from django_dlock.core.settings import configured, get_backend
from django_dlock.core.tables import query
from django_dlock.parking import rows
from django_dlock.parking.lines import PLACES, Line
from django_dlock.signals import logger

SUMMARY = (
    "SELECT min(alias), min(name), tenant, count(*), {now} - min(since), max(task) "
    f"FROM {PLACES} JOIN {rows.TASKS} ON id = task WHERE {rows.IS_WAITING} GROUP BY line, tenant"
)
NEXT_BATCH = (
    f"SELECT task FROM {PLACES} WHERE line = %(line)s AND tenant = %(tenant)s "
    f"AND task > %(after)s AND task <= %(last)s ORDER BY task LIMIT {rows.BATCH}"
)


@dataclass(frozen=True, slots=True)
class ParkedInfo:
    """The tasks that one tenant has parked behind one name."""

    name: str
    using: str
    scope: str
    #: The schema in which django-tenants ran them.
    tenant: str
    tasks: int
    #: The age of the oldest, in seconds.
    oldest: float
    #: The position of the newest. Discarding spares those that come later.
    last: int


def list_parked(scopes: Mapping[str, str] | None = None) -> list[ParkedInfo]:
    """By alias and name. `scopes` are the caller's tenants, as in a listing of locks."""
    try:
        summary = query(SUMMARY).rows
    except ImproperlyConfigured:  # Without its tables, a project has parked nothing.
        return []
    found = []
    for alias, stored, tenant, count, age, last in summary:
        scope, name = scope_and_name(unescaped(stored))
        oldest = max(float(age), 0) / SECOND
        found.append(
            ParkedInfo(name, unescaped(alias), scope, unescaped(tenant), count, oldest, last)
        )
    if scopes and any(scopes.values()):
        found = [info for info in found if info.scope == scopes.get(info.using)]
    return sorted(found, key=lambda info: (info.using, info.scope, info.name, info.tenant))


def discard(info: ParkedInfo, by: str = "") -> int:
    """Return how many had not started meanwhile."""
    logger.warning("Discarding the tasks parked behind %r on %r.", info.name, info.using)
    line = Line(info.using, stored_name(info.scope, info.name))
    which = {"line": line.digest, "tenant": escaped(info.tenant), "last": info.last}
    count = after = 0
    while ids := [task for (task,) in query(NEXT_BATCH, True, None, **which, after=after).rows]:
        count, after = count + rows.discard(ids), ids[-1]
    if count and info.using in configured():
        details: dict[str, Any] = {
            "detail": by or this_program(),
            "events": count,
            "tenant": info.tenant,
        }
        get_backend(info.using).alias.report("discarded", line.name, **details)
    return count
