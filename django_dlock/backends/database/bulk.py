"""Renewing, reclaiming, reading and sweeping many names at once."""

import json
from itertools import compress
from typing import Any

from django_dlock.backends.base import grouped
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.operation import Operation
from django_dlock.backends.database.snapshot import Snapshot
from django_dlock.backends.database.sql import digest, escaped, unescaped
from django_dlock.backends.rules import HELD, NO_INBOX, Bid, Entry, Record, is_exclusive, micros
from django_dlock.runtime.process import now

BATCH = 400


def renew(db: Connection, bids: list[Bid]) -> list[bool | None]:
    """Batches settle the plain cases, and the rules decide about any others."""
    answers: dict[Bid, bool] = {}
    for alone, kind in grouped(bids, is_exclusive).items():
        for batch in _batches(kind):
            answers |= _renew_alone(db, batch) if alone else _renew_sharers(db, batch)
    return [answers[b] if b in answers else Operation(db, b).apply(Record.renew) for b in bids]


def reclaim(db: Connection, bids: list[Bid]) -> list[bool | None]:
    db.confirm_run()
    back: set[Bid] = set()
    for batch in _batches([bid for bid in bids if is_exclusive(bid)]):
        back.update(_put_back(db, batch) if db.grace_left() else ())
    others = [bid for bid in bids if bid not in back]
    back.update(compress(others, renew(db, others)))  # Another thread may have brought them back.
    return [bid in back or Operation(db, bid).reclaim() for bid in bids]


def _put_back(db: Connection, bids: list[Bid]) -> list[Bid]:
    """An exclusive holder of a name without a row needs only an INSERT."""
    rows = json.dumps([_lock_row(bid) for bid in bids])
    owners = {owner for (owner,) in db.execute("put_back", {"rows": rows}).rows}
    inserted = [bid for bid in bids if bid.token in owners]
    if now() < db.grace_ends[0]:
        return inserted
    for bid in inserted:  # Somebody else may have come and gone meanwhile.
        Operation(db, bid).release()
    return []


def _batches(bids: list[Bid]) -> list[list[Bid]]:
    return [bids[start : start + BATCH] for start in range(0, len(bids), BATCH)]


def _lock_row(bid: Bid) -> dict[str, object]:
    entry = Entry.of(bid, HELD, NO_INBOX)
    name = {"digest": digest(bid.name), "name": escaped(bid.name)}
    return {**name, "owner": bid.token, "fence": bid.fence, "ttl": entry.ttl, "line": str(entry)}


def _renew_alone(db: Connection, bids: list[Bid]) -> dict[Bid, bool]:
    digests = {bid: digest(bid.name) for bid in bids}
    owners = dict(db.execute("owners", {}, digests=list(digests.values())).rows)
    answers = {bid: False for bid in bids if digests[bid] not in owners}
    alone = [bid for bid in bids if owners.get(digests[bid]) == bid.token]
    for ttl, group in grouped(alone, lambda bid: micros(bid.ttl)).items():
        lists = {"digests": [digests[bid] for bid in group], "tokens": [b.token for b in group]}
        if db.execute("renew_alone", {"ttl": ttl}, True, **lists).count == len(group):
            answers |= dict.fromkeys(group, True)
    return answers


def _renew_sharers(db: Connection, bids: list[Bid]) -> dict[Bid, bool]:
    answers: dict[Bid, bool] = {}
    for ttl, group in grouped(bids, lambda bid: micros(bid.ttl)).items():
        values, digests = {"ttl": ttl}, list({digest(bid.name) for bid in group})
        if db.execute("renew_shared", values, flush=False, digests=digests).count < len(digests):
            continue
        if db.execute("renew_entries", values, tokens=[b.token for b in group]).count == len(group):
            answers |= dict.fromkeys(group, True)
    return answers


def read(db: Connection, name: str | None) -> dict[str, Record]:
    if name is not None:
        return {name: Snapshot(db.execute("read_one", {"digest": digest(name)}).rows).record}
    return _records(db.execute("read_all", {}).rows)


def _records(found: list[Any]) -> dict[str, Record]:
    by_name = grouped(found, lambda row: row[0])
    return {unescaped(name): Snapshot(rows).record for name, rows in by_name.items()}


def sweep(db: Connection) -> None:
    for table in ("entries", "locks"):
        swept = BATCH
        while swept == BATCH and (expired := db.execute(f"expired_{table}", {"most": BATCH}).rows):
            keys, digests = map(list, zip(*expired, strict=True))
            for name, record in _records(db.execute("read_some", {}, digests=digests).rows).items():
                for entry in record.dead:
                    db.found_dead(name, entry)
            swept = db.execute(f"sweep_{table}", {}, flush=False, keys=keys).count
