"""Writing the table of incidents, and keeping it small."""

import time
from collections import Counter
from contextlib import suppress
from itertools import batched
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import grouped
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.sql import escaped
from django_dlock.backends.rules import micros
from django_dlock.core.holder import Holder
from django_dlock.core.settings import DEFAULT_HISTORY, configured, get_backend
from django_dlock.core.tables import connected
from django_dlock.history.incident import MINUTE, Incident

TABLE = "django_dlock_incident"
SUMS = "events", "refusals", "waited"
LONGEST_TEXT = 300
#: How many rows a minute has for each kind. The rest is summed up in one more.
ROOM, ROOM_FOR_CONTENTION = 100, 20
#: A name with this many events in one write may still have one of ten more rows.
CROWDED, SPARE_ROOM = 10, 10
WRITE_BATCH, PRUNE_BATCH, PRUNE_ROUNDS = 25, 500, 20


def query(template: str, values: dict[str, Any], **lists: list[Any]) -> list[Any]:
    return connected(lambda db: db.query(template, values, True, **lists).rows, borrows=True)


def write(incidents: list[Incident]) -> None:
    """Take each out of the list once it is stored, so that a failure leaves the others."""
    for minute, its_own in grouped(incidents, lambda incident: incident.minute).items():
        others = [incident for incident in incidents if incident.minute != minute]
        # All processes write in one order, so they cannot deadlock.
        fitted = sorted(_fit(minute, its_own), key=lambda incident: incident.key)
        incidents[:] = fitted + others
        for is_single, kind in grouped(fitted, lambda incident: bool(incident.once)).items():
            for batch in batched(kind, WRITE_BATCH, strict=False):
                _insert(batch, is_single)
                stored = set(map(id, batch))
                incidents[:] = [each for each in incidents if id(each) not in stored]


def _fit(minute: int, incidents: list[Incident]) -> list[Incident]:
    """Give the minute's free rows to the incidents that weigh most."""
    times = {"first": micros(minute * MINUTE), "last": micros((minute + 1) * MINUTE)}
    its_own = "at >= %(first)s AND at < %(last)s AND lock_id <> ''"
    stored = dict(query(f"SELECT id, kind FROM {TABLE} WHERE {its_own}", times))
    taken, fitted = Counter(stored.values()), dict[str, Incident]()
    for incident in sorted(incidents, key=lambda each: -each.events - each.waited):
        room = ROOM_FOR_CONTENTION if incident.kind == "contention" else ROOM
        room += SPARE_ROOM if incident.events >= CROWDED else 0
        is_new = bool(incident.lock_id) and incident.key not in stored
        kept = incident.unnamed() if is_new and taken[incident.kind] >= room else incident
        taken[incident.kind] += is_new and kept is incident
        if (known := fitted.setdefault(kept.key, kept)) is not kept:
            known.add(kept)
    return list(fitted.values())


def _insert(batch: tuple[Incident, ...], is_single: bool) -> None:
    rows = list(map(_columns, batch))
    values = {f"{name}{n}": value for n, row in enumerate(rows) for name, value in row.items()}
    listed = (", ".join(f"%({name}{n})s" for name in row) for n, row in enumerate(rows))
    into = f"INTO {TABLE} ({', '.join(rows[0])}) VALUES ({'), ('.join(listed)})"

    def insert(db: Connection) -> None:
        sums = ", ".join(f"{s} = {TABLE}.{s} + {db.words['new'].format(s)}" for s in SUMS)
        adding = f"INSERT {into} {{or_add}} {sums}"
        db.query(f"{{insert_new}} {into} {{or_skip}}" if is_single else adding, values, flush=False)

    connected(insert, borrows=True)


def _columns(incident: Incident) -> dict[str, Any]:
    name, detail = (
        text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 1]}…"
        for text in (incident.name, incident.detail)
    )
    # A search must not find another tenant's holder either.
    holder = Holder.parse(incident.who) if incident.who else None
    who = holder if holder and holder.tenant == incident.tenant else ""
    words = f"{name} {incident.scope} {incident.tenant} {who} {detail}".casefold()
    texts = {"alias": incident.using, "name": name, "scope": incident.scope}
    texts |= {"tenant": incident.tenant, "detail": detail, "words": words}
    return {
        "id": incident.key,
        "at": micros(incident.at),
        "kind": incident.kind,
        "lock_id": incident.lock_id,
        "who": incident.who,
        "events": incident.events,
        "refusals": incident.refusals,
        "waited": micros(incident.waited),
        **{column: escaped(text) for column, text in texts.items()},
    }


def is_current() -> tuple[str, dict[str, Any]]:
    """The condition that a row is within its alias's HISTORY, and its values."""
    cases, moment = [], time.time()
    values: dict[str, Any] = {"oldest": micros(moment - DEFAULT_HISTORY)}
    for n, alias in enumerate(configured()):
        with suppress(ImproperlyConfigured):
            oldest = micros(moment - get_backend(alias).alias.history)
            values |= {f"alias{n}": escaped(alias), f"oldest{n}": oldest}
            cases.append(f"WHEN alias = %(alias{n})s THEN %(oldest{n})s")
    values["newest_cut"] = max(v for name, v in values.items() if name.startswith("oldest"))
    cut = f"CASE {' '.join(cases)} ELSE %(oldest)s END" if cases else "%(oldest)s"
    return f"at >= {cut}", values


def prune() -> bool:
    """Delete old rows, a batch at a time. Return whether that was all."""
    current, values = is_current()
    old = f"SELECT id FROM {TABLE} WHERE at < %(newest_cut)s AND NOT {current} LIMIT {PRUNE_BATCH}"
    for _ in range(PRUNE_ROUNDS):
        if ids := [key for (key,) in query(old, values)]:
            query(f"DELETE FROM {TABLE} WHERE id IN %(ids)s", {}, ids=ids)
        if len(ids) < PRUNE_BATCH:
            return True
    return False
