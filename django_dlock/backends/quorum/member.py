"""One store of a quorum: how well it answers, and what it may know about a bid."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import Backend
from django_dlock.backends.rules import Answer, Bid, Refusal
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

#: A member that has been silent for this long, or failed this recently, is not waited for
#: unless it is needed.
STUCK = 0.25
#: A stuck member with this many open questions is spared new bids, if the others are enough.
BACKLOG = 12
#: A bid's `since` that puts it in front of every waiter.
FIRST = 1


class Member:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.failed_at = -math.inf
        self.misconfigured: ImproperlyConfigured | None = None
        #: When each unanswered question was asked.
        self.backlog: dict[object, float] = {}

    @property
    def stuck(self) -> bool:
        oldest = min(self.backlog.copy().values(), default=math.inf)
        return oldest < now() - STUCK or self.failed_at > now() - STUCK

    def ask(self, name: str, question: Callable[[], Any], answer: Callable[[Any], object]) -> None:
        """Questions about one name reach the member in order."""

        def done(outcome: object) -> None:
            self.failed_at = now() if isinstance(outcome, Exception) else -math.inf
            self.misconfigured = outcome if isinstance(outcome, ImproperlyConfigured) else None
            answer(outcome)
            del self.backlog[done]

        self.backlog[done] = now()
        self.backend.server(name).submit(name, question, done)


class Vote:
    """One member's part in one bid. Its methods run in the member's turn for the name."""

    #: Whether the member may know the bid.
    asked = False
    #: Whether the bid has been released or passed on.
    withdrawn = False
    #: A release that got no answer may yet arrive, and would undo any later grant.
    unanswered_release = False
    #: The answer to the last `acquire`, if it came.
    answer: Answer | None = None
    #: Whether the member, when it last said, had the bid as a holder.
    holds = False

    def __init__(self, member: Member, bid: Bid) -> None:
        self.member = member
        self.backend = member.backend
        self.bid = replace(bid)

    def acquire(self, queue_for: float, since: int) -> Answer:
        self.bid.queue_for, self.bid.since, self.answer = queue_for, since, None
        if self.unanswered_release:
            raise LockUnavailable("A member has left a release unanswered.", self.bid.name)
        self.answer = self.backend.acquire(self.bid)
        self.holds = isinstance(self.answer, int)
        return self.answer

    def undo(self, last: bool) -> None:
        """Give back a failed attempt's grant. An unclear one can stay while the bid is repeated."""
        has_left = isinstance(self.answer, Refusal) and not self.bid.queue_for
        if isinstance(self.answer, int) or (last and not has_left):
            self.release(0)

    def release(self, fence: int) -> bool:
        self.bid.fence, self.holds = fence, False
        return self.backend.release(self.bid)

    def release_later(self) -> None:
        """An entry left here would block the name as soon as another member fails."""
        if not self.unanswered_release:
            self.unanswered_release = True
            self.backend.release_later(self.bid)

    def transfer(self, fence: int, successor: Vote) -> bool:
        self.bid.fence = fence
        successor.bid.fence, successor.holds = fence, self.backend.transfer(self.bid, successor.bid)
        return successor.holds

    def raise_fence(self, fence: int) -> bool:
        """A holder that transfers the lock to itself leaves its fence on record."""
        return self.transfer(fence, self)

    def restore(self, fence: int) -> bool:
        """Give the member a valid lease that it lacks."""
        if self.withdrawn or self.unanswered_release:
            return False
        answer = self.acquire(0, FIRST)
        if isinstance(answer, int):
            return self.raise_fence(fence)
        self.holds = bool(answer.grace) and self.backend.reclaim(self.bid)
        return self.holds

    def sure_until(self) -> float:
        return self.backend.sure_until(self.bid) if self.holds else -math.inf


def renew(member: Member, votes: list[Vote]) -> list[bool | None]:
    answers = member.backend.renew([vote.bid for vote in votes])
    for vote, answer in zip(votes, answers, strict=True):
        vote.holds = vote.holds if answer is None else answer
    return answers
