"""The grace period: what keeps a store that has forgotten its locks from granting them again.

The store keeps a mark that says which run of which server made it. A mark that is missing or
foreign is replaced, and for GRACE seconds the store then grants only to holders that come back.
A holder relies on the store's last word for TRUST seconds, which is less. So by the time that
anyone else can be granted its name, it has either come back or stopped.
"""

from abc import abstractmethod
from collections.abc import Hashable
from math import inf
from weakref import WeakValueDictionary

from django_dlock.backends.base import Alias, Backend, grouped
from django_dlock.backends.proofs import LEFT, Mark, Proof, Pulse, Watch
from django_dlock.backends.rules import Answer, Bid
from django_dlock.backends.server import Server
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

#: How often a process with holders looks at the marks.
LOOK_INTERVAL = 0.5
TRUST = 2.0
#: It is longer by the age that our news of which server is the primary may have.
GRACE = TRUST + LOOK_INTERVAL


class ForgetfulBackend(Backend):
    """Adds the holders' side of the grace period to a store's own operations."""

    forgets = True

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self._watches: WeakValueDictionary[Hashable, Watch] = WeakValueDictionary()
        self._pulse = Pulse(stall=TRUST)

    @abstractmethod
    def _acquire(self, bid: Bid) -> Answer: ...

    @abstractmethod
    def _release(self, bid: Bid) -> bool: ...

    @abstractmethod
    def _renew(self, bids: list[Bid]) -> list[bool | None]: ...

    @abstractmethod
    def _transfer(self, bid: Bid, successor: Bid) -> bool: ...

    @abstractmethod
    def _reclaim(self, bids: list[Bid]) -> list[bool | None]:
        """Apply `Record.reclaim` to each."""

    @abstractmethod
    def _read_marks(self, names: list[str]) -> list[tuple[object, float] | None]:
        """For each name its mark and the seconds of grace that are left, or None for no answer."""

    def _mark_place(self, name: str) -> Hashable:
        """The names with one place are forgotten together."""
        return None

    def acquire(self, bid: Bid) -> Answer:
        sent = now()
        answer = self._acquire(bid)
        if type(answer) is int:
            self._prove(bid, sent)
        return answer

    def release(self, bid: Bid) -> bool:
        proof, bid.proof = bid.proof, LEFT
        return self._release(bid) or (self._comes_back(bid, proof) and self._release(bid))

    def transfer(self, bid: Bid, successor: Bid) -> bool:
        sent, proof = now(), bid.proof
        if successor is not bid:
            bid.proof = LEFT
        try:
            moved = self._transfer(bid, successor) or (
                self._comes_back(bid, proof) and self._transfer(bid, successor)
            )
        except BaseException:
            bid.proof = proof  # For the next attempt.
            raise
        if moved:
            self._prove(successor, sent)
        return moved

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        if not self.forgets:
            return self._renew(bids)
        proofs = {bid: self._watch(bid) for bid in bids}
        if unread := {p.watch for p in proofs.values() if p.watch and not p.watch.mark}:
            self._look_at(list(unread))
        sent = now()
        answers = dict(zip(bids, self._renew(bids), strict=True))
        missing = {b: proofs[b] for b in bids if answers[b] is False and b.proof is not LEFT}
        try:
            answers |= self._come_back(missing)
        finally:
            for bid in missing:
                if bid.proof is LEFT:  # Its release may have come first.
                    self.release_later(bid)
        for bid, answer in answers.items():
            if answer:
                self._confirm(bid, proofs[bid], sent)
            elif answer is False:
                proofs[bid].confirmed, proofs[bid].mark = -inf, None
        return list(answers.values())

    def reclaim(self, bid: Bid) -> bool:
        sent = now()
        if reclaimed := bool(self._reclaim([bid])[0]):
            self._prove(bid, sent)
        return reclaimed

    def grace_left(self, name: str) -> float:
        [reading] = self._read_marks([name]) if self.forgets else [(None, 0.0)]
        if reading is None:
            raise self.alias.unavailable("its mark could not be read")
        return reading[1]

    def sure_until(self, bid: Bid) -> float:
        return (bid.proof or LEFT).heard + TRUST if self.forgets else inf

    def confirmed_by(self, bid: Bid) -> str:
        """The `run_id` of the server that last confirmed a holder."""
        return (bid.proof or LEFT).run_id

    def tend(self, holding: bool) -> None:
        self._pulse.beat()

    def watched_servers(self) -> list[Server]:
        return list(self._watches_by_server())

    def look(self, server: Server) -> bool:
        return self._look_at(self._watches_by_server().get(server, []))

    def _watches_by_server(self) -> dict[Server, list[Watch]]:
        watches = [watch for each in self._watches.valuerefs() if (watch := each())]
        return grouped(watches, lambda watch: self.server(watch.name))

    def _look_at(self, watches: list[Watch]) -> bool:
        """Return whether a mark has changed, or has just stopped being read."""
        sent, news = now(), False
        try:
            readings = self._read_marks([watch.name for watch in watches]) if watches else []
        except LockUnavailable:
            readings = [None] * len(watches)
        for watch, reading in zip(watches, readings, strict=True):
            mark = watch.mark
            if reading is None:
                news |= watch.answers
            elif mark and mark.value == reading[0]:
                mark.seen = max(mark.seen, sent)
            else:
                watch.mark, news = Mark(reading[0], now(), sent), True
            watch.answers = reading is not None
        return news

    def _watch(self, bid: Bid) -> Proof:
        proof: Proof = bid.proof or Proof()
        if proof is LEFT:
            return Proof()
        bid.proof = proof
        if proof.watch is None:
            proof.watch = self._watches.setdefault(self._mark_place(bid.name), Watch(bid.name))
        return proof

    def _prove(self, bid: Bid, sent: float) -> None:
        if bid.proof is None or bid.proof is LEFT:
            server = self.server(bid.name)
            bid.proof = Proof(sent, server.run_id, server.flushes)
        else:
            self._confirm(bid, bid.proof, sent)

    def _confirm(self, bid: Bid, proof: Proof, sent: float) -> None:
        mark, server = proof.watch.mark if proof.watch else None, self.server(bid.name)
        proof.confirmed, proof.run_id, proof.flushes = sent, server.run_id, server.flushes
        proof.mark = mark if mark and mark.since <= sent else None

    def _comes_back(self, bid: Bid, proof: Proof | None) -> bool:
        return bool(proof and self._come_back({bid: proof}).get(bid))

    def _come_back(self, proofs: dict[Bid, Proof]) -> dict[Bid, bool | None]:
        bids = [bid for bid, proof in proofs.items() if self._may_come_back(bid, proof)]
        answers = dict(zip(bids, self._reclaim(bids), strict=True)) if bids else {}
        for bid in bids:  # The request may have been held up.
            if answers[bid] and not self._may_come_back(bid, proofs[bid]):
                answers[bid] = False
                self._release(bid)
        if any(answers.values()):
            self.alias.report("grace")
        return answers

    def _may_come_back(self, bid: Bid, proof: Proof) -> bool:
        """A holder that has been away for long may have missed an earlier grace period.

        The name may have had other holders since, whom the store has forgotten too. So it comes
        back only if we kept trying, and the server can account for the silence: it is a new run,
        or it has been busy with a single flush.
        """
        if not self.forgets:
            return False
        if now() < proof.heard + TRUST:
            return True
        server = self.server(bid.name)
        was_away = server.run_id != proof.run_id or server.flushes == proof.flushes + 1
        return was_away and self._pulse.steady_since() < proof.heard
