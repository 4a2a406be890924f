"""Finding broken promises in a history."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from operator import attrgetter

TTL = 1.5
#: A name is free this long after its last user: a dead holder's ttl and a dead waiter's place.
GRACE = TTL + 2.5


#: How the clients write under a name, which ends in one of these. The last two have no argument.
STYLES = ("atomic", "transaction", "autocommit")


def style_of(name):
    return name.rpartition(":")[2]


def violations(history):
    """Descriptions of what went wrong, by kind."""
    found = {
        "overlap": [f"{a} and {b}" for a, b in overlaps(history) if not _forgotten(a, history)],
        "fence": [f"{a} came before {b}" for a, b in _fences_gone_back(history)],
        "lost update": [
            f"{lost} on {name}"
            for name, lost in lost_updates(history).items()
            if not _lost_by_forgetting(name, history)
        ],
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


def _forgotten(lease, history):
    return any(fault.forgets and _during(lease, fault) for fault in history.faults)


def _lost_by_forgetting(name, history):
    """Whether each stale write came while a forgotten lease could still be in use."""
    forgotten = [fault.began for fault in history.faults if fault.forgets]
    writers = [a for a in history.attempts if a.name == name and a.asked in history.stale_writes]
    return (
        style_of(name) != "atomic"
        and writers
        and all(any(a.asked - TTL < moment < a.ended for moment in forgotten) for a in writers)
    )


def _during(attempt, fault):
    return attempt.asked < fault.ended and fault.began < max(attempt.ended, attempt.valid_until)


def _fences_gone_back(history):
    for first, *later in _leases(history):
        highest = first
        for lease in later:
            if lease.fence > highest.fence:
                highest = lease
            # A forgotten grant may reach its client after the one that replaced it.
            elif lease.asked > highest.valid_from or not _forgotten(lease, history):
                yield highest, lease


def _refused_by_nobody(history):
    for attempts in _by_name(history.attempts):
        uses = sorted(filter(None, (_use(attempt, history.faults) for attempt in attempts)))
        starts = [start for start, _end in uses]
        latest = [-GRACE, *accumulate((end for _start, end in uses), max)]
        for attempt in attempts:
            last_use = latest[bisect_right(starts, attempt.ended)]
            if attempt.outcome == "busy" and attempt.ended > last_use + GRACE:
                yield attempt


def _use(attempt, faults):
    """When an attempt had the name, or may have had it unawares because of a fault."""
    ends = [f.ended for f in faults if f.client in (None, attempt.client) and _during(attempt, f)]
    if ends or attempt.outcome in ("unavailable", "database error", "killed"):
        return attempt.asked, max([*ends, attempt.ended])
    return (attempt.asked, attempt.ended) if attempt.fence else None
