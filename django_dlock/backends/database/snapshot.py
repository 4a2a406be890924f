"""One name's rows at one moment, and the `Record` that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django_dlock.backends.database.sql import IN_ROW, SHARED
from django_dlock.backends.rules import HELD, Entry, Record, is_exclusive, parse_entries


class LockRow(NamedTuple):
    version: int
    #: IN_ROW: the token of a holder that is alone, whose expiry is then the row's.
    #: SHARED: drawn at random, and then the token of the last holder with a limit to come in.
    owner: str
    fence: int
    expires: int
    entries: str

    @classmethod
    def holding(cls, entries: list[Entry], fence: int) -> LockRow:
        expires = max([fence, *(entry.expires for entry in entries)])
        alone = len(entries) == 1 and entries[0].state == HELD and entries[0].expires == expires
        owner = entries[0].token if alone else ""
        return cls(IN_ROW, owner, fence, expires, "".join(map(str, entries)))

    def parse(self) -> list[Entry]:
        if self.version == SHARED:
            return []
        entries = parse_entries(self.version, self.entries)
        if self.owner:  # The short path inserts it before the times are known.
            [holder] = entries
            holder.expires = self.expires
            holder.fence = holder.fence or self.fence
            holder.since = holder.since or self.fence
        return entries


class Snapshot:
    def __init__(self, results: Sequence[Sequence[Any]]) -> None:
        """`results` are those of a read statement, for one name."""
        _name, now, *lock = next(row[:7] for row in results if row[1] is not None)
        self.lock = None if lock[0] is None else LockRow(*lock)
        self.is_shared = self.lock is not None and self.lock.version == SHARED
        self.in_lock = self.lock.parse() if self.lock else []
        #: The entries that have rows of their own, each with a copy that no rule changes.
        self.rows: dict[Entry, Entry] = {}
        others, in_lock = [], {entry.token for entry in self.in_lock}
        for token, state, expires, since, fence, shared, *more, many in (r[7:] for r in results):
            if token is None or token in in_lock or not many:
                continue
            fields: Any = token, state, expires, since, fence, bool(shared), *more
            entry = Entry(*fields)
            if token:
                self.rows[entry] = Entry(*fields)
            if self.is_shared or not entry.holds:
                others += [entry] * many
        others.sort(key=lambda entry: (not entry.holds, entry.since, entry.token))
        fence = self.lock.fence if self.lock else 0
        self.record = Record(now, fence, self.in_lock + others)

    def belong_in_lock(self) -> set[Entry]:
        """The entries that the lock's row has to have, once a rule has changed the record."""
        entries = self.record.entries
        staying = set(self.in_lock).intersection(entries)
        # Release 0.1 keeps sharers there too, and does not look for them anywhere else.
        return staying | {e for e in entries if e.holds and (staying or is_exclusive(e))}
