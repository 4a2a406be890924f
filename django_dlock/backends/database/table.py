"""The lock operations on the two tables. No transaction stays open, so nobody waits for a client.

A held name has one row in `django_dlock_lock`, and the unique constraint on that row decides who
holds. An exclusive holder *is* that row. Every waiter has a row in `django_dlock_entry`, and so
does every holder that shares the name; the lock's row then stands for those holders as a group.

A free name takes one INSERT, and one DELETE to leave. Anything else reads the name's rows, lets
the rules decide, and writes on condition that the rows which it changes are still as they were.
Every grant changes the lock's row, so of two that rest on one reading, one has to read again.
"""

from collections.abc import Callable
from typing import Any

from django_dlock.backends.base import grouped
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.snapshot import IN_ROW, SHARED, LockRow, Snapshot
from django_dlock.backends.database.sql import ENTRY_COLUMNS, digest
from django_dlock.backends.rules import (
    HELD,
    UNLIMITED,
    Answer,
    Bid,
    Entry,
    Record,
    Refusal,
    is_exclusive,
    micros,
)
from django_dlock.backends.server import TIMEOUT
from django_dlock.backends.waiters import waiters
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

BATCH = 400
#: Values of `since` that put a bid before every waiter, and behind them all.
FIRST, LAST = 0, 2**63 - 1
_ENTRY_COLUMNS = ENTRY_COLUMNS.split(", ")


class Operation:
    """One operation of one bid."""

    def __init__(self, connection: Connection, bid: Bid) -> None:
        self._db = connection
        self._bid = bid
        self._keys = {"digest": digest(bid.name), "token": bid.token}
        self._give_up = now() + 2 * TIMEOUT

    def acquire(self) -> Answer:
        bid = self._bid
        # A waiter that has to poll seldom finds the name free, so it reads before it writes.
        likely_free = self._db.notifies or not bid.since
        if likely_free and (fence := self._insert_lock(bid.since or LAST)):
            return fence
        has_place = False
        while True:
            seen = self._read(bidder=bid.token)
            has_place |= seen.record.find(bid.token) is not None
            answer = seen.record.acquire(bid, waiters().inbox)
            if isinstance(answer, Refusal):
                if not self._write_entries(seen):
                    continue
                if has_place and not bid.queue_for:
                    self._wake_next(seen)
                if has_place or not bid.queue_for:
                    return answer
                has_place = True  # It reads again: the holder may have left without seeing it.
            elif not seen.lock:
                if fence := self._insert_lock(FIRST):
                    return fence
            elif self._write_entries(seen) and self._write_lock(seen, granting=True):
                if seen.record.find(bid.token) in seen.belong_in_lock():
                    self._db.execute("leave_queue", self._keys, flush=False)
                else:
                    self._wake_next(seen)
                return answer

    def release(self) -> bool:
        bid, values = self._bid, {**self._keys, "fence": self._bid.fence}
        if is_exclusive(bid) and self._db.execute("release_alone", values, flush=False).count:
            return True
        held = False
        # It reads once more after leaving, because two that leave together each see the other.
        while True:
            seen = self._read()
            has_left = seen.record.find(bid.token) is None
            held |= seen.record.release(bid)
            if held:
                seen.record.fence = max(seen.record.fence, bid.fence)
            if self._write_entries(seen) and self._write_lock(seen) and has_left:
                self._wake_next(seen)
                return held

    def apply(self, rule: Callable[..., bool], *args: Any) -> bool:
        """For the rules that change a holder's entry."""
        while True:
            seen = self._read()
            if not rule(seen.record, self._bid, *args):
                return False
            if self._write_entries(seen) and self._write_lock(seen):
                return True

    def _insert_lock(self, since: int) -> int:
        """Return the fence if that grants the bid, or else 0."""
        bid = self._bid
        name = bid.name.encode("unicode_escape").decode()
        values = {**self._keys, "name": name, "since": since, "ttl": micros(bid.ttl)}
        # PostgreSQL lets a parameter have only one type, so these two are given twice.
        values.update(key=values["digest"], owner=bid.token)
        if not is_exclusive(bid):  # The row begins empty, and its holders join it afterwards.
            self._db.insert_lock({**values, "version": SHARED, "entries": ""})
            return 0
        values.update(version=IN_ROW, entries=str(Entry.of(bid, HELD, waiters().inbox)))
        if since == LAST:
            return self._db.insert_lock(values)
        return self._db.insert_lock_and_leave_queue(values)

    def _read(self, bidder: str | None = None) -> Snapshot:
        if now() > self._give_up:
            raise LockUnavailable("The lock's rows change too fast to be written.")
        return Snapshot(self._db.execute("read_summary", self._keys).rows, bidder)

    def _write_entries(self, seen: Snapshot) -> bool:
        """Store what a rule has done to the entries' rows. False if one has changed meanwhile."""
        live, in_lock = set(seen.record.entries), seen.belong_in_lock()
        for entry, stored in seen.rows.items():
            # Also the dead, since a holder counts as dead only once it can no longer renew.
            if entry not in live and not self._change("delete_entry", {}, stored, flush=False):
                return False
        for entry in live.difference(in_lock):
            before = seen.rows.get(entry)
            if before is None and entry.token:
                self._db.execute("insert_entry", {**self._keys, **_columns(entry)}, flush=False)
            elif before and _columns(before) != _columns(entry):
                return self._change("update_entry", _columns(entry), before, flush=entry.holds)
        return True

    def _write_lock(self, seen: Snapshot, granting: bool = False) -> bool:
        """Store what a rule has done to the lock's row. False if it has changed meanwhile."""
        record, lock, in_lock = seen.record, seen.lock, seen.belong_in_lock()
        if lock is None:
            return True
        sharers = [entry for entry in record.entries if entry.holds and entry not in in_lock]
        if sharers:
            expires = max(record.fence, *(entry.expires for entry in sharers))
            wanted = LockRow(SHARED, self._bid.token, record.fence, expires, "")
            if seen.is_shared:
                return self._extend_shared(lock, wanted, sharers, granting)
        else:
            wanted = LockRow.holding([e for e in record.entries if e in in_lock], record.fence)
        if wanted.expires <= record.now:
            return self._change("delete_lock", {}, lock, flush=False)
        unchanged = wanted == LockRow.holding(lock.parse(), lock.fence)
        return unchanged or self._change("update_lock", wanted._asdict(), lock)

    def _extend_shared(
        self, lock: LockRow, wanted: LockRow, sharers: list[Entry], granting: bool
    ) -> bool:
        if wanted.fence <= lock.fence and wanted.expires <= lock.expires:
            return True
        if not granting:
            owner, highest = lock.owner, LAST
        elif all(entry.limit == UNLIMITED for entry in sharers):
            # Nobody counts these, so they do not disturb each other. Only fences have to rise.
            owner, highest = lock.owner, wanted.fence - 1
        else:
            owner, highest = wanted.owner, lock.fence
        values = {**wanted._asdict(), "owner": owner, "highest": highest}
        return self._change("extend_shared", values, lock)

    def _change(
        self, statement: str, values: dict[str, Any], before: LockRow | Entry, flush: bool = True
    ) -> bool:
        stored = before._asdict() if isinstance(before, LockRow) else _columns(before)
        old = {f"old_{column}": value for column, value in stored.items()}
        return self._db.execute(statement, {**self._keys, **values, **old}, flush).count == 1

    def _wake_next(self, seen: Snapshot) -> None:
        """Only the first waiter is told. If it comes in and there is room, it tells the next."""
        if not all(entry.holds for entry in seen.record.entries):
            self._db.wake_first_waiter(self._keys)


