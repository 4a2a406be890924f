"""One view of the records that several members keep."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from django_dlock.backends.base import grouped
from django_dlock.backends.rules import Entry, Record

MOST_SUSPECTS = 10_000


def merge(views: Iterable[dict[str, Record]], needed: int) -> dict[str, Record]:
    """The holders and waiters that `needed` members know, by name."""
    by_name: dict[str, list[Record]] = {}
    for view in views:
        for name, record in view.items():
            by_name.setdefault(name, []).append(record)
    return {name: _merge(records, needed) for name, records in by_name.items()}


def _merge(records: list[Record], needed: int) -> Record:
    moment = records[0].now  # Times are moved to this member's clock.
    entries = [
        replace(e, expires=e.expires + moment - r.now, since=e.since + moment - r.now)
        for r in records
        for e in r.entries
    ]
    merged = []
    for copies in grouped(entries, lambda entry: entry.token).values():
        holding = [entry for entry in copies if entry.holds]
        if len(holding) >= needed:
            merged.append(max(holding, key=lambda entry: (entry.state, entry.fence)))
        elif len(copies) >= needed:
            merged += [entry for entry in copies if not entry.holds][:1]
    merged.sort(key=lambda entry: (not entry.holds, entry.since))
    return Record(moment, max(record.fence for record in records), merged)


class Deaths:
    """An entry that runs out on a minority has only missed its release."""

    def __init__(self, needed: int, found_dead: Callable[[str, Entry], None]) -> None:
        self._needed = needed
        self._found_dead = found_dead
        self._witnesses: dict[str, set[str]] = {}

    def count(self, member: str, name: str, holder: Entry) -> None:
        if len(self._witnesses) > MOST_SUSPECTS:
            self._witnesses = {}
        witnesses = self._witnesses.setdefault(holder.token, set())
        witnesses.add(member)
        if len(witnesses) >= self._needed:
            self._found_dead(name, holder)
