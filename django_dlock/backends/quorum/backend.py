"""A lock that is held when enough independent stores say so."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from django_dlock.backends.base import TIMEOUT, Alias, Backend
from django_dlock.backends.quorum import questions
from django_dlock.backends.quorum.election import Election, refuse_twins, twins
from django_dlock.backends.quorum.member import BidTrack, Member, Track, Trail
from django_dlock.backends.quorum.poll import Poll
from django_dlock.backends.quorum.records import merge
from django_dlock.backends.rules import Answer, Bid, Record
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Blocking, Flow
from django_dlock.runtime.process import Workers, now

T = TypeVar("T")

#: For event loops. A thread asks the members itself.
THREADS = 6


class QuorumBackend(Backend):
    option_types: ClassVar = {"members": (list, tuple)}

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        names = alias.options.get("members", ())
        if len(names) < 2 or not all(isinstance(name, str) for name in names):
            raise alias.refuse('"members" must name at least two other DLOCK aliases.')
        backends = [alias.sibling(name) for name in names]
        self.stores = [store for backend in backends for store in backend.stores]
        if len(set(self.stores)) < len(self.stores):
            raise twins(alias)
        self._members = [Member(backend) for backend in backends]
        self._majority = len(backends) // 2 + 1
        self._executor = Workers(THREADS, "dlock-quorum")
        self._last_failure = (-math.inf, "")

    def acquire(self, bid: Bid) -> Flow[Answer]:
        return self._aside(self._acquire, bid)

    def release(self, bid: Bid) -> Flow[bool]:
        return self._aside(self._release, bid)

    def renew(self, bids: list[Bid]) -> Flow[list[bool | None]]:
        return self._aside(self._renew, bids)

    def transfer(self, bid: Bid, heir: Bid) -> Flow[bool]:
        return self._aside(self._transfer, bid, heir)

    def revoke(self, bid: Bid) -> Flow[bool]:
        return self._aside(self._revoke, bid)

    def read(self, name: str | None = None) -> Flow[dict[str, Record]]:
        return self._aside(self._read, name)

    def sweep(self) -> Flow[None]:
        yield from ()  # Each member is swept as an alias of its own.

    def check(self) -> Flow[None]:
        for member in self._members:
            yield from member.backend.check()
        refuse_twins(self.alias, self._members, "check")

    def rings(self) -> bool:
        return sum(member.backend.rings() for member in self._members) >= self._majority

    def tend(self) -> None:
        for member in self._members:
            member.tend()

    def _needed(self, bid: Bid) -> int:
        """So many that any `limit + 1` holders would have a member in common."""
        limit = bid.limit or 1
        return len(self._members) * limit // (limit + 1) + 1

    def _trail(self, bid: Bid) -> Trail:
        if bid.notes is None:
            bid.notes = Trail(self._members, bid)
        trail: Trail = bid.notes
        return trail

    def _acquire(self, bid: Bid) -> Answer:
        needed = self._needed(bid)
        election = Election(bid, list(self._trail(bid).tracks.values()), needed)
        fence = election.fence(now() - max(bid.ttl, self.alias.ttl))
        try:
            refuse_twins(self.alias, self._members, bid.name)
            for member in self._members:
                if member.misconfigured:
                    raise member.misconfigured.with_traceback(None)
        except Exception:
            self._withdraw(bid)
            raise
        if fence:
            return fence
        election.undo()
        if refusal := election.refusal():
            return refusal
        raise self._no_quorum(election.poll, needed)

    def _withdraw(self, bid: Bid) -> tuple[Poll[BidTrack], int]:
        """Send the release to the members that may know the bid. Say how many those are."""
        trail = self._trail(bid)
        trail.withdrawn = True
        # A bid that no member has seen from here was made elsewhere, and any may know it.
        tracks = [t for t in trail.tracks.values() if t.involved] or list(trail.tracks.values())
        return Poll(partial(questions.release, bid), BidTrack.owe_release).ask(tracks), len(tracks)

    def _release(self, bid: Bid) -> bool:
        (poll, asked), needed = self._withdraw(bid), self._needed(bid)
        answers = poll.until(lambda held: sum(held) >= needed, min(self._majority, asked))
        silent = asked - len(answers)
        if silent >= self._majority:
            raise self._no_quorum(poll, self._majority)
        return bool(sum(answers.values()) + silent >= needed)

    def _renew(self, bids: list[Bid]) -> list[bool | None]:
        def verdicts(answers: list[list[bool | None]]) -> list[bool | None]:
            return [self._verdict(bid, [each[i] for each in answers]) for i, bid in enumerate(bids)]

        trails = [self._trail(bid) for bid in bids]
        for bid, trail in zip(bids, trails, strict=True):
            for track in trail.tracks.values():
                track.copy.ttl = bid.ttl
        tracks = [Track(member) for member in self._members]
        poll = Poll(partial(questions.renew, trails)).ask(tracks)
        answers = poll.until(lambda answers: None not in verdicts(answers), self._majority)
        renewed = verdicts(list(answers.values()))
        # A lease that every member has outlives the loss of any of them.
        alive = {i: (bids[i], trails[i]) for i, each in enumerate(renewed) if each is not False}
        doubtful = [track for track in tracks if False in answers.get(track, [False])]
        mending = Poll(partial(questions.mend, alive)).ask(doubtful)
        if None not in renewed:
            return renewed
        mended = verdicts(list({**answers, **mending.everything()}.values()))
        return [False if was is False else mended[i] or None for i, was in enumerate(renewed)]

    def _transfer(self, bid: Bid, heir: Bid) -> bool:
        trail, successors = self._trail(bid), self._trail(heir).tracks
        trail.withdrawn = heir is not bid

        def question(track: BidTrack) -> Flow[bool]:
            track.copy.fence = bid.fence
            return track.backend.transfer(track.copy, successors[track.member].copy)

        poll = Poll(question).ask(trail.tracks.values())
        for member, successor in successors.items():
            successor.involved, successor.pending = True, trail.tracks[member].pending
        return self._agreed(bid, poll)

    def _revoke(self, bid: Bid) -> bool:
        poll: Poll[BidTrack] = Poll(lambda track: track.backend.revoke(track.copy))
        return self._agreed(bid, poll.ask(self._trail(bid).tracks.values()))

    def _read(self, name: str | None) -> dict[str, Record]:
        poll: Poll[Track] = Poll(lambda track: track.backend.read(name))
        answers = poll.ask(map(Track, self._members)).everything(self._majority)
        if len(answers) < self._majority:
            raise self._no_quorum(poll, self._majority)
        # A member that is silent may be one of a holder's majority.
        return merge(answers.values(), self._majority - (len(self._members) - len(answers)))

    def _verdict(self, bid: Bid, votes: list[bool | None]) -> bool | None:
        needed = self._needed(bid)
        if votes.count(True) >= needed:
            return True
        return False if votes.count(False) > len(self._members) - needed else None

    def _agreed(self, bid: Bid, poll: Poll[BidTrack]) -> bool:
        needed = self._needed(bid)
        answers = poll.until(lambda votes: self._verdict(bid, votes) is not None, needed)
        verdict = self._verdict(bid, list(answers.values()))
        if verdict is None:
            raise self._no_quorum(poll, needed)
        return verdict

    def _aside(self, operation: Callable[..., T], *args: Any) -> Flow[T]:
        result: T = yield Blocking(self._executor, self._unless_down, now(), operation, args)
        return result

    def _unless_down(self, asked: float, operation: Callable[..., T], args: Any) -> T:
        when, reason = self._last_failure
        if when > asked and now() - asked > TIMEOUT / 2:
            raise LockUnavailable(reason)  # It has queued behind calls that timed out.
        return operation(*args)

    def _no_quorum(self, poll: Poll[Any], needed: int) -> LockUnavailable:
        reason = (
            f"The quorum {self.alias.name!r} needs {needed} of its {len(self._members)} members "
            f"to agree. {poll.problems()}"
        ).strip()
        self._last_failure = now(), reason
        return LockUnavailable(reason)
