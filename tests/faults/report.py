"""A history as a row of figures."""

from collections import Counter

from tests.faults import checker

COLUMNS = (
    *("acquisitions", "faults", "busy", "unavailable", "lost"),
    *("overlaps", *checker.STYLES, "violations"),
)
HEADING = "The columns atomic, transaction and autocommit count lost updates.\n" + "  ".join(
    [f"{'':8}", *COLUMNS]
)


def figures(history):
    outcomes = Counter(attempt.outcome for attempt in history.attempts)
    lost_updates = Counter()
    for name, count in checker.lost_updates(history).items():
        lost_updates[checker.style_of(name)] += count
    return {
        "acquisitions": sum(attempt.fence > 0 for attempt in history.attempts),
        "faults": len(history.faults),
        **{outcome: outcomes[outcome] for outcome in ("busy", "unavailable", "lost")},
        "overlaps": len(list(checker.overlaps(history))),
        **{style: lost_updates[style] for style in checker.STYLES},
        "violations": sum(map(len, checker.violations(history).values())),
    }


def row(name, figures):
    return "  ".join([f"{name:8}", *(f"{figures[column]:{len(column)}}" for column in COLUMNS)])


def problems(name, history):
    """The first cases of each kind of violation, and the faults to read them by."""
    found = checker.violations(history)
    lines = [f"{name}: {kind}: {case}" for kind, cases in found.items() for case in cases[:3]]
    return lines and lines + [f"{name}: {fault}" for fault in history.faults]
