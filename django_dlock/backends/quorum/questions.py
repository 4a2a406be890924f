"""What a quorum asks one member about a bid. Each runs when the member's turn has come."""

from django_dlock.backends.quorum.member import BidTrack, Track, Trail
from django_dlock.backends.rules import Answer, Bid, Refusal
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Flow

#: A bid's `since` that puts it in front of every waiter.
FIRST = 1


def acquire(bid: Bid, track: BidTrack) -> Flow[Answer]:
    copy, track.backend.used = track.copy, True
    copy.queue, copy.since = bid.queue, bid.since
    return _abstain(bid) if track.spoilt else track.backend.acquire(copy)


def _abstain(bid: Bid) -> Flow[Answer]:
    yield from ()
    raise LockUnavailable("A member has left a release unanswered.", bid.name)


def release(bid: Bid, track: BidTrack) -> Flow[bool]:
    track.copy.fence = bid.fence
    return track.backend.release(track.copy)


def renew(trails: list[Trail], track: Track) -> Flow[list[bool | None]]:
    return track.backend.renew([trail.tracks[track.member].copy for trail in trails])


def undo(last: bool, track: BidTrack) -> Flow[None]:
    """Give back a failed attempt's grant. An unclear one can stay while the bid is repeated."""
    if type(track.answer) is int or (last and type(track.answer) is not Refusal):
        yield from track.backend.release(track.copy)


def raise_fence(fence: int, track: BidTrack) -> Flow[bool]:
    """A holder that passes its place to itself leaves its fence on record."""
    track.copy.fence = fence
    return track.backend.transfer(track.copy, track.copy)


def mend(leases: dict[int, tuple[Bid, Trail]], track: Track) -> Flow[list[bool | None]]:
    """After `renew`, give the member the valid leases that it lacks, and correct its votes."""
    if isinstance(track.answer, Exception):
        raise LockUnavailable(str(track.answer))
    votes: list[bool | None] = list(track.answer)
    for index, (bid, trail) in leases.items():
        if votes[index] is False:
            votes[index] = yield from _spread(bid, trail, trail.tracks[track.member])
    return votes


def _spread(bid: Bid, trail: Trail, track: BidTrack) -> Flow[bool]:
    track.involved, copy = True, track.copy
    if track.spoilt or trail.withdrawn or (track.pending and not track.pending.done()):
        return False
    copy.queue, copy.since = False, FIRST
    granted = type((yield from track.backend.acquire(copy))) is int
    held = granted and (yield from raise_fence(bid.fence, track))
    if trail.withdrawn:  # Its holder's thread has let go meanwhile, and may have overtaken us.
        yield from track.backend.release(copy)
    return held
