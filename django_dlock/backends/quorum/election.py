"""One attempt to get a bid granted by enough members."""

import math
from statistics import median_low
from typing import Any

from django_dlock.backends.quorum.member import BACKLOG, Vote
from django_dlock.backends.quorum.poll import Poll
from django_dlock.backends.rules import SECOND, Answer, Bid, Refusal, is_exclusive
from django_dlock.runtime.process import now

#: Servers that say that they started this close together are taken to be of one age.
SAME_AGE = 3.0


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

    def fence(self, young_since: float) -> int | None:
        """The lease's fence, if it has won. A server that started after `young_since` is young."""
        grants = {vote: answer for vote, answer in self._answers.items() if type(answer) is int}
        if self._needed <= len(grants) < len(self._votes):
            grants = self._without_restarted(grants, young_since)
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
        return first._replace(since=self._bid.since or median_low(r.since for r in refusals))

    def undo(self) -> None:
        last = not self._bid.queue_for
        unrefused = [
            v for v in self._votes if v.asked and type(self._answers.get(v)) is not Refusal
        ]
        Poll(self._bid.name, unrefused, lambda vote: vote.undo(last), Vote.release_later)

    def _settled(self, answers: list[Any]) -> bool:
        grants = sum(type(answer) is int for answer in answers)
        return grants >= self._needed or len(answers) - grants > self._spare

    def _without_restarted(self, grants: dict[Vote, int], young_since: float) -> dict[Vote, int]:
        """A server that has restarted cannot outvote one that knows a holder from before."""
        name = self._bid.name
        started = {vote: vote.backend.server(name).started for vote in self._votes}
        latest = max(started[vote] for vote in grants)
        if latest < young_since:
            return grants
        if any(started[v] < latest - SAME_AGE for v in self._votes if v not in self._answers):
            self._answers = self.poll.everything()
        against = [vote for vote, answer in self._answers.items() if type(answer) is Refusal]
        granted = list(Poll(name, against, _oldest_grant).everything().values())
        oldest = min(granted, default=math.inf) if len(granted) == len(against) else young_since
        return {v: fence for v, fence in grants.items() if started[v] < max(oldest, young_since)}


def _oldest_grant(vote: Vote) -> float:
    """When, on our clock, the member granted the name to the oldest of its holders."""
    asked, records = now(), vote.backend.read(vote.bid.name).values()
    ages = [r.now - entry.since for r in records for entry in r.entries if entry.holds]
    return asked - max(ages, default=-math.inf) / SECOND
