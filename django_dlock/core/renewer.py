"""The one thread that looks after a process's grants and backends.

It only schedules. Whatever may block is a job for another thread, one of each kind for each server
at a time, so that a slow server cannot make another's leases run out.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from django_dlock.backends.base import Backend, grouped
from django_dlock.backends.grace import LOOK_INTERVAL
from django_dlock.backends.server import Server
from django_dlock.core.grant import Grant, Remainder, registry
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.events import Wait
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import now, per_process, spawn
from django_dlock.runtime.workers import BACKGROUND, Workers, never_blocks, on_behalf_of
from django_dlock.signals import logger

TICK = LOOK_INTERVAL
#: So many looks at one server may be under way, begun a second apart.
OPEN_LOOKS = 8
RETRY_PAUSE = 0.2
SWEEP_INTERVAL = 10.0
THREADS = 64


class Renewer:
    def __init__(self) -> None:
        self._registry = registry()
        #: Each backend, and when it is next swept.
        self._backends: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()
        #: Those that have releases left to send, which must not be collected before.
        self._retrying: list[Backend] = []
        self._workers = Workers(THREADS)
        self._running: set[Hashable] = set()
        self._started = False
        self._marks_due = self._resting_due = -math.inf

    def watch(self, backends: Iterable[Backend]) -> None:
        self._backends = WeakKeyDictionary(dict.fromkeys(backends, 0.0) | dict(self._backends))
        if not self._started:
            spawn("renewer", self._run)
            self._started = True

    def _run(self) -> None:
        on_behalf_of.set(BACKGROUND)
        never_blocks.set(True)
        while True:
            self._registry.next_look = math.inf  # So that a grant that comes meanwhile says so.
            next_look = now() + TICK
            try:
                marks_due = self._look_at_marks()
                next_look = min(marks_due, self._look_at_grants(), self._look_at_backends())
            except Exception:
                logger.exception("The lock renewer failed, and will try again.")
            self._registry.next_look = next_look
            Wait(self._registry.changed, next_look - now()).run()

    def _look_at_marks(self) -> float:
        """A look that hangs on a dead server must not keep us from finding its successor."""
        if (moment := now()) >= self._marks_due:
            self._marks_due = moment + TICK
            for backend in list(self._backends):
                for server in backend.watched_servers():
                    kind = backend, server, int(moment) % OPEN_LOOKS
                    self._start(kind, _look, backend, server, look_again=False)
        return self._marks_due

    def _look_at_grants(self) -> float:
        """Return when to look again."""
        moment, soonest = now(), math.inf
        soon, unused = [], []
        lost: list[Grant] = []
        if moment >= self._resting_due:
            self._resting_due = moment + SWEEP_INTERVAL
            lost = [
                each for each in self._registry.resting.copy().values() if each.lost or each.ended
            ]
        for grant in self._registry.grants.copy().values():
            if not grant.in_use():
                unused.append(grant)
            elif grant.due == math.inf:  # It is not granted yet, or its loss has been reported.
                continue
            elif grant.lost:
                lost.append(grant)
            else:
                soonest = min(soonest, grant.due if grant.due > moment else grant.deadline)
                if grant.due < grant.deadline and grant.due - grant.ttl / 12 <= moment:
                    soon.append(grant)
        # Those that are nearly due go along with one that is, which makes few batches.
        for key, batch in grouped(soon, lambda g: (g.backend, g.server)).items():
            if any(grant.due <= moment for grant in batch):
                self._start((key, "renew"), renew, batch)
        if unused or lost:  # Not here, because it calls the receivers of signals.
            self._start("end", _end, unused, lost)
        return soonest

    def _look_at_backends(self) -> float:
        holding = {grant.backend for grant in self._registry.grants.copy().values()}
        holding.update(*(backend.parts for backend in holding.copy()))
        self._retrying = []
        for backend, sweep_at in list(self._backends.items()):
            backend.tend(holding=backend in holding)
            if backend.retries:
                self._retrying.append(backend)
                self._start((backend, "retry"), backend.retries.drain, look_again=False)
            # An idle process does no I/O, so it is safe to fork and its connections can close.
            if backend.used and now() > sweep_at:
                backend.used, self._backends[backend] = False, now() + SWEEP_INTERVAL
                self._start((backend, "sweep"), _sweep, backend, look_again=False)
        return now() + RETRY_PAUSE if self._retrying else math.inf

    def _start(
        self, kind: Hashable, work: Callable[..., object], *args: Any, look_again: bool = True
    ) -> None:
        def job() -> None:
            try:
                work(*args)
            except Exception:
                logger.exception("The lock renewer failed, and will try again.")
            self._running.discard(kind)
            if look_again:
                self._registry.changed.set()

        if kind not in self._running:
            self._running.add(kind)
            self._workers.submit(kind, job)


def renew(grants: list[Grant]) -> bool:
    """Renew grants of one backend. Return whether the store has answered for them all."""
    backend, sent = grants[0].backend, now()
    answers: list[bool | None] = [None] * len(grants)
    try:
        answers = backend.renew([grant.renewal(sent) for grant in grants])
    except LockUnavailable as error:
        logger.warning("Could not renew locks on %r: %r", backend.alias.name, error)
        backend.alias.report("outage", detail=str(error))
    finally:
        for grant, answer in zip(grants, answers, strict=True):
            grant.renewed(sent, answer)
    return None not in answers


def _look(backend: Backend, server: Server) -> None:
    """If the server may have forgotten our holders, a renewal brings them back."""
    if backend.look(server):
        affected = [
            grant
            for grant in registry().everything()
            if (backend is grant.backend or backend in grant.backend.parts)
            and grant.due < math.inf
            and not (grant.lost or grant.ended)
            and backend.server(grant.bid.name) is server
        ]
        # Time is short, so holders that are at work go before the rests of min_hold.
        batches = grouped(affected, lambda grant: (isinstance(grant, Remainder), grant.backend))
        for key in sorted(batches, key=lambda key: key[0]):
            renew(batches[key])


def _end(unused: list[Grant], lost: list[Grant]) -> None:
    for grant in lost:
        grant.report_loss()
    for grant in unused:
        run(grant.abandon())


def _sweep(backend: Backend) -> None:
    try:
        backend.sweep()
    except Exception as error:
        logger.debug("Could not sweep %r: %r", backend.alias.name, error)


renewer = per_process(Renewer)
