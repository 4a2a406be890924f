"""One attempt to get a bid granted by enough members."""

from statistics import median_low
from typing import Any

from django_dlock.backends.quorum.member import BACKLOG, Vote
from django_dlock.backends.quorum.poll import Poll
from django_dlock.backends.rules import SECOND, Answer, Bid, Refusal, is_exclusive


class Election:
    def __init__(self, bid: Bid, votes: list[Vote], needed: int) -> None:
        self._bid = bid
        self._votes = votes
        self._needed = needed
        self._spare = len(votes) - needed
        voters = [v for v in votes if len(v.member.backlog) < BACKLOG or not v.member.stuck]
        if len(voters) < len(votes) and sum(not v.member.stuck for v in voters) < needed:
            voters = votes
        for vote in voters:
            vote.asked = vote.backend.used = True
        place = bid.queue_for, bid.since
        self.poll = Poll(bid.name, voters, lambda vote: vote.acquire(*place))
        self._answers: dict[Vote, Answer] = self.poll.until(self._settled, needed)

    def fence(self) -> int | None:
        """The lease's fence, if it has won."""
        grants = {vote: answer for vote, answer in self._answers.items() if type(answer) is int}
        if len(grants) < self._needed:
            return None
        # The next holder meets at least one of these members, whose next fence has to be higher.
        # A release tells it ours, and expiry takes so long that only a clock far behind needs more.
        fence, bid = max(grants.values()), self._bid
        floor = fence - bid.ttl * SECOND / 2 if is_exclusive(bid) else fence
        lagging = [vote for vote, own in grants.items() if own < floor]
        missing = self._needed - len(grants) + len(lagging)
        if missing > 0:
            poll = Poll(bid.name, lagging, lambda vote: vote.raise_fence(fence))
            if sum(poll.until(lambda raised: sum(raised) >= missing, missing).values()) < missing:
                return None
        return fence

    def refusal(self) -> Refusal | None:
        """Who is in the way, or None if too few members have answered to tell."""
        refusals = [answer for answer in self._answers.values() if type(answer) is Refusal]
        if not refusals or (len(self._answers) < self._needed and len(refusals) <= self._spare):
            return None
        first = min(refusals, key=lambda refusal: refusal.expires_in)
        # One arrival time for all members puts their queues in one order, so none starves.
        since = self._bid.since or median_low(refusal.since for refusal in refusals)
        pauses = [refusal.grace for refusal in refusals if refusal.grace]
        is_busy = len(refusals) - len(pauses) > self._spare
        return first._replace(since=since, grace=0 if is_busy else min(pauses, default=0))

    def undo(self) -> None:
        last = not self._bid.queue_for
        unrefused = [
            v for v in self._votes if v.asked and type(self._answers.get(v)) is not Refusal
        ]
        Poll(self._bid.name, unrefused, lambda vote: vote.undo(last), Vote.release_later)

    def _settled(self, answers: list[Any]) -> bool:
        grants = sum(type(answer) is int for answer in answers)
        against = sum(type(answer) is Refusal and not answer.grace for answer in answers)
        return grants >= self._needed or against > self._spare
