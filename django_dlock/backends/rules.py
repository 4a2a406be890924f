"""The grant rules. redis/rules.lua is their twin, and a test holds both to one model.

A name's record is a list of entries in arrival order, holders and waiters alike. An entry is
*admitted* when it can hold together with every entry before it, and an admitted waiter becomes a
holder the next time it asks. Locks, semaphores and readers differ only in what "together" means.

Waiters expire as holders do, so the dead go side by side, not one after another.
Stored times are microseconds on the store's clock.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django_dlock.errors import LockUnavailable

SECOND = 1_000_000
#: For how many seconds a silent waiter keeps its place.
WAITER_TTL = 2.5
#: A waiter's expiry moves only by this much or more, which keeps polling read-only.
LEAST_EXTENSION = 700_000
#: A refusal counts no more waiters than this, so a long queue costs no more than a short one.
MOST_AHEAD = 50

#: An offered entry is a waiter that has been told that it is admitted.
WAITING, OFFERED, HELD, REVOKED = "W", "O", "H", "R"
UNLIMITED = 0
NO_INBOX = "-"


@dataclass(eq=False)
class Bid:
    """One acquisition's request for one name."""

    name: str
    #: Drawn at random. Whoever knows it owns the entry.
    token: str
    ttl: float = 0
    #: Who is asking, in words for operators.
    holder: str = ""
    shared: bool = False
    limit: int = 1
    #: Its fence, once granted. A store that lets it go gives out only higher ones afterwards.
    fence: int = 0
    #: For how many seconds it stays in the queue if it is refused. With 0 it leaves.
    queue_for: float = 0
    #: When the store first saw it. It keeps its place by this if it has to join again.
    since: int = 0
    #: The backend's own note of when the store last confirmed it.
    proof: Any = field(default=None, init=False, repr=False)

    def successor(self, token: str, ttl: float, holder: str) -> Bid:
        """A bid to transfer this one's place to."""
        return Bid(self.name, token, ttl, holder, self.shared, self.limit, self.fence)


class Refusal(NamedTuple):
    since: int
    #: Until the first admitted entry expires, which wakes nobody.
    expires_in: int
    #: How many waiters have to be admitted first.
    ahead: int
    #: The description of the first entry.
    holder: str
    #: What is left of a grace period. Until it ends, the name is neither free nor busy.
    grace: int = 0


#: The fence, if the bid was granted.
Answer = int | Refusal


@dataclass(slots=True, eq=False)
class Entry:
    token: str
    state: str
    expires: int
    #: A waiter's arrival, or a holder's grant.
    since: int
    fence: int
    shared: bool
    limit: int
    ttl: int
    #: The address of the process to tell when it is admitted.
    inbox: str
    holder: str

    @classmethod
    def of(cls, bid: Bid, state: str, inbox: str) -> Entry:
        ttl = micros(bid.ttl)
        return cls(bid.token, state, 0, 0, 0, bid.shared, bid.limit, ttl, inbox, bid.holder)

    @classmethod
    def parse(cls, line: str) -> Entry:
        token, state, expires, since, fence, shared, limit, ttl, inbox, holder = line.split(" ", 9)
        times = int(expires), int(since), int(fence)
        return cls(token, state, *times, shared == "1", int(limit), int(ttl), inbox, holder)

    def __str__(self) -> str:
        return (
            f"{self.token} {self.state} {self.expires} {self.since} {self.fence} "
            f"{self.shared:d} {self.limit} {self.ttl} {self.inbox} {self.holder}\n"
        )

    @property
    def holds(self) -> bool:
        return self.state in (HELD, REVOKED)


def is_exclusive(request: Bid | Entry) -> bool:
    return request.limit == 1 and not request.shared


def _can_share(entry: Entry, bid: Bid) -> bool:
    return entry.shared == bid.shared and 1 not in (entry.limit, bid.limit)


def micros(seconds: float) -> int:
    return int(seconds * SECOND)


def parse_entries(version: int, lines: str) -> list[Entry]:
    if version != 1:
        message = f"A lock is stored in format {version}, which needs a newer django_dlock."
        raise LockUnavailable(message)
    return [Entry.parse(line) for line in lines.splitlines()]


