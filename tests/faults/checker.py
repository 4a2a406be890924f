"""Finding broken promises in a history."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from operator import attrgetter

TTL = 1.5
#: The ttl of the names that begin with "lasting". Only such a lease can outlast a grace period.
LASTING_TTL = 6.0
WAITERS_PLACE = 2.5

#: How the clients write under a name, which ends in one of these. The last two have no argument.
STYLES = ("atomic", "transaction", "autocommit")


def style_of(name):
    return name.rpartition(":")[2]


def ttl_of(name):
    return LASTING_TTL if "lasting" in name else TTL


def free_after(name):
    """A name is free this long after its last user: a dead holder's ttl, a dead waiter's place."""
    return ttl_of(name) + WAITERS_PLACE


def violations(history):
    """Descriptions of what went wrong, by kind."""
    found = {
        "overlap": [f"{a} and {b}" for a, b in overlaps(history)],
        "fence": [f"{a} came before {b}" for a, b in _fences_gone_back(history)],
        "lost update": [f"{lost} on {name}" for name, lost in lost_updates(history).items()],
        "stuck": [str(attempt) for attempt in _refused_by_nobody(history)],
        "leftovers": [f"{history.leftovers} records"] if history.leftovers else [],
        "crash": history.crashes,
    }
    return {kind: cases for kind, cases in found.items() if cases}


def overlaps(history):
    for leases in _leases(history):
        valid = []
        for lease in leases:
            valid = [each for each in valid if each.valid_until > lease.valid_from]
            yield from ((each, lease) for each in valid)
            valid.append(lease)


def lost_updates(history):
    return {name: made - kept for name, (made, kept) in history.tallies.items() if made != kept}


def _by_name(attempts):
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.name].append(attempt)
    return groups.values()


def _leases(history):
    valid = [attempt for attempt in history.attempts if attempt.valid_from <= attempt.valid_until]
    return _by_name(sorted(valid, key=attrgetter("valid_from")))


def _during(attempt, fault):
    return attempt.asked < fault.ended and fault.began < max(attempt.ended, attempt.valid_until)


def _fences_gone_back(history):
    for first, *later in _leases(history):
        highest = first
        for lease in later:
            if lease.fence > highest.fence:
                highest = lease
            else:
                yield highest, lease


def _refused_by_nobody(history):
    for attempts in _by_name(history.attempts):
        uses = sorted(filter(None, (_use(attempt, history.faults) for attempt in attempts)))
        starts = [start for start, _end in uses]
        slack = free_after(attempts[0].name)
        latest = [-slack, *accumulate((end for _start, end in uses), max)]
        for attempt in attempts:
            last_use = latest[bisect_right(starts, attempt.ended)]
            if attempt.outcome == "busy" and attempt.ended > last_use + slack:
                yield attempt


def _use(attempt, faults):
    """When an attempt had the name, or may have had it unawares because of a fault."""
    ends = [f.ended for f in faults if f.client in (None, attempt.client) and _during(attempt, f)]
    if ends or attempt.outcome in ("unavailable", "database error", "killed"):
        return attempt.asked, max([*ends, attempt.ended])
    return (attempt.asked, attempt.ended) if attempt.fence else None
