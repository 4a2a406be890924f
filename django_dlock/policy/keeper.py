"""The one thread that keeps a process's locks alive.

It only schedules. Whatever may block runs as a short-lived errand, one of each kind per server
at a time, so that a slow server cannot make another's leases run out.
"""

import gc
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from django_dlock.backends.base import Backend, Server
from django_dlock.backends.rules import Bid
from django_dlock.errors import LockUnavailable
from django_dlock.policy.holder import with_kind
from django_dlock.runtime.flows import Flow, run
from django_dlock.runtime.process import new_token, now, per_process, spawn
from django_dlock.runtime.waiting import Bell, Listen
from django_dlock.signals import logger

if TYPE_CHECKING:
    from django_dlock.policy.hold import Hold

TICK = 1.0
SWEEP_INTERVAL = 10.0
RELEASE_RETRY = 0.2
#: How long a release is retried at most. The lock expires by itself.
RELEASE_PATIENCE = 300.0


class Keeper:
    def __init__(self) -> None:
        #: By token. Weak, so that a lease that nobody can release is not renewed for ever.
        self.holds: dict[str, ref[Hold]] = {}
        self._sweep_at: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()
        self._backends: list[ref[Backend]] = []
        self._abandoned: dict[Backend, deque[tuple[Bid, float, float]]] = {}
        self._errands: set[Hashable] = set()
        self._bell = Bell()
        self._wake_at = math.inf
        self._started = False
        self.pid = os.getpid()

    def watch(self, backends: Iterable[Backend]) -> None:
        self._backends = [each for each in {*self._backends, *map(ref, backends)} if each()]
        if not self._started:
            spawn("keeper", self._run)
            self._started = True

    def keep(self, hold: "Hold") -> None:
        self.holds[hold.bid.token] = ref(hold)
        if hold.due < self._wake_at:
            self._wake_by(hold.due)

    def abandon(self, backend: Backend, bid: Bid, kept_until: float = -math.inf) -> None:
        """Release in the background, and keep trying for as long as the store may know the bid."""
        until = now() + min(max(bid.ttl, 3 * TICK), RELEASE_PATIENCE)
        self._abandoned.setdefault(backend, deque()).append((bid, kept_until, until))
        self._wake_by(now())

    def _wake_by(self, moment: float) -> None:
        if moment < self._wake_at:
            self._wake_at = moment
            self._bell.ring()

    def _run(self) -> None:
        while True:
            self._wake_at = now() + TICK
            try:
                self._schedule_renewals()
                self._schedule_upkeep()
            except Exception:
                logger.exception("The lock keeper failed, and will try again.")
            while (pause := self._wake_at - now()) > 0:
                Listen(self._bell, pause).run()

    def _schedule_renewals(self) -> None:
        moment, soonest = now(), math.inf
        due: dict[tuple[Backend, Server], list[ref[Hold]]] = {}
        lost = []
        for token, reference in self.holds.copy().items():
            hold = reference()
            if hold is None or hold.refused or hold.deadline < moment:
                if self.holds.pop(token, None) and hold:
                    lost.append(hold)
            # Renewing a little early gathers leases into few batches.
            elif hold.due < hold.deadline and hold.due - hold.ttl / 12 <= moment:
                due.setdefault((hold.backend, hold.backend.server(hold.bid.name)), []).append(
                    reference
                )
                soonest = min(soonest, hold.deadline)
            elif hold.due < soonest:
                soonest = hold.due
        self._wake_by(soonest)
        for (backend, server), references in due.items():
            self._errand((server, "renew"), self._renew, backend, references)
        if lost:
            spawn("lost", _report, lost)

    def _schedule_upkeep(self) -> None:
        for backend in filter(None, [reference() for reference in self._backends]):
            backend.tend()
            if self._abandoned.get(backend):
                self._errand((backend, "release"), self._release, backend)
            # An idle process does no I/O, so it is safe to fork and its connections can close.
            if backend.used and now() > self._sweep_at.get(backend, -math.inf):
                backend.used, self._sweep_at[backend] = False, now() + SWEEP_INTERVAL
                self._errand((backend, "sweep"), self._sweep, backend)

    def _errand(self, kind: tuple[object, str], work: Callable[..., float], *args: Any) -> None:
        """Run `work`, which returns when it wants the keeper to look again."""

        def errand() -> None:
            again = math.inf
            try:
                again = work(*args)
            finally:
                self._errands.discard(kind)
                self._wake_by(again)

        if kind not in self._errands:
            self._errands.add(kind)
            try:
                spawn(kind[1], errand)
            except BaseException:
                self._errands.discard(kind)
                raise

    def _renew(self, backend: Backend, references: list["ref[Hold]"]) -> float:
        if any(hold.neglected for hold in _alive(references)):
            gc.collect()  # A response that was dropped in a reference cycle frees its lock here.
        holds, sent = _alive(references), now()
        answers: list[bool | None] = [None] * len(holds)
        try:
            if holds:
                answers = run(backend.renew([hold.renewal(sent) for hold in holds]))
        except Exception as error:
            logger.warning("Could not renew locks on %r: %r", backend.alias.name, error)
        for hold, answer in zip(holds, answers, strict=True):
            hold.renewed(sent, answer)
        return now()

    def _release(self, backend: Backend) -> float:
        queue = self._abandoned[backend]
        while queue:
            bid, kept_until, until = queue.popleft()
            try:
                if now() < until:
                    run(let_go(backend, bid, kept_until))
            except LockUnavailable:
                queue.append((bid, kept_until, until))
                return now() + RELEASE_RETRY
            except Exception as error:
                logger.warning("Could not release the lock %r: %r", bid.name, error)
        return now()

    def _sweep(self, backend: Backend) -> float:
        try:
            run(backend.sweep())
        except Exception as error:
            logger.debug("Could not sweep %r: %r", backend.alias.name, error)
        return math.inf


def let_go(backend: Backend, bid: Bid, kept_until: float) -> Flow[bool]:
    """Release, or for the rest of min_hold pass the lock to an owner who never comes."""
    remainder = kept_until - now()
    if remainder > 0:
        holder = with_kind(bid.holder, "finished")
        heir = Bid(bid.name, new_token(), remainder, holder, bid.shared, bid.limit)
        if (yield from backend.transfer(bid, heir)):
            return True
    return (yield from backend.release(bid))


def _report(lost: list["Hold"]) -> None:
    for hold in lost:
        hold.report_loss()


def _alive(references: list["ref[Hold]"]) -> list["Hold"]:
    return [hold for reference in references if (hold := reference()) and not hold.ended]


keeper = per_process(Keeper)
