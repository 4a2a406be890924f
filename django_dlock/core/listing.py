"""Seeing other processes' locks, and ending them."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.rules import REVOKED, SECOND, Bid, Entry, Record
from django_dlock.core.holder import Holder
from django_dlock.core.settings import configured, get_backend
from django_dlock.runtime.workers import caller, on_behalf_of
from django_dlock.signals import logger

#: A lock that has been held for this many times its ttl is worth a look.
LONG_HOLD = 10

_holder = functools.lru_cache(maxsize=256)(Holder.parse)


@dataclass(frozen=True, slots=True)
class Waiter:
    holder: Holder
    mode: str
    waiting_for: float


@dataclass(frozen=True, slots=True)
class LockInfo:
    """One holder of one name, as it was when listed. Times are in seconds."""

    name: str
    using: str
    #: Tells this holder from every other, without giving away its token.
    id: str
    #: "exclusive", "shared" or "semaphore".
    mode: str
    #: The most holders at once, or 0 for any number of readers.
    limit: int
    #: How many hold the name, this one included.
    holders: int
    holder: Holder
    held_for: float
    remaining: float
    ttl: float
    fence: int
    revoked: bool
    #: The name's waiters, in order.
    queue: tuple[Waiter, ...]

    @property
    def waiters(self) -> int:
        return len(self.queue)

    @property
    def long_held(self) -> bool:
        return self.held_for > LONG_HOLD * self.ttl

    @property
    def running_out(self) -> bool:
        """Whether a renewal is overdue, as for a dead holder or a detached lease."""
        return self.remaining < self.ttl / 2


class Listing(NamedTuple):
    locks: list[LockInfo]
    #: The aliases that could not be read, with the reasons.
    failures: dict[str, Exception]
    aliases: list[str]


def held_locks(using: str | None = None, name: str | None = None) -> list[LockInfo]:
    """The holders on one alias or on all, by alias and name. `name` picks one name."""
    if using is not None:
        return _read(using, name)
    locks, failures, _ = list_locks(name=name)
    for error in failures.values():
        raise error
    return locks


def list_locks(using: str | None = None, name: str | None = None) -> Listing:
    """Like `held_locks`, but an alias that fails does not hide the others."""
    try:
        aliases = list(configured()) if using is None else [using]
    except ImproperlyConfigured as error:
        return Listing([], {"default": error}, [])
    # Side by side, so that several dead stores cost one timeout.
    with ThreadPoolExecutor(len(aliases), "dlock-listing", on_behalf_of.set, (caller(),)) as pool:
        readings = {alias: pool.submit(_read, alias, name) for alias in aliases}
    found, failures = {}, {}
    for alias, reading in readings.items():
        try:
            found[alias] = reading.result()
        except Exception as error:
            failures[alias] = error
    # A quorum's members store its locks too. A lock belongs to the alias with the most stores.
    widest_first = sorted(found, key=lambda alias: -len(get_backend(alias).stores))
    homes = {info.id: alias for alias in reversed(widest_first) for info in found[alias]}
    locks = [info for alias in found for info in found[alias] if homes[info.id] == alias]
    return Listing(locks, failures, aliases)


def revoke(info: LockInfo) -> bool:
    """Stop renewing a holder's lease. It keeps the name until it lets go or runs out.

    Return False, and do nothing, if that holder has gone.
    """
    bid = _bid(info, "Revoking")
    return bid is not None and get_backend(info.using).revoke(bid)


def force_release(info: LockInfo) -> bool:
    """Free the name now, although its holder may work on until it notices.

    Return False, and do nothing, if that holder has gone.
    """
    bid = _bid(info, "Force-releasing")
    return bid is not None and get_backend(info.using).release(bid)


def _bid(info: LockInfo, action: str) -> Bid | None:
    for record in get_backend(info.using).read(info.name).values():
        for entry in record.entries:
            if entry.holds and _id(entry) == info.id:
                logger.warning("%s the lock %r on %r.", action, info.name, info.using)
                return Bid(info.name, entry.token, 0, "", entry.shared, entry.limit, entry.fence)
    return None


def _read(alias: str, name: str | None) -> list[LockInfo]:
    records = get_backend(alias).read(name)
    return [info for each in sorted(records) for info in _holders(alias, each, records[each])]


def _holders(alias: str, name: str, record: Record) -> list[LockInfo]:
    queue = tuple(
        Waiter(_holder(entry.holder), _mode(entry), (record.now - entry.since) / SECOND)
        for entry in record.entries
        if not entry.holds
    )
    return [
        LockInfo(
            name=name,
            using=alias,
            id=_id(entry),
            mode=_mode(entry),
            limit=entry.limit,
            holders=len(record.entries) - len(queue),
            holder=_holder(entry.holder),
            held_for=max(record.now - entry.since, 0) / SECOND,
            remaining=(entry.expires - record.now) / SECOND,
            ttl=entry.ttl / SECOND,
            fence=entry.fence,
            revoked=entry.state == REVOKED,
            queue=queue,
        )
        for entry in record.entries
        if entry.holds
    ]


def _mode(entry: Entry) -> str:
    return "shared" if entry.shared else "exclusive" if entry.limit == 1 else "semaphore"


def _id(entry: Entry) -> str:
    return hashlib.sha256(entry.token.encode()).hexdigest()[:16]
