"""What `manage.py dlock` prints: tables for people, and JSON for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.utils.timezone import get_current_timezone

from django_dlock import display
from django_dlock.backends.base import grouped
from django_dlock.core.holder import Holder
from django_dlock.core.listing import LockInfo
from django_dlock.history.incident import Incident
from django_dlock.history.reading import Cost
from django_dlock.parking.listing import ParkedInfo

HEADINGS = ("SCOPE", "NAME", "ALIAS", "MODE", "HELD", "LEFT", "WAITERS", "FENCE", "STATE", "HOLDER")
PARKED_HEADINGS = ("SCOPE", "NAME", "ALIAS", "PARKED", "OLDEST")
#: A longer cell pushes its own row out, and not every row.
WIDEST_COLUMN = 48


def table(locks: list[LockInfo]) -> str:
    return _aligned(HEADINGS, list(map(_row, locks)))


def parked_table(parked: list[ParkedInfo]) -> str:
    rows = [
        (
            info.scope or info.tenant,
            info.name,
            info.using,
            info.tasks,
            display.duration(info.oldest),
        )
        for info in parked
    ]
    return _aligned(PARKED_HEADINGS, rows)


def json(locks: list[LockInfo], parked: list[ParkedInfo]) -> list[dict[str, Any]]:
    lines = grouped(parked, _key)

    def as_json(info: LockInfo) -> dict[str, Any]:
        derived = {name: getattr(info, name) for name in ("waiters", *display.STATES)}
        behind = lines.get(_key(info), [])
        derived["parked"] = sum(each.tasks for each in behind)
        derived["oldest_parked"] = max((each.oldest for each in behind), default=None)
        return asdict(info) | derived

    return list(map(as_json, locks))


def parked_json(parked: list[ParkedInfo]) -> list[dict[str, Any]]:
    fields = "name", "using", "scope", "tenant", "tasks", "oldest"
    return [{name: getattr(info, name) for name in fields} for info in parked]


def history_table(incidents: list[Incident]) -> str:
    rows = [
        (
            each.scope or each.tenant,
            _moment(each).strftime("%Y-%m-%d %H:%M:%S"),
            each.kind,
            display.subject(each),
            each.using,
            Holder.parse(each.who) if each.who else "-",
            display.what_happened(each),
        )
        for each in incidents
    ]
    return _aligned(("SCOPE", "TIME", "KIND", "NAME", "ALIAS", "HOLDER", "DETAILS"), rows)


def cost_table(costs: list[Cost]) -> str:
    rows = [(cost.scope, cost.name, display.duration(cost.waited), cost.refusals) for cost in costs]
    return _aligned(("SCOPE", "MOST WAITED FOR", "WAITING", "REFUSED"), rows)


def history_json(incidents: list[Incident]) -> list[dict[str, Any]]:
    fields = "kind", "name", "using", "scope", "tenant", "detail", "events", "refusals", "waited"
    return [
        {
            "at": _moment(each).isoformat(),
            **{name: getattr(each, name) for name in fields},
            "holder": asdict(Holder.parse(each.who)) if each.who else None,
        }
        for each in incidents
    ]


def _moment(incident: Incident) -> datetime:
    return datetime.fromtimestamp(incident.at, get_current_timezone())


def _key(info: LockInfo | ParkedInfo) -> tuple[str, str, str]:
    return info.using, info.scope, info.name


def _row(info: LockInfo) -> tuple[object, ...]:
    times = display.duration(info.held_for), display.duration(info.remaining)
    state = ", ".join(display.states(info).values()).lower() or "-"
    mode = display.mode(info).lower()
    where = info.scope, info.name, info.using
    return *where, mode, *times, info.waiters, info.fence, state, info.holder


def _aligned(headings: tuple[str, ...], body: Sequence[tuple[object, ...]]) -> str:
    """The first column is the scope, which is left out where no row has one."""
    first = 0 if any(row[0] for row in body) else 1
    cells = [(scope or "-", *rest)[first:] for scope, *rest in (headings, *body)]
    rows = [list(map(display.printable, row)) for row in cells]
    widths = [min(max(map(len, column)), WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
