"""The grant rules and the stored form of a record. redis/rules.lua is their twin.

A name's record is a list of entries in arrival order, holders and waiters alike. An entry is
*admitted* when it can hold together with every entry before it, and an admitted waiter becomes a
holder the next time it asks. Locks, semaphores and readers differ only in what "together" means.

Waiters are leased like holders, so the dead expire side by side, not one after another.
All times are microseconds on the store's clock.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django_dlock.errors import LockUnavailable
from django_dlock.runtime.waiting import Bell

FORMAT = 1
SECOND = 1_000_000

#: How long a silent waiter keeps its place.
PATIENCE = 2_500_000
#: A waiter that asked this recently is not written again, which keeps polling read-only.
FRESH = 700_000

WAITING, OFFERED, HELD, REVOKED = "W", "O", "H", "R"
UNLIMITED = 0
NO_INBOX = "-"


class Bid(Bell):
    """One acquisition's request for one name. It rings when the request is worth repeating."""

    def __init__(
        self,
        name: str,
        token: str,
        ttl: float = 0,
        holder: str = "",
        shared: bool = False,
        limit: int = 1,
    ) -> None:
        self.rung, self.wake = False, None
        self.name = name
        self.token = token
        self.ttl = ttl
        self.holder = holder
        self.shared = shared
        self.limit = limit
        #: Whether a refused bid stays in the queue.
        self.queue = False
        #: When the store first saw the bid. It keeps its place by this if it has to join again.
        self.since = 0
        #: The process to tell when its turn comes.
        self.inbox = NO_INBOX
        #: When, on our clock, it stood at which position. It paces polling.
        self.progress = (0.0, -1)
        #: Its fence, once granted. A store that lets it go gives out only higher ones afterwards.
        self.fence = 0
        #: For the backend's own use.
        self.notes: Any = None

    @property
    def exclusive(self) -> bool:
        return self.limit == 1 and not self.shared


class Refusal(NamedTuple):
    since: int
    #: Until the first entry in the way expires. Expiry wakes nobody.
    expires_in: int
    #: How many entries are in the way.
    ahead: int
    #: The description of the first of them.
    holder: str


#: The fence, if the bid was granted.
Answer = int | Refusal


@dataclass(slots=True)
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
    inbox: str
    holder: str

    @classmethod
    def of(cls, bid: Bid, state: str, expires: int = 0, since: int = 0) -> "Entry":
        terms = bid.shared, bid.limit, micros(bid.ttl), bid.inbox, bid.holder
        return cls(bid.token, state, expires, since, 0, *terms)

    @classmethod
    def parse(cls, line: str) -> "Entry":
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


def micros(seconds: float) -> int:
    return int(seconds * SECOND)


def parse_entries(version: int, text: str) -> list[Entry]:
    if version != FORMAT:
        message = f"A lock is stored in format {version}, which needs a newer django_dlock."
        raise LockUnavailable(message)
    return [Entry.parse(line) for line in text.splitlines()]


@dataclass(slots=True)
class Record:
    """The entries of one name at the moment `now`."""

    now: int
    #: The highest fence given out.
    fence: int = 0
    entries: list[Entry] = field(default_factory=list)
    #: Waiters that have just been admitted and have to be told.
    offers: list[Entry] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.entries = [entry for entry in self.entries if entry.expires > self.now]

    @property
    def expires(self) -> int:
        """When the record can go: nobody is left, and the clock has overtaken its fence."""
        return max([self.fence, *(entry.expires for entry in self.entries)])

    def acquire(self, bid: Bid) -> Answer:
        mine = self._find(bid.token)
        if mine is None or not mine.holds:
            mine = self._enqueue(bid, mine)
            if self.entries.index(mine) < self._admitted():
                mine.state = HELD
        if mine.state == HELD:
            if not mine.fence:  # Also a holder whose row MySQL inserted before it could draw one.
                mine.since = self.now
                mine.fence = self.fence = max(self.now, self.fence + 1)
            mine.expires = self.now + micros(bid.ttl)
            self._offer()
            return mine.fence
        first_expiry = min(entry.expires for entry in self.entries[: self._admitted()])
        ahead, holder = self.entries.index(mine), self.entries[0].holder
        if not bid.queue and not mine.holds:
            self.entries.remove(mine)
        self._offer()
        return Refusal(mine.since, first_expiry - self.now, ahead, holder)

    def release(self, bid: Bid) -> bool:
        mine = self._find(bid.token)
        if mine:
            self.entries.remove(mine)
            self.fence = max(self.fence, bid.fence)
        self._offer()
        return mine is not None and mine.holds

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        held = {entry.token: entry for entry in self.entries if entry.state == HELD}
        for bid in bids:
            if bid.token in held:
                held[bid.token].expires = self.now + micros(bid.ttl)
        return [bid.token in held for bid in bids]

    def transfer(self, bid: Bid, heir: Bid) -> bool:
        mine = self._find(bid.token) or self._find(heir.token)
        if mine is None or mine.state != HELD:
            return False
        mine.token, mine.holder, mine.ttl = heir.token, heir.holder, micros(heir.ttl)
        mine.expires = self.now + mine.ttl
        self.fence = max(self.fence, bid.fence)
        return True

    def revoke(self, bid: Bid) -> bool:
        mine = self._find(bid.token)
        if mine is None or not mine.holds:
            return False
        mine.state = REVOKED
        return True

    def _find(self, token: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.token == token), None)

    def _enqueue(self, bid: Bid, mine: Entry | None) -> Entry:
        if mine and bid.since in (0, mine.since):
            mine.state, mine.inbox = WAITING, bid.inbox
            if mine.expires < self.now + PATIENCE - FRESH:
                mine.expires = self.now + PATIENCE
            return mine
        if mine:
            self.entries.remove(mine)
        mine = Entry.of(bid, WAITING, self.now + PATIENCE, bid.since or self.now)
        place = len(self.entries)
        while bid.since and place:
            before = self.entries[place - 1]
            if before.holds or before.since <= bid.since:
                break
            place -= 1
        self.entries.insert(place, mine)
        return mine

    def _admitted(self) -> int:
        """How many entries, counted from the front, can hold together."""
        room = len(self.entries)
        for count, entry in enumerate(self.entries):
            if entry.limit != UNLIMITED:
                room = min(room, entry.limit)
            if count >= room or entry.shared != self.entries[0].shared:
                return count
        return len(self.entries)

    def _offer(self) -> None:
        for entry in self.entries[: self._admitted()]:
            if entry.state == WAITING:
                entry.state = OFFERED
                self.offers.append(entry)
