"""A lock that is held when enough independent stores say so."""

import atexit
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

from django_dlock.backends.base import Alias, Backend
from django_dlock.backends.quorum.election import Election
from django_dlock.backends.quorum.member import Member, Vote, renew
from django_dlock.backends.quorum.poll import Poll
from django_dlock.backends.quorum.records import Deaths, merge
from django_dlock.backends.rules import Answer, Bid, Record, Refusal
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now, per_process

#: No lock has this name, so a question about many names queues behind no bid.
MANY = ""

_members: Callable[[], WeakSet[Member]] = per_process(WeakSet)


class QuorumBackend(Backend):
    option_types: ClassVar = {"members": (list, tuple)}

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        names = alias.options.get("members", ())
        if len(names) < 2 or not all(isinstance(name, str) for name in names):
            raise alias.refuse('"members" must name at least two other DLOCK aliases.')
        backends = [alias.sibling(name) for name in names]
        self.parts = [part for backend in backends for part in (backend, *backend.parts)]
        self.stores = [store for backend in backends for store in backend.stores]
        self.databases = [database for backend in backends for database in backend.databases]
        self._refuse_repeats(self.stores)
        self.forgets = any(backend.forgets for backend in backends)
        self._members = [Member(backend) for backend in backends]
        self._majority = len(backends) // 2 + 1
        self._votes: WeakKeyDictionary[Bid, list[Vote]] = WeakKeyDictionary()
        _members().update(self._members)
        deaths = Deaths(self._majority, self.found_dead)
        for backend in backends:
            backend.found_dead = partial(deaths.count, backend.alias.name)

    def acquire(self, bid: Bid) -> Answer:
        needed = self._needed(bid)
        election = Election(bid, self._votes_on(bid), needed)
        fence = election.fence()
        try:
            self._refuse_unsound_members(bid.name)
        except Exception:
            self._withdraw(bid)
            raise
        if fence:
            return fence
        election.undo()
        if refusal := election.refusal():
            return refusal
        raise self._no_quorum(election.poll, needed)

    def release(self, bid: Bid) -> bool:
        (poll, asked), needed = self._withdraw(bid), self._needed(bid)
        answers = poll.until(lambda held: sum(held) >= needed, min(self._majority, asked))
        silent = asked - len(answers)
        if silent >= self._majority:
            raise self._no_quorum(poll, self._majority)
        return bool(sum(answers.values()) + silent >= needed)

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        votes: dict[Member, list[Vote]] = {member: [] for member in self._members}
        for bid in bids:
            for vote in self._votes_on(bid):
                vote.bid.ttl, vote.bid.fence = bid.ttl, bid.fence
                votes[vote.member].append(vote)
        poll = Poll(MANY, self._members, lambda member: renew(member, votes[member]))
        answers = {
            vote: answer
            for member, renewed in poll.everything(self._majority).items()
            for vote, answer in zip(votes[member], renewed, strict=True)
        }
        return [self._restore(bid, answers) for bid in bids]

    def transfer(self, bid: Bid, successor: Bid) -> bool:
        successors = dict(zip(self._votes_on(bid), self._votes_on(successor), strict=True))
        for vote, next_vote in successors.items():
            vote.withdrawn, next_vote.asked = vote is not next_vote, True
        poll = Poll(bid.name, successors, lambda vote: vote.transfer(bid.fence, successors[vote]))
        return self._agreed(bid, poll)

    def revoke(self, bid: Bid) -> bool:
        poll = Poll(bid.name, self._votes_on(bid), lambda vote: vote.backend.revoke(vote.bid))
        return self._agreed(bid, poll)

    def read(self, name: str | None = None) -> dict[str, Record]:
        poll = Poll(name or MANY, self._members, lambda member: member.backend.read(name))
        answers = poll.everything(self._majority)
        if len(answers) < self._majority:
            raise self._no_quorum(poll, self._majority)
        # A member that is silent may be one of a holder's majority.
        return merge(answers.values(), self._majority - (len(self._members) - len(answers)))

    def sure_until(self, bid: Bid) -> float:
        return sorted(vote.sure_until() for vote in self._votes_on(bid))[-self._needed(bid)]

    def sweep(self) -> None:
        """Each member is swept as an alias of its own."""

    def wakes_waiters(self) -> bool:
        return sum(member.backend.wakes_waiters() for member in self._members) >= self._majority

    def pause(self, refusal: Refusal, stalled: float) -> float:
        """If enough members wake the waiter, it does not poll for the others."""
        backends = [member.backend for member in self._members]
        waking = [backend for backend in backends if backend.wakes_waiters()]
        enough = len(waking) >= self._majority
        return min(backend.pause(refusal, stalled) for backend in (waking if enough else backends))

    def _needed(self, bid: Bid) -> int:
        """So many that any `limit + 1` holders would have a member in common."""
        limit = bid.limit or 1
        return len(self._members) * limit // (limit + 1) + 1

    def _votes_on(self, bid: Bid) -> list[Vote]:
        return self._votes.get(bid) or self._votes.setdefault(
            bid, [Vote(member, bid) for member in self._members]
        )

    def _withdraw(self, bid: Bid) -> tuple[Poll[Vote], int]:
        """Send the release to the members that may know the bid. Say how many those are."""
        votes = self._votes_on(bid)
        for vote in votes:
            vote.withdrawn = True
        # A bid that no member has seen from here was made elsewhere, and any may know it.
        votes = [vote for vote in votes if vote.asked] or votes
        return Poll(bid.name, votes, lambda v: v.release(bid.fence), Vote.release_later), len(votes)

    def _restore(self, bid: Bid, answers: dict[Vote, bool | None]) -> bool | None:
        """Judge a renewal. A lease that every member has outlives the loss of any of them."""
        votes = {vote: answers.get(vote) for vote in self._votes_on(bid)}
        verdict = self._verdict(bid, list(votes.values()))
        lacking = [vote for vote, answer in votes.items() if answer is False]
        # Without a verdict, a silent member may have forgotten the lease and let another win.
        sure_until = math.inf if verdict else self.sure_until(bid)
        if verdict is False or not lacking or now() > sure_until:
            return verdict
        for vote in lacking:
            vote.asked = True
        poll = Poll(bid.name, lacking, lambda vote: vote.restore(bid.fence))
        if verdict:
            return True
        restored = self._verdict(bid, list((votes | poll.everything()).values()))
        if now() < sure_until:
            return restored or None
        return False if restored else None

    def _verdict(self, bid: Bid, answers: list[bool | None]) -> bool | None:
        needed = self._needed(bid)
        if answers.count(True) >= needed:
            return True
        return False if answers.count(False) > len(self._members) - needed else None

    def _agreed(self, bid: Bid, poll: Poll[Vote]) -> bool:
        needed = self._needed(bid)
        answers = poll.until(lambda answers: self._verdict(bid, answers) is not None, needed)
        verdict = self._verdict(bid, list(answers.values()))
        if verdict is None:
            raise self._no_quorum(poll, needed)
        return verdict

    def _refuse_unsound_members(self, name: str) -> None:
        # Two host names for one server show only once it has answered.
        run_ids = [member.backend.server(name).run_id for member in self._members]
        self._refuse_repeats(list(filter(None, run_ids)))
        for member in self._members:
            if member.misconfigured:
                raise member.misconfigured.with_traceback(None)

    def _refuse_repeats(self, stores: list[Any]) -> None:
        if len(set(stores)) < len(stores):
            raise self.alias.refuse(
                f"two of the members {list(self.alias.options['members'])!r} are one store, which "
                "would vote twice and fail as one. Give each member a server of its own."
            )

    def _no_quorum(self, poll: Poll[Any], needed: int) -> LockUnavailable:
        reason = (
            f"The quorum {self.alias.name!r} needs {needed} of its {len(self._members)} members "
            f"to agree. {poll.problems()}"
        )
        return self._server.breaker.trip(LockUnavailable(reason.strip()))


@atexit.register
def _finish_releases() -> None:
    """A release returns before the slowest member has it."""
    while any(member.backlog and not member.stuck for member in list(_members())):
        time.sleep(0.005)