@dataclass(slots=True)
class Record:
    """The live entries of one name at the moment `now`. The rules change them in place."""

    now: int
    #: The highest fence given out.
    fence: int = 0
    entries: list[Entry] = field(default_factory=list)
    #: What is left of the store's grace period.
    grace: int = 0
    #: The holders that it was given, but whose time has run out.
    dead: list[Entry] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = self.entries
        self.entries = [entry for entry in given if entry.expires > self.now]
        gone = given if len(given) > len(self.entries) else ()
        self.dead = [entry for entry in gone if entry.holds and entry.expires <= self.now]

    @property
    def expires(self) -> int:
        """When the record can go: nobody is left, and the clock has overtaken its fence."""
        return max([self.fence, *(entry.expires for entry in self.entries)])

    def acquire(self, bid: Bid, inbox: str = NO_INBOX) -> Answer:
        mine = self.find(bid.token)
        if mine is None or not mine.holds:
            mine = self._enqueue(bid, mine, inbox)
        admitted, place = self.admitted(), self.entries.index(mine)
        may_hold = place < len(admitted) and not self.grace
        if may_hold and not mine.holds:
            mine.state, mine.fence = HELD, 0
        if may_hold and mine.state == HELD:
            if not mine.fence:
                mine.since = self.now
                mine.fence = self.fence = max(self.now, self.fence + 1)
            mine.expires = self.now + micros(bid.ttl)
            return mine.fence
        if not (bid.queue_for or mine.holds):
            self.entries.remove(mine)
        return Refusal(
            since=mine.since,
            expires_in=min(entry.expires for entry in admitted) - self.now,
            ahead=min(max(place - len(admitted), 0), MOST_AHEAD),
            holder=admitted[0].holder,
            grace=self.grace,
        )

    def reclaim(self, bid: Bid) -> bool:
        """Put a forgotten holder back. An old copy of the record may have earlier holders.

        Of two that cannot hold together, the one with the lower fence had gone before the other
        came. Which holders of a semaphore have gone is unknown, so it may be overfull for a while.
        """
        old = self.find(bid.token)
        if old and old.holds:
            return self.renew(bid)
        rivals = [entry for entry in self.entries if entry.holds and not _can_share(entry, bid)]
        if not self.grace or any(entry.fence > bid.fence for entry in rivals):
            return False
        mine = old or Entry.of(bid, HELD, NO_INBOX)
        mine.state, mine.expires = HELD, self.now + micros(bid.ttl)
        mine.since = mine.fence = bid.fence
        self.entries = [mine, *(entry for entry in self.entries if entry not in (mine, *rivals))]
        self.fence = max(self.fence, bid.fence)
        return True

    def release(self, bid: Bid) -> bool:
        mine = self.find(bid.token)
        if mine:
            self.entries.remove(mine)
            self.fence = max(self.fence, bid.fence)
        return mine is not None and mine.holds

    def renew(self, bid: Bid) -> bool:
        return self._extend(self.find(bid.token), bid.ttl)

    def transfer(self, bid: Bid, successor: Bid) -> bool:
        mine = self.find(bid.token) or self.find(successor.token)
        if mine is None or not self._extend(mine, successor.ttl):
            return False
        mine.token, mine.holder, mine.ttl = successor.token, successor.holder, micros(successor.ttl)
        self.fence = max(self.fence, bid.fence)
        return True

    def revoke(self, bid: Bid) -> bool:
        mine = self.find(bid.token)
        if mine is None or not mine.holds:
            return False
        mine.state = REVOKED
        return True

    def offer(self) -> list[Entry]:
        """After a change: the admitted waiters that have not been told yet."""
        untold = [entry for entry in self.admitted() if entry.state == WAITING]
        for entry in untold:
            entry.state = OFFERED
        return untold

    def admitted(self) -> list[Entry]:
        """The entries at the front that can hold together."""
        room = len(self.entries)
        for count, entry in enumerate(self.entries):
            if entry.limit != UNLIMITED:
                room = min(room, entry.limit)
            if count >= room or entry.shared != self.entries[0].shared:
                return self.entries[:count]
        return self.entries.copy()

    def find(self, token: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.token == token), None)

    def _extend(self, entry: Entry | None, ttl: float) -> bool:
        if entry is None or entry.state != HELD:
            return False
        entry.expires = self.now + micros(ttl)
        return True

    def _enqueue(self, bid: Bid, mine: Entry | None, inbox: str) -> Entry:
        if mine is None or bid.since not in (0, mine.since):
            self.entries = [entry for entry in self.entries if entry is not mine]
            mine = mine or Entry.of(bid, WAITING, inbox)
            # Later than everyone, even on a clock that counts only milliseconds.
            last = self.entries[-1].since if self.entries else 0
            mine.since = bid.since or max(self.now, last + 1)
            # It goes behind the holders, and behind all who came before it.
            before = [n for n, e in enumerate(self.entries, 1) if e.holds or e.since <= mine.since]
            self.entries.insert(max(before, default=0), mine)
        mine.state = WAITING
        expires = self.now + max(micros(bid.queue_for), 1)
        if mine.expires <= self.now or expires - mine.expires >= LEAST_EXTENSION:
            mine.expires = expires
        return mine
