import json
from io import StringIO

import pytest

from tests.management.test_command import dlock
from tests.support.parking import empty_the_table, park, parked_behind


@pytest.fixture(autouse=True)
def _table(memory_store, sqlite):
    empty_the_table()
    for name in ("job", "job", "free\x1b"):
        park(name)


def test_list_shows_how_many_are_parked_and_the_oldest(take):
    take("job")
    *_, heading, free, job = dlock("list").splitlines()
    assert heading.split() == ["NAME", "ALIAS", "PARKED", "OLDEST"]
    assert (free.split()[:3], job.split()[:3]) == (
        [r"free\x1b", "default", "1"],
        ["job", "default", "2"],
    )
    [lock] = json.loads(dlock("list", "--json"))
    assert (lock["parked"], 0 < lock["oldest_parked"] < 60) == (2, True)
    assert [each["tasks"] for each in json.loads(dlock("list", "--parked", "--json"))] == [1, 2]
    assert dlock("list", "--parked", "--scope", "north") == "No tasks are parked.\n"


@pytest.mark.parametrize(("answer", "left"), [("", 2), ("no\n", 2), (" Yes\n", 0)])
def test_discard_asks_first(monkeypatch, answer, left):
    monkeypatch.setattr("sys.stdin", StringIO(answer))
    assert "will never run" in dlock("discard", "job", status=1 if left else 0)
    assert (parked_behind("job"), parked_behind("free\x1b")) == (left, 1)


def test_discard_takes_a_tenants_tasks_only_when_told_to():
    park("job", scope="north")
    assert dlock("discard", "job", "--noinput") == "Tasks discarded: 2.\n"
    assert "No tasks are parked" in dlock("discard", "job", "--noinput", status=1)
    assert dlock("discard", "job", "--noinput", "--scope", "north") == "Tasks discarded: 1.\n"
