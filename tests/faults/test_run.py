"""Short seeded runs on real servers. `python -m tests.faults` makes the long one."""

from tests.faults.broken import Broken
from tests.faults.checker import violations
from tests.faults.report import figures
from tests.faults.run import Plan, run
from tests.faults.topologies import Quorum


def test_a_quorum_keeps_its_promises_under_a_short_series_of_faults():
    history = run(Quorum, Plan(seed=1, acquisitions=300, faults=4, seconds=60))
    assert violations(history) == {}
    assert figures(history)["acquisitions"] >= 300
    assert len(history.faults) >= 4


def test_the_checker_catches_a_broken_lock():
    history = run(Broken, Plan(seed=1, acquisitions=300, faults=0, seconds=60, sweeping=1))
    assert set(violations(history)) == {"overlap", "fence", "lost update", "stuck", "leftovers"}
