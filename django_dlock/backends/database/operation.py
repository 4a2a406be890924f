"""One bid's operations on the two tables. No transaction stays open, so nobody waits for a client.

A held name has one row in `django_dlock_lock`, and the unique constraint on that row decides who
holds. An exclusive holder *is* that row. Every waiter has a row in `django_dlock_entry`, and so
does every holder that shares the name; the lock's row then stands for those holders as a group.

A free name takes one INSERT, and one DELETE to leave. Anything else reads the name's rows, lets
the rules decide, and writes on condition that the rows which it changes are still as they were.
Every grant is one statement that changes the lock's row, so of two that rest on one reading, one
has to read again.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from zlib import crc32

from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.snapshot import LockRow, Snapshot
from django_dlock.backends.database.sql import ENTRY_COLUMNS, IN_ROW, SHARED, digest, escaped
from django_dlock.backends.rules import (
    HELD,
    UNLIMITED,
    WAITER_TTL,
    WAITING,
    Answer,
    Bid,
    Entry,
    Refusal,
    is_exclusive,
    micros,
)
from django_dlock.backends.server import TIMEOUT
from django_dlock.backends.waiters import waiters
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import new_token, now

#: For "insert_lock": give way to no waiter, or to every waiter.
BEFORE_ALL, BEHIND_ALL = 0, 2**63 - 1
_ENTRY_COLUMNS = ENTRY_COLUMNS.split(", ")


class Operation:
    def __init__(self, connection: Connection, bid: Bid) -> None:
        self._db = connection
        self._bid = bid
        key = digest(bid.name)
        self._keys = {"digest": key, "token": bid.token, "turn": crc32(key.encode()) >> 1}
        #: The token that its entry has afterwards. Only a transfer changes it.
        self._final_token = bid.token
        self._give_up = now() + 2 * TIMEOUT

    def acquire(self) -> Answer:
        bid = self._bid
        # A waiter that has to poll seldom finds the name free, so it reads before it writes.
        likely_free = (self._db.notifies or not bid.since) and not self._db.grace_left()
        if likely_free and (fence := self._insert_lock(bid.since or BEHIND_ALL)):
            return fence
        has_joined = False
        while True:
            seen = self._read()
            has_joined |= seen.record.find(bid.token) is not None
            answer = seen.record.acquire(bid, waiters().inbox)
            if not isinstance(answer, Refusal):
                if fence := self._write_grant(seen):
                    return fence
            elif self._delete_entries(seen) and self._write_own_entry(seen):
                if has_joined and not bid.queue_for:
                    self._wake_next(seen)
                if has_joined or not bid.queue_for:
                    return answer
                has_joined = True  # It reads again: the holder may have left without seeing it.

    def release(self) -> bool:
        bid, values = self._bid, {**self._keys, "fence": self._bid.fence}
        may_have_entry = not is_exclusive(bid) or (bid.since and not bid.fence)
        if not may_have_entry and self._db.execute("release_alone", values, flush=False).count:
            return True
        held = False
        # It reads once more after leaving, because two that leave together each see the other.
        while True:
            seen = self._read()
            has_left = seen.record.find(bid.token) is None
            held |= seen.record.release(bid)
            if held:
                seen.record.fence = max(seen.record.fence, bid.fence)
            if self._write(seen) and has_left:
                self._wake_next(seen)
                return held

    def reclaim(self) -> bool:
        """A bid for a name without a row makes an empty one first, and the rule then fills it."""
        bid = self._bid
        while self._db.grace_left():
            # Any other bid may have to displace the readers, one by one.
            seen = self._read("read_summary" if bid.shared else "read_one")
            if not seen.record.reclaim(bid):
                break
            if seen.lock is None:
                self._insert_lock(BEFORE_ALL, empty=True)
            elif not seen.is_shared and seen.record.find(bid.token) not in seen.belong_in_lock():
                self._empty_lock(seen.lock, seen.record.expires)
            elif self._write(seen):
                if is_exclusive(bid):
                    self._db.execute("leave_queue", self._keys, flush=False)
                if now() < self._db.grace_ends[0]:
                    return True
                self.release()  # Somebody else may have come and gone meanwhile.
        return False

    def apply(self, rule: Callable[..., bool], *successor: Bid) -> bool:
        """For the rules that change a holder's entry."""
        self._final_token = (self._bid, *successor)[-1].token
        while True:
            seen = self._read()
            if not rule(seen.record, self._bid, *successor):
                return False
            if self._write(seen):
                return True

    # Granting. Each of these returns the fence, or 0 if the rows have to be read again.

    def _write_grant(self, seen: Snapshot) -> int:
        [mine] = [entry for entry in seen.record.entries if entry.token == self._bid.token]
        stored = seen.rows.get(mine)
        if seen.lock is None:
            return self._insert_lock(BEFORE_ALL)
        if mine in seen.belong_in_lock():
            if not self._write(seen):
                return 0
            self._db.execute("leave_queue", self._keys, flush=False)
            return mine.fence
        if stored and stored.holds:  # The bid has been sent twice.
            return mine.fence if self._write(seen) else 0
        return self._join_sharers(seen, seen.lock, mine) if self._delete_entries(seen) else 0

    def _insert_lock(self, since: int, empty: bool = False) -> int:
        bid = self._bid
        # PostgreSQL lets a parameter have only one type, so the digest is given twice.
        values = {
            **self._keys,
            "key": self._keys["digest"],
            "name": escaped(bid.name),
            "since": since,
        }
        values["ttl"] = micros(bid.ttl)
        if empty or not is_exclusive(bid):  # The bid joins the empty row on its next pass.
            self._db.insert_lock({**values, "version": SHARED, "owner": new_token(), "entries": ""})
            return 0
        line = str(Entry.of(bid, HELD, waiters().inbox))
        values.update(version=IN_ROW, owner=bid.token, entries=line)
        if bid.since:
            return self._db.insert_lock_and_leave_queue(values)
        return self._db.insert_lock(values)

    def _join_sharers(self, seen: Snapshot, lock: LockRow, mine: Entry) -> int:
        """A sharer's row begins as a waiter's. One statement changes it and the lock's row."""
        record = seen.record
        if not seen.is_shared:  # Its holder has expired.
            self._empty_lock(lock, mine.expires)
            return 0
        if mine not in seen.rows:
            since, expires = self._bid.since or record.now, record.now + micros(WAITER_TTL)
            self._insert_entry(replace(mine, state=WAITING, expires=expires, since=since, fence=0))
        # A holder with a limit has counted the others, so no grant may have come in between. One
        # without minds only holders with a limit, who change the owner, and that fences rise.
        counted = any(entry.holds and entry.limit != UNLIMITED for entry in record.entries)
        values = {**self._keys, **_columns(mine), "old_owner": lock.owner}
        values["highest"] = lock.fence if counted else mine.fence - 1
        values["owner"] = lock.owner if mine.limit == UNLIMITED else mine.token
        if not self._db.execute("join_sharers", values).count:
            return 0
        self._wake_next(seen)
        return mine.fence

    def _empty_lock(self, lock: LockRow, expires: int) -> None:
        empty = LockRow(SHARED, new_token(), lock.fence, max(expires, lock.fence), "")
        self._change("update_lock", empty._asdict(), lock)

    # Reading, and storing what a rule has changed. A write is False if its row has changed since.

    def _read(self, statement: str = "read_summary") -> Snapshot:
        if now() > self._give_up:
            raise LockUnavailable("The lock's rows change too fast to be written.")
        values = {**self._keys, "successor": self._final_token}
        seen = Snapshot(self._db.execute(statement, values).rows)
        seen.record.grace = micros(self._db.grace_left())
        for entry in seen.record.dead:
            self._db.found_dead(self._bid.name, entry)
        return seen

    def _write(self, seen: Snapshot) -> bool:
        """In this order, so that the lock's row always outlasts the holders that it stands for."""
        return self._delete_entries(seen) and self._write_lock(seen) and self._write_own_entry(seen)

    def _delete_entries(self, seen: Snapshot) -> bool:
        """Also the dead, since a holder counts as dead only once it can no longer renew."""
        live = set(seen.record.entries)
        gone = [stored for entry, stored in seen.rows.items() if entry not in live]
        return all(self._change("delete_entry", {}, stored, flush=False) for stored in gone)

    def _write_lock(self, seen: Snapshot) -> bool:
        record, lock, in_lock = seen.record, seen.lock, seen.belong_in_lock()
        if lock is None:
            return True
        if sharers := [entry for entry in record.entries if entry.holds and entry not in in_lock]:
            expires = max(record.fence, *(entry.expires for entry in sharers))
            covers_them = record.fence <= lock.fence and expires <= lock.expires
            values = {"fence": record.fence, "expires": expires}
            return covers_them or self._change("extend_shared", values, lock)
        wanted = LockRow.holding([e for e in record.entries if e in in_lock], record.fence)
        if wanted.expires <= record.now:
            return self._change("delete_lock", {}, lock, flush=False)
        unchanged = wanted == LockRow.holding(lock.parse(), lock.fence)
        return unchanged or self._change("update_lock", wanted._asdict(), lock)

    def _write_own_entry(self, seen: Snapshot) -> bool:
        """A rule adds or changes no entry but the caller's."""
        mine = seen.record.find(self._final_token)
        if mine is None or mine in seen.belong_in_lock():
            return True
        if (stored := seen.rows.get(mine)) is None:
            self._insert_entry(mine)
            return True
        unchanged = _columns(stored) == _columns(mine)
        return unchanged or self._change("update_entry", _columns(mine), stored, flush=mine.holds)

    def _insert_entry(self, entry: Entry) -> None:
        self._bid.since = entry.since  # Even if the reply is lost, it knows that it has a row.
        self._db.execute("insert_entry", {**self._keys, **_columns(entry)}, flush=entry.holds)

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


def _columns(entry: Entry) -> dict[str, Any]:
    times = entry.expires, entry.since, entry.fence
    terms = int(entry.shared), entry.limit, entry.ttl, entry.inbox, entry.holder
    return dict(zip(_ENTRY_COLUMNS, (entry.token, entry.state, *times, *terms), strict=True))
