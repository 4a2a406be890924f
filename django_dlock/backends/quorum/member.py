"""One store of a quorum: how well it answers, and what it may know about a bid."""

import math
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import TIMEOUT, Backend
from django_dlock.backends.inbox import inbox
from django_dlock.backends.rules import Bid
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import Workers, now

#: A member that has been silent for this long, or failed this recently, is not waited for
#: unless it is needed.
STUCK = 0.25
THREADS = 6
BACKLOG = 2 * THREADS
#: How many failed releases are remembered. The locks of any others expire by themselves.
DEBTS = 1000


class Member:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # A question that has begun holds a connection, so it must not queue behind one that
        # waits for a connection.
        self.beginners = Workers(THREADS, "dlock-member")
        self.finishers = Workers(THREADS, "dlock-member")
        self.slow = False
        self.failed_at = -math.inf
        self.misconfigured: ImproperlyConfigured | None = None
        #: When each unanswered question was asked.
        self.backlog: dict[object, float] = {}
        self._debts: deque[tuple[Bid, float]] = deque(maxlen=DEBTS)
        self._repayment: Future[None] | None = None

    @property
    def stuck(self) -> bool:
        oldest = min(self.backlog.copy().values(), default=math.inf)
        return oldest < now() - STUCK or self.failed_at > now() - STUCK

    @property
    def behind(self) -> bool:
        return self.slow and (len(self.backlog) >= BACKLOG or self.stuck)

    def owe_release(self, bid: Bid) -> None:
        """An entry left here would block the name as soon as another member fails."""
        self._debts.append((bid, now() + max(bid.ttl, 2 * TIMEOUT)))

    def tend(self) -> None:
        if self._debts and (self._repayment is None or self._repayment.done()):
            self._repayment = self.beginners.submit(self._repay)

    def _repay(self) -> None:
        while self._debts:
            bid, until = debt = self._debts.popleft()
            try:
                with suppress(ImproperlyConfigured):
                    if now() < until:
                        run(self.backend.release(bid))
            except LockUnavailable:
                self._debts.append(debt)
                return


class Track:
    """A series of questions, which reach one member in order."""

    #: Whether it has been asked anything.
    involved = False
    #: The last question, if it went to another thread.
    pending: Future[None] | None = None
    #: The last result or exception.
    answer: Any = None

    def __init__(self, member: Member) -> None:
        self.member = member
        self.backend = member.backend


class BidTrack(Track):
    """The questions about one bid. The member has a copy of it, to keep its own notes in."""

    #: A release that got no answer may yet arrive, and would undo any later grant.
    spoilt = False

    def __init__(self, member: Member, bid: Bid) -> None:
        self.member = member
        self.backend = member.backend
        self.copy = Bid(bid.name, bid.token, bid.ttl, bid.holder, bid.shared, bid.limit)
        self.copy.inbox = inbox().address

    def owe_release(self) -> None:
        if not self.spoilt:
            self.spoilt = True
            self.member.owe_release(self.copy)


class Trail:
    """What the quorum notes about a bid."""

    #: Whether its token has been released or passed on.
    withdrawn = False

    def __init__(self, members: list[Member], bid: Bid) -> None:
        self.tracks = {member: BidTrack(member, bid) for member in members}
