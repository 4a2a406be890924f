"""Seeing other processes' locks, and ending them."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import Kind
from django_dlock.backends.rules import REVOKED, SECOND, Bid, Entry, Record
from django_dlock.core.holder import Holder, this_program
from django_dlock.core.scopes import INTERNAL, current_scope, scope_and_name, stored_name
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
    #: The tenant whose name it is, or "".
    scope: str = ""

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


@dataclass(frozen=True, slots=True)
class Unheld:
    """A name between two holders: it has only waiters."""

    name: str
    using: str
    scope: str
    queue: tuple[Waiter, ...]


class Listing(NamedTuple):
    locks: list[LockInfo]
    #: The aliases that could not be read, with the reasons.
    failures: dict[str, Exception]
    aliases: list[str]
    #: The caller's tenant on each alias that is set up correctly.
    scopes: dict[str, str]
    unheld: list[Unheld]


def held_locks(using: str | None = None, name: str | None = None) -> list[LockInfo]:
    """The holders on one alias or on all, by alias and name. `name` picks one name.

    Inside a tenant, other tenants' names are left out.
    """
    listing = list_locks(using, name)
    for error in listing.failures.values():
        raise error
    return listing.locks


def list_locks(
    using: str | None = None, name: str | None = None, scope: str | None = None
) -> Listing:
    """Like `held_locks`, but an alias that fails does not hide the others.

    `scope` stands in for what SCOPE would say.
    """
    try:
        aliases = list(configured()) if using is None else [using]
    except ImproperlyConfigured as error:
        return Listing([], {"default": error}, [], {}, [])
    backends, failures = _each(aliases, get_backend)
    scopes = {
        alias: current_scope(backend.alias) if scope is None else scope
        for alias, backend in backends.items()
    }

    unheld: list[Unheld] = []

    def read(alias: str) -> list[LockInfo]:
        # The plain name too, or a quorum's member would show it as its own.
        names = {name, name and stored_name(scopes[alias], name)}
        records = {
            scope_and_name(stored): record
            for each in names
            for stored, record in backends[alias].read(each).items()
            if not stored.startswith(INTERNAL)
        }
        for (its_scope, plain), record in records.items():
            if record.entries and not record.entries[0].holds:
                unheld.append(Unheld(plain, alias, its_scope, _queue(record)))
        return [info for each in sorted(records) for info in _holders(alias, *each, records[each])]

    if len(aliases) == 1:
        found, unread = _each(backends, read)
    else:  # Side by side, so that several dead stores cost one timeout.
        with ThreadPoolExecutor(len(aliases), "dlock-list", on_behalf_of.set, (caller(),)) as pool:
            readings = {alias: pool.submit(read, alias) for alias in backends}
        found, unread = _each(readings, lambda alias: readings[alias].result())
    # A quorum's members store its locks too. A lock belongs to the alias with the most stores.
    widest_first = sorted(found, key=lambda alias: -len(backends[alias].stores))
    homes = {info.id: alias for alias in reversed(widest_first) for info in found[alias]}
    locks = [info for alias in found for info in found[alias] if homes[info.id] == alias]
    if any(scopes.values()):
        locks = [info for info in locks if info.scope == scopes[info.using]]
        unheld = [each for each in unheld if each.scope == scopes[each.using]]
    failures |= unread
    failures = {alias: failures[alias] for alias in aliases if alias in failures}
    return Listing(locks, failures, aliases, scopes, unheld)


def current_scopes() -> dict[str, str]:
    """The caller's tenant on each alias. It raises if a broken alias might have named one."""
    backends, failures = _each(configured(), get_backend)
    for alias, error in failures.items():
        if isinstance(entry := configured()[alias], Mapping) and entry.get("SCOPE"):
            raise error
    return {alias: current_scope(backend.alias) for alias, backend in backends.items()}


def _each[T](
    aliases: Iterable[str], work: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, Exception]]:
    results, failures = {}, {}
    for alias in aliases:
        try:
            results[alias] = work(alias)
        except Exception as error:
            failures[alias] = error
    return results, failures


def revoke(info: LockInfo, by: str = "") -> bool:
    """Stop renewing a holder's lease. It keeps the name until it lets go or runs out.

    Return False, and do nothing, if that holder has gone. `by` names the caller in the history.
    """
    return _end(info, "revoked", get_backend(info.using).revoke, by)


def force_release(info: LockInfo, by: str = "") -> bool:
    """Free the name now, although its holder may work on until it notices.

    Return False, and do nothing, if that holder has gone. `by` names the caller in the history.
    """
    return _end(info, "released", get_backend(info.using).release, by)


def _end(info: LockInfo, kind: Kind, operation: Callable[[Bid], bool], by: str) -> bool:
    backend, name = get_backend(info.using), stored_name(info.scope, info.name)
    for record in backend.read(name).values():
        for entry in record.entries:
            if entry.holds and _id(entry) == info.id:
                action = "Revoking" if kind == "revoked" else "Force-releasing"
                logger.warning("%s the lock %r on %r.", action, info.name, info.using)
                bid = Bid(name, entry.token, 0, "", entry.shared, entry.limit, entry.fence)
                if done := operation(bid):
                    by = str(by or this_program())
                    backend.alias.report(kind, name, entry.holder, detail=by, once=entry.token)
                return done
    return False


def _queue(record: Record) -> tuple[Waiter, ...]:
    return tuple(
        Waiter(_holder(entry.holder), _mode(entry), (record.now - entry.since) / SECOND)
        for entry in record.entries
        if not entry.holds
    )


def _holders(alias: str, scope: str, name: str, record: Record) -> list[LockInfo]:
    queue = _queue(record)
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
            scope=scope,
        )
        for entry in record.entries
        if entry.holds
    ]


def _mode(entry: Entry) -> str:
    return "shared" if entry.shared else "exclusive" if entry.limit == 1 else "semaphore"


def _id(entry: Entry) -> str:
    return hashlib.sha256(entry.token.encode()).hexdigest()[:16]
