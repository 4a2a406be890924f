"""Where the checker draws its lines."""

from tests.faults.checker import free_after, violations
from tests.faults.history import Attempt, Fault, History

SLACK = free_after("a")


def lease(began, ended, fence, name="a"):
    return Attempt(fence, name, began - 0.01, "held", ended + 0.01, fence, began, ended)


def refusal(moment):
    return Attempt(9, "a", moment - 0.01, "busy", moment)


def kinds(*attempts, faults=(), **rest):
    return set(violations(History(list(attempts), list(faults), **rest)))


def test_leases_overlap_only_on_one_name_at_one_time():
    assert kinds(lease(1, 2, 1), lease(2.1, 3, 2), lease(1, 3, 3, "b")) == set()
    assert kinds(lease(1, 2, 1), lease(1.9, 3, 2)) == {"overlap"}


def test_no_fault_excuses_an_overlap_a_fence_that_stays_or_a_lost_update():
    faults = [Fault("flushed", 0, 9)]
    assert kinds(lease(5, 8, 1), lease(7, 9, 2), faults=faults) == {"overlap"}
    assert kinds(lease(1, 2, 5), lease(3, 4, 5), faults=faults) == {"fence"}
    assert kinds(faults=faults, tallies={"a": (5, 4)}) == {"lost update"}
    assert kinds(faults=faults, tallies={"a": (5, 5)}) == set()


def test_a_refusal_needs_a_recent_holder_or_a_fault_that_may_have_hidden_one():
    holder, late = lease(1, 2, 1), refusal(3 + SLACK)
    assert kinds(holder, refusal(1 + SLACK)) == set()
    assert kinds(holder, refusal(SLACK), late) == {"stuck"}
    assert kinds(holder, late, faults=[Fault("silent", 1.5, 4, holder.client)]) == set()
    assert kinds(holder, late, faults=[Fault("silent", 1.5, 4, client=7)]) == {"stuck"}
