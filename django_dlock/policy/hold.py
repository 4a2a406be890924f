"""One grant of one name, and our own deadline for it."""

import os
from collections.abc import Sequence
from math import inf

from django_dlock.backends.base import Backend
from django_dlock.backends.rules import Bid
from django_dlock.errors import LockLost, LockUnavailable
from django_dlock.policy.keeper import keeper, let_go
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import now
from django_dlock.signals import announce, lock_lost, lock_released, logger

#: The part of a lease that we rely on. The rest allows for a store whose clock runs faster.
TRUSTED = 0.99


class Hold:
    """Shared by the leases that re-enter it and the transactions that it has to outlive."""

    def __init__(self, backend: Backend, bid: Bid, ttl: float, sent: float) -> None:
        """`sent` is from before the request, so our deadline comes before the store's."""
        self.backend = backend
        self.bid = bid
        self.ttl = ttl
        self.granted = now()
        self.deadline = sent + ttl * TRUSTED
        #: When the keeper has to look at it.
        self.due = sent + ttl / 3
        self.leases = 0
        self.transactions: tuple[object, ...] = ()
        self.refused = False
        self.ended = False
        #: From max_hold, and from min_hold or a commit that may still be on its way.
        self.ends_at = inf
        self.kept_until = -inf
        #: Since when a response has been waiting for someone to read it.
        self.idle_since = inf
        #: The databases on which a guarded transaction has claimed the name.
        self.claimed: tuple[str, ...] = ()
        #: The SQLite databases on which it has waited for earlier holders' commits.
        self.caught_up: tuple[str, ...] = ()
        self._reported = False
        self._keeper = keeper()
        self._keeper.keep(self)

    @property
    def lost(self) -> bool:
        if not self.ended and now() > self.deadline:
            self.refused = True  # For good, even if a late renewal succeeds.
        return self.refused

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which it may neither use nor free."""
        return self._keeper.pid != os.getpid()

    @property
    def neglected(self) -> bool:
        return now() - self.idle_since > self.ttl / 6

    @property
    def unused(self) -> bool:
        return not (self.leases or self.transactions or self.ended)

    def error(self) -> LockLost:
        return LockLost(f"The lock {self.bid.name!r} was lost.", self.bid.name)

    def limit_to(self, min_hold: float, max_hold: float) -> None:
        moment = now()
        self.kept_until, self.ends_at = moment + min_hold, moment + max_hold

    def renewal(self, moment: float) -> Bid:
        term = min(self.ttl, self.ends_at - moment)
        self.bid.ttl = max(term, self.kept_until - moment, 0.001)
        return self.bid

    def renewed(self, sent: float, answer: bool | None) -> None:
        if self.ended or self.lost:
            return
        if answer is None:
            self.due = min(now() + min(self.ttl / 10, 0.5), self.deadline)
        elif not answer:
            self.refused = True
        elif sent + self.ttl < self.ends_at:
            self.deadline, self.due = sent + self.ttl * TRUSTED, sent + self.ttl / 3
        else:
            self.deadline = self.due = sent + (self.ends_at - sent) * TRUSTED

    def end(self) -> float:
        """Stop renewing, and return the time."""
        moment = now()
        if moment > self.deadline:
            self.refused = True
        self.ended = True
        self._keeper.holds.pop(self.bid.token, None)
        return moment

    def release(self, in_background: bool = False) -> Flow[None]:
        """Free the name. An unreachable store is no error: the work is done, and it will expire."""
        backend, bid, moment = self.backend, self.bid, self.end()
        held = True
        try:
            if in_background:
                self._keeper.abandon(backend, bid, self.kept_until)
            elif self.kept_until > moment:
                held = yield from let_go(backend, bid, self.kept_until)
            else:
                held = yield from backend.release(bid)
        except BaseException as error:
            self._keeper.abandon(backend, bid, self.kept_until)
            if not isinstance(error, LockUnavailable):
                raise
            logger.warning("Could not release the lock %r yet: %r", bid.name, str(error))
        if self.refused or not held:
            self.report_loss()
        if lock_released.receivers:
            announce(lock_released, type(backend), held=moment - self.granted, **self.details())

    def report_loss(self) -> None:
        self.refused = True
        reported, self._reported = self._reported, True
        if not reported:
            logger.warning("The lock %r on %r was lost.", self.bid.name, self.backend.alias.name)
            announce(lock_lost, type(self.backend), held=now() - self.granted, **self.details())

    def details(self) -> dict[str, object]:
        return {"name": self.bid.name, "using": self.backend.alias.name, "fence": self.bid.fence}


def release_unused(holds: Sequence[Hold], in_background: bool = False) -> Flow[None]:
    """Release the holds that nothing uses any more, all of them even if interrupted."""
    hold = holds[0] if len(holds) == 1 else None
    if hold and hold.unused:
        return hold.release(in_background)
    return _release_each(holds, in_background)


def _release_each(holds: Sequence[Hold], in_background: bool) -> Flow[None]:
    try:
        for hold in holds:
            if hold.unused:
                yield from hold.release(in_background)
    except BaseException:
        for hold in holds:
            if hold.unused:
                hold.end()
                keeper().abandon(hold.backend, hold.bid, hold.kept_until)
        raise
