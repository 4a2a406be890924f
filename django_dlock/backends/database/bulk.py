"""Renewing, reading and sweeping many names at once."""

from django_dlock.backends.base import grouped
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.database.operation import Operation
from django_dlock.backends.database.snapshot import Snapshot
from django_dlock.backends.database.sql import digest
from django_dlock.backends.rules import Bid, Record, is_exclusive, micros

BATCH = 400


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
    owners = {owner for (owner,) in db.execute("owners", {}, digests=digests).rows}
    if not (alone := [bid for bid in bids if bid.token in owners]):
        return []
    tokens = [bid.token for bid in alone]
    result = db.execute("renew_alone", {"ttl": ttl}, digests=digests, tokens=tokens)
    return alone if result.count == len(alone) else []


def _renew_sharers(db: Connection, bids: list[Bid], ttl: int) -> list[Bid]:
    digests = list({digest(bid.name) for bid in bids})
    if db.execute("renew_shared", {"ttl": ttl}, flush=False, digests=digests).count < len(digests):
        return []
    result = db.execute("renew_entries", {"ttl": ttl}, tokens=[bid.token for bid in bids])
    return bids if result.count == len(bids) else []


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
            swept = db.execute(f"sweep_{table}", {}, flush=False, keys=keys).count if keys else 0
