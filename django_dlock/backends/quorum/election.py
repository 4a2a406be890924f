"""One attempt to get a bid granted by enough members."""

import math
from functools import partial
from statistics import median_low
from typing import Any

from django_dlock.backends.base import Alias
from django_dlock.backends.quorum import questions
from django_dlock.backends.quorum.member import BidTrack, Member, Track
from django_dlock.backends.quorum.poll import Poll
from django_dlock.backends.rules import SECOND, Answer, Bid, Refusal
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import now

#: Servers that say that they started this close together are taken to be of one age.
SAME_AGE = 3.0


def refuse_twins(alias: Alias, members: list[Member], name: str) -> None:
    """Two host names for one server show only once it has answered."""
    known = [run_id for member in members if (run_id := member.backend.server(name).run_id)]
    if len(set(known)) < len(known):
        raise twins(alias)


def twins(alias: Alias) -> Exception:
    return alias.refuse(
        f"two of the members {list(alias.options['members'])!r} are one store, which would vote "
        "twice and fail as one. Give each member a server of its own."
    )


class Election:
    def __init__(self, bid: Bid, tracks: list[BidTrack], needed: int) -> None:
        self._bid = bid
        self._tracks = tracks
        self._needed = needed
        self._spare = len(tracks) - needed
        self.poll = poll = Poll(partial(questions.acquire, bid))
        # A member that is behind is spared new bids, or its backlog would grow without end.
        poll.reserve = [track for track in tracks if track.member.behind or track.spoilt]
        poll.ask([t for t in tracks if t not in poll.reserve] if poll.reserve else tracks)
        self._answers: dict[BidTrack, Answer] = poll.until(self._settled, needed)

    def fence(self, young_since: float) -> int | None:
        """The lease's fence, if it has won. A server that started after `young_since` is young."""
        grants = {t: answer for t, answer in self._answers.items() if type(answer) is int}
        if self._needed <= len(grants) < len(self._tracks):
            grants = self._without_the_forgetful(grants, young_since)
        if len(grants) < self._needed:
            return None
        # The next holder meets at least one of these members, whose next fence has to be higher.
        # A release tells it ours, and expiry takes so long that only a clock far behind needs more.
        fence, bid = max(grants.values()), self._bid
        floor = fence - bid.ttl * SECOND / 2 if bid.exclusive else fence
        lagging = [track for track, own in grants.items() if own < floor]
        missing = self._needed - len(grants) + len(lagging)
        if missing > 0:
            poll = Poll(partial(questions.raise_fence, fence)).ask(lagging)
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
        last, skipped = not self._bid.queue, self.poll.reserve
        unrefused = [
            track
            for track in self._tracks
            if track not in skipped and type(self._answers.get(track)) is not Refusal
        ]
        Poll(partial(questions.undo, last), BidTrack.owe_release).ask(unrefused)
        if last:  # The others have learnt from the bid itself that it leaves the queue.
            queued = [track for track in skipped if track.involved]
            Poll(partial(questions.release, self._bid), BidTrack.owe_release).ask(queued)

    def _settled(self, answers: list[Any]) -> bool:
        grants = sum(type(answer) is int for answer in answers)
        return grants >= self._needed or len(answers) - grants > self._spare

    def _without_the_forgetful(
        self, grants: dict[BidTrack, int], young_since: float
    ) -> dict[BidTrack, int]:
        """A server that has restarted cannot outvote one that knows a holder from before."""
        name = self._bid.name
        started = {track: track.backend.server(name).started for track in self._tracks}
        latest = max(started[track] for track in grants)
        if latest < young_since:
            return grants
        if any(started[t] < latest - SAME_AGE for t in self._tracks if t not in self._answers):
            self._answers = self.poll.everything()
        dissenters = [Track(t.member) for t, each in self._answers.items() if type(each) is Refusal]
        poll = Poll(partial(_oldest_grant, name)).ask(dissenters)
        granted = list(poll.everything().values())
        oldest = min(granted, default=math.inf) if len(granted) == len(dissenters) else young_since
        return {t: fence for t, fence in grants.items() if started[t] < max(oldest, young_since)}


def _oldest_grant(name: str, track: Track) -> Flow[float]:
    """When, on our clock, the member granted the name to the oldest of its holders."""
    asked = now()
    records = (yield from track.backend.read(name)).values()
    ages = [r.now - entry.since for r in records for entry in r.entries if entry.holds]
    return asked - max(ages, default=-math.inf) / SECOND
