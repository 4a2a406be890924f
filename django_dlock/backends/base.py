"""What a backend has to provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.inbox import inbox
from django_dlock.backends.rules import Answer, Bid, Record, Refusal
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import now
from django_dlock.runtime.waiting import Gate, Listen

T = TypeVar("T")

#: The longest that a call waits for a server that does not answer.
TIMEOUT = 3.0

SHORTEST_POLL, LONGEST_POLL = 0.0005, 0.05


@dataclass(frozen=True, slots=True)
class Alias:
    """One checked entry of the DLOCK setting."""

    name: str
    options: Mapping[str, Any]
    ttl: float
    wait: float
    #: Returns the backend of another alias.
    sibling: Callable[[str], "Backend"]

    def refuse(self, problem: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(f"DLOCK[{self.name!r}]: {problem}")

    def unavailable(
        self, reason: object, kind: type[LockUnavailable] = LockUnavailable
    ) -> LockUnavailable:
        return kind(f"The lock store {self.name!r} is unavailable ({reason}).")


class Server:
    """What a backend has learnt about one of its servers."""

    #: Differs between servers, and between two runs of one. Empty if unknown.
    run_id = ""
    #: On our clock. What it granted before then may be forgotten.
    started = -math.inf


class Backend(ABC):
    """One per alias and process, shared by all its threads and event loops.

    Every operation is atomic, safe to send twice, judged on the store's clock, and raises
    `LockUnavailable` in bounded time if the store cannot answer. The constructor does no I/O.
    """

    #: The names of the backend's OPTIONS, with the types that each accepts.
    option_types: ClassVar[Mapping[str, tuple[type, ...]]] = {}
    #: For how long a waiter rides out a store that has stopped answering.
    outage = 10.0
    #: The least that a turn at a lock takes, hand-off included. Polling faster only slows it.
    shortest_turn = SHORTEST_POLL

    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        #: What it depends on. Two backends with a store in common fail together.
        self.stores: list[Hashable] = [alias.name]
        self._server = Server()
        #: Whether it has been asked for a lock since the last sweep.
        self.used = False
        #: This process's bids under way: by token, the first for each name, and the rest's gates.
        self.bids = inbox().bids
        self.first_bids: dict[str, Bid] = {}
        self.gates: WeakValueDictionary[str, Gate] = WeakValueDictionary()

    @abstractmethod
    def acquire(self, bid: Bid) -> Flow[Answer]:
        """Grant the bid, or refuse it and leave it in the queue or not, as `bid.queue` says."""

    @abstractmethod
    def release(self, bid: Bid) -> Flow[bool]:
        """Remove a holder or a waiter. False means that it certainly was not a holder."""

    @abstractmethod
    def renew(self, bids: list[Bid]) -> Flow[list[bool | None]]:
        """Extend each holder by its `ttl`. Answer None for one whose fate is unknown."""

    @abstractmethod
    def transfer(self, bid: Bid, heir: Bid) -> Flow[bool]:
        """Give a holder's place and fence to `heir`, with no gap."""

    @abstractmethod
    def revoke(self, bid: Bid) -> Flow[bool]:
        """Let a holder keep its place, but refuse to renew it."""

    @abstractmethod
    def read(self, name: str | None = None) -> Flow[dict[str, Record]]:
        """The record of one name or of all, by name."""

    @abstractmethod
    def sweep(self) -> Flow[None]:
        """Delete records that have expired."""

    def wait(self, bid: Bid, refusal: Refusal, timeout: float) -> Flow[Answer]:
        """Wait up to `timeout` for the bid to have a chance, then repeat it."""
        if not self.rings():
            timeout = min(timeout, _polling_pause(bid, refusal, self.shortest_turn))
        yield Listen(bid, timeout)
        return (yield from self.acquire(bid))

    def server(self, name: str) -> Server:
        """The server that keeps a name, as far as is known without asking."""
        return self._server

    def rings(self) -> bool:
        """Whether a waiting bid is rung when another process lets go."""
        return False

    def check(self) -> Flow[None]:
        """Raise what the first lock would raise, without taking one."""
        yield from self.read("check")

    def tend(self) -> None:  # noqa: B027
        """Called about once a second from the keeper's thread. It must not block."""

    def close(self) -> None:  # noqa: B027
        """Close the connections. The backend stays usable."""


def _polling_pause(bid: Bid, refusal: Refusal, shortest_turn: float) -> float:
    """Sleep for half the time that the queue seems to need. The next in line polls fast."""
    ahead, moment = max(refusal.ahead, 1), now()
    began, were_ahead = bid.progress
    if ahead > were_ahead or ahead == 1 < were_ahead:
        bid.progress = began, were_ahead = moment, ahead
    elapsed = moment - began
    # One stall says little about the pace, and oversleeping one's turn stalls everybody again.
    each = min(elapsed / (were_ahead - ahead + 1) / 2, elapsed / 10)
    pause = elapsed / 10 if ahead == 1 else max(each, shortest_turn) * (ahead - 1)
    return max(min(pause, LONGEST_POLL * ahead), SHORTEST_POLL * len(inbox().bids))


def canonical_host(host: str) -> str:
    return "localhost" if host in ("", "127.0.0.1", "::1") else host.lower()


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
