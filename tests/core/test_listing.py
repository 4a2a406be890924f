from dataclasses import replace

import pytest

from django_dlock import LockUnavailable, force_release, held_locks, revoke
from django_dlock.core.listing import list_locks
from django_dlock.display import duration
from tests.support import stores


def listed():
    return [(info.using, info.name) for info in held_locks()]


def test_a_quorums_lock_is_listed_once_beside_those_of_its_members(
    servers, use_store, take, monkeypatch
):
    # While a member is silent, one other member's lock may be the quorum's, and is listed so.
    monkeypatch.setattr("django_dlock.backends.quorum.member.STUCK", 30)
    use_store(stores.make_store("quorum", servers))
    take("agreed")
    take("direct", using="two")
    assert listed() == [("default", "agreed"), ("two", "direct")]


def test_a_quorum_owns_its_locks_wherever_it_stands_in_the_setting(aliases, memory, take):
    quorum = {"BACKEND": stores.QUORUM, "OPTIONS": {"members": ["a", "b", "c"]}}
    aliases(a=memory, default=quorum, b=memory, c=memory)
    take("agreed")
    assert listed() == [("default", "agreed")]


def test_two_aliases_of_one_store_list_a_lock_once(redis_store, aliases, take):
    alias = redis_store.dlock["default"]
    aliases(default=alias, patient={**alias, "WAIT": 60})
    take("one")
    assert listed() == [("default", "one")]


def test_a_dead_alias_fails_held_locks_but_not_the_listing(aliases, memory, dead_alias, take):
    aliases(default=memory, dead=dead_alias)
    take("one")
    with pytest.raises(LockUnavailable):
        held_locks()
    found = list_locks()
    assert ([info.name for info in found.locks], list(found.failures)) == (["one"], ["dead"])


@pytest.mark.parametrize("operation", [revoke, force_release])
def test_acting_on_a_holder_that_has_gone_spares_its_successor(main_store, take, operation):
    first = take("job")
    [stale] = held_locks()
    first.release()
    second = take("job")
    assert not operation(stale)
    assert [(info.fence, info.revoked) for info in held_locks()] == [(second.fence, False)]


def test_a_lock_is_flagged_by_how_its_times_compare_with_its_ttl(memory_store, take):
    take("job", ttl=30)
    [info] = held_locks()
    assert (info.long_held, info.running_out) == (False, False)
    assert [replace(info, held_for=age).long_held for age in (299, 301)] == [False, True]
    assert [replace(info, remaining=left).running_out for left in (16, 14)] == [False, True]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.04, "0.0 s"), (9.97, "10 s"), (59.6, "1 min 0 s"), (3720, "1 h 2 min"), (97200, "1 d 3 h")],
)
def test_a_duration_is_shown_in_its_two_largest_units(seconds, text):
    assert duration(seconds) == text