def renew(db: Connection, bids: list[Bid]) -> list[bool | None]:
    renewed: set[Bid] = set()
    for (ttl, alone), group in grouped(bids, lambda bid: (bid.ttl, is_exclusive(bid))).items():
        for start in range(0, len(group), BATCH):
            renew_batch = _renew_alone if alone else _renew_sharers
            renewed.update(renew_batch(db, group[start : start + BATCH], micros(ttl)))
    return [bid in renewed or Operation(db, bid).apply(Record.renew) for bid in bids]


def _renew_alone(db: Connection, bids: list[Bid], ttl: int) -> list[Bid]:
    """Return those that are certainly renewed. The rules decide about any others."""
    digests = [digest(bid.name) for bid in bids]
    owners = {owner for (owner,) in db.execute("owners", {"digests": digests}).rows}
    alone = [bid for bid in bids if bid.token in owners]
    values = {"ttl": ttl, "digests": digests, "tokens": [bid.token for bid in alone]}
    return alone if alone and db.execute("renew_alone", values).count == len(alone) else []


def _renew_sharers(db: Connection, bids: list[Bid], ttl: int) -> list[Bid]:
    digests = list({digest(bid.name) for bid in bids})
    values = {"ttl": ttl, "digests": digests, "tokens": [bid.token for bid in bids]}
    all_renewed = db.execute("renew_shared", values, flush=False).count == len(
        digests
    ) and db.execute("renew_entries", values).count == len(bids)
    return bids if all_renewed else []


def read(db: Connection, name: str | None) -> dict[str, Record]:
    if name is not None:
        return {name: Snapshot(db.execute("read_one", {"digest": digest(name)}).rows).record}
    by_name = grouped(db.execute("read_all", {}).rows, lambda row: row[0])
    return {
        escaped.encode().decode("unicode_escape"): Snapshot(rows).record
        for escaped, rows in by_name.items()
    }


def sweep(db: Connection) -> None:
    for table in ("entries", "locks"):
        swept = BATCH
        while swept == BATCH:
            keys = [key for (key,) in db.execute(f"expired_{table}", {"most": BATCH}).rows]
            swept = db.execute(f"sweep_{table}", {"keys": keys}, flush=False).count if keys else 0


def _columns(entry: Entry) -> dict[str, Any]:
    times = entry.expires, entry.since, entry.fence
    terms = int(entry.shared), entry.limit, entry.ttl, entry.inbox, entry.holder
    return dict(zip(_ENTRY_COLUMNS, (entry.token, entry.state, *times, *terms), strict=True))
