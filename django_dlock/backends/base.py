"""What a backend has to provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.retries import RetryQueue
from django_dlock.backends.rules import REVOKED, Answer, Bid, Entry, Record, Refusal
from django_dlock.backends.server import Server
from django_dlock.backends.waiters import waiters
from django_dlock.errors import LockUnavailable
from django_dlock.signals import announce, trouble

#: A waiter repeats its bid at least this often, well within the time for which it has its place.
HEARTBEAT = 0.8
SHORTEST_POLL, LONGEST_POLL = 0.0005, 0.05


Kind = Literal["lost", "died", "revoked", "released", "discarded", "outage", "grace", "contention"]


@dataclass(frozen=True, slots=True)
class Alias:
    """One checked entry of the DLOCK setting."""

    name: str
    options: Mapping[str, Any]
    ttl: float
    wait: float
    #: Returns the backend of another alias.
    sibling: Callable[[str], Backend]
    #: Returns the current tenant.
    scope: Callable[[], object] | None = None
    #: For how many seconds its incidents are kept.
    history: float = 0

    def report(self, kind: Kind, name: str = "", who: str = "", **details: Any) -> None:
        """Tell the history of an incident. `name` and `who` are as the store has them."""
        if self.history:
            announce(trouble, Alias, alias=self, kind=kind, name=name, who=who, **details)

    def refuse(self, problem: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(f"DLOCK[{self.name!r}]: {problem}")

    def unavailable(self, reason: object) -> LockUnavailable:
        return LockUnavailable(f"The lock store {self.name!r} is unavailable ({reason}).")


class Backend(ABC):
    """One per alias and process, shared by all its threads.

    Every operation is a plain blocking call. It is atomic, safe to send twice, judged on the
    store's clock, and raises `LockUnavailable` in bounded time if the store cannot answer.
    The constructor does no I/O.
    """

    #: The names of the backend's OPTIONS, with the types that each accepts.
    option_types: ClassVar[Mapping[str, tuple[type, ...]]] = {}
    #: For how long a waiter rides out a store that has stopped answering.
    outage = 10.0
    #: The least that a turn at a lock takes, hand-off included. Polling faster only slows it.
    shortest_turn = SHORTEST_POLL
    #: Whether the store can lose locks that it has granted. See grace.py.
    forgets = False
    #: Whether something is wrong if `wakes_waiters()` stays false.
    should_wake = False

    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        #: What it depends on. Two backends with a store in common fail together.
        self.stores: list[Hashable] = [alias.name]
        #: The other aliases' backends in which it keeps its locks.
        self.parts: list[Backend] = []
        #: The DATABASES aliases in which it or its parts do.
        self.databases: list[str] = []
        #: Whether it has been asked for a lock since the last sweep.
        self.used = False
        self.waiters = waiters()
        self.retries = RetryQueue()
        self._server = Server()
        #: Called with a name and a holder whose time has run out. It is safe to repeat.
        self.found_dead: Callable[[str, Entry], None] = partial(_report_death, alias)

    @abstractmethod
    def acquire(self, bid: Bid) -> Answer:
        """Grant the bid, or refuse it and keep it in the queue for `bid.queue_for`."""

    @abstractmethod
    def release(self, bid: Bid) -> bool:
        """Remove a holder or a waiter. True means that it certainly was a holder until now."""

    @abstractmethod
    def renew(self, bids: list[Bid]) -> list[bool | None]:
        """Extend each holder by its `ttl`. Answer None for one whose fate is unknown."""

    @abstractmethod
    def transfer(self, bid: Bid, successor: Bid) -> bool:
        """Give a holder's place and fence to `successor`, with no gap."""

    @abstractmethod
    def revoke(self, bid: Bid) -> bool:
        """Let a holder keep its place, but refuse to renew it."""

    @abstractmethod
    def read(self, name: str | None = None) -> dict[str, Record]:
        """The record of one name or of all, by name."""

    @abstractmethod
    def sweep(self) -> None:
        """Delete what has expired."""

    def server(self, name: str) -> Server:
        """The server that keeps a name, as far as is known without asking."""
        return self._server

    def wakes_waiters(self) -> bool:
        """Whether the store calls `waiters.wake` for a bid that is admitted."""
        return False

    def pause(self, refusal: Refusal, stalled: float) -> float:
        """How long a waiter sleeps unless it is woken. Its queue has not moved for `stalled`."""
        if self.wakes_waiters():
            return HEARTBEAT
        pause = max(self.shortest_turn * refusal.ahead, stalled / 10)
        pause = min(pause, LONGEST_POLL * (refusal.ahead + 1))
        return min(max(pause, SHORTEST_POLL * len(self.waiters.lines)), HEARTBEAT)

    def release_later(self, bid: Bid, delay: float = 0) -> None:
        self.retries.add(bid, partial(self.release, bid), delay)

    def sure_until(self, bid: Bid) -> float:
        """Until when, on our clock, a holder is safe even if the store has forgotten it."""
        return math.inf

    def watched_servers(self) -> list[Server]:
        """Those to `look` at. It must not block."""
        return []

    def look(self, server: Server) -> bool:
        """Ask whether the server may have forgotten this process's holders."""
        return False

    def reclaim(self, bid: Bid) -> bool:
        """During a grace period, put back a holder whose lease is known to be valid."""
        return False

    def grace_left(self, name: str) -> float:
        """For how many seconds the store still waits for the name's holders to come back."""
        return 0

    def tend(self, holding: bool) -> None:  # noqa: B027
        """Called twice a second, with whether this process holds a lock. It must not block."""

    def close(self) -> None:  # noqa: B027
        """Close the connections. The backend stays usable."""


class Call:
    """The step that works on a name in a store. A coroutine borrows a thread for it."""

    __slots__ = ("_backend", "_name", "run")

    def __init__(self, backend: Backend, name: str, work: Callable[..., Any], *args: Any) -> None:
        self._backend = backend
        self._name = name
        self.run = partial(work, *args) if args else work

    async def arun(self) -> Any:
        return await self._backend.server(self._name).run(self._name, self.run)


def _report_death(alias: Alias, name: str, holder: Entry) -> None:
    if holder.state != REVOKED:  # That one was meant to run out.
        alias.report("died", name, holder.holder, once=holder.token)


def canonical_host(host: str) -> str:
    return "localhost" if host in ("", "127.0.0.1", "::1") else host.lower()


def grouped[T](items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
