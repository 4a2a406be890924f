"""Where the checker draws its lines."""

import pytest

from tests.faults.checker import GRACE, STYLES, violations
from tests.faults.history import Attempt, Fault, History


def lease(began, ended, fence, name="a"):
    return Attempt(fence, name, began - 0.01, "held", ended + 0.01, fence, began, ended)


def refusal(moment):
    return Attempt(9, "a", moment - 0.01, "busy", moment)


def kinds(*attempts, faults=(), **rest):
    return set(violations(History(list(attempts), list(faults), **rest)))


def test_leases_overlap_only_on_one_name_at_one_time():
    assert kinds(lease(1, 2, 1), lease(2.1, 3, 2), lease(1, 3, 3, "b")) == set()
    assert kinds(lease(1, 2, 1), lease(1.9, 3, 2)) == {"overlap"}


def test_an_overlap_is_excused_only_by_a_forgetful_fault_during_the_earlier_lease():
    pair = lease(5, 8, 1), lease(7, 9, 2)
    assert kinds(*pair, faults=[Fault("kill", 6, 6.5, forgets=True)]) == set()
    assert kinds(*pair, faults=[Fault("kill", 3, 4, forgets=True)]) == {"overlap"}
    assert kinds(*pair, faults=[Fault("freeze", 6, 6.5)]) == {"overlap"}


def test_a_fence_has_to_rise_even_across_a_forgetful_fault():
    restart = Fault("kill", 0, 9, forgets=True)
    assert kinds(lease(1, 2, 5), lease(3, 4, 5), faults=[restart]) == {"fence"}


@pytest.mark.parametrize("style", STYLES)
def test_a_lost_update_is_excused_only_by_a_forgetful_fault_just_before_it(style):
    def found(fault, total=4):
        writer = lease(10, 11, 1, name := f"a:{style}")
        stale = {"tallies": {name: (5, total)}, "stale_writes": {writer.asked}}
        return kinds(writer, faults=[fault], **stale)

    excused = {"lost update"} if style == "atomic" else set()
    assert found(Fault("kill", 9.5, 9.8, forgets=True)) == excused
    assert found(Fault("kill", 5, 9.8, forgets=True)) == {"lost update"}
    assert found(Fault("freeze", 9.5, 9.8)) == {"lost update"}
    assert found(Fault("freeze", 9.5, 9.8), total=5) == set()


def test_a_refusal_needs_a_recent_holder_or_a_fault_that_may_have_hidden_one():
    holder, late = lease(1, 2, 1), refusal(3 + GRACE)
    assert kinds(holder, refusal(1 + GRACE)) == set()
    assert kinds(holder, refusal(GRACE), late) == {"stuck"}
    assert kinds(holder, late, faults=[Fault("silent", 1.5, 4, holder.client)]) == set()
    assert kinds(holder, late, faults=[Fault("silent", 1.5, 4, client=7)]) == {"stuck"}
