"""The bounds on memory and rows, and reading, on each database."""

import time
from datetime import timedelta
from unittest import mock

import pytest

from django_dlock import LockUnavailable
from django_dlock.core.holder import describe
from django_dlock.history import recorder, table
from django_dlock.history.reading import Selection, bring_up_to_date
from tests.admin.support import NASTY
from tests.support.history import forget_incidents, incident, incidents, record


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "pgbouncer"], autouse=True)
def _database(request, _no_incidents, use_database, memory_store):
    use_database(request.param)
    forget_incidents()


@pytest.fixture
def start():
    """How many seconds ago a past minute began."""
    began = time.time() // 60 * 60 - 119
    return lambda: time.time() - began


def rows():
    return table.query(f"SELECT count(*) FROM {table.TABLE}", {})[0][0]


def test_a_flood_of_names_is_summed_up_and_crowds_out_nothing_else(start):
    own = recorder.Recorder()
    own._has_thread = True
    for burst in range(3):
        for number in range(3000):
            own.add(incident(name=f"{burst}:{number}", ago=start(), refusals=1))
            if burst == 2 and number % 100 == 0:
                own.add(incident(name="hot", ago=start(), refusals=1))
        own.add(incident("lost", once=str(burst)))
        assert len(own._pending["contention"]) == recorder.MOST_PENDING + 1
        own.write()
    found = {each.name: each.refusals for each in incidents(kind="contention")}
    assert (sum(found.values()), found["hot"], len(found)) == (9030, 30, 22)
    assert len(incidents(kind="lost")) == 3


def test_a_write_that_fails_half_way_loses_and_repeats_nothing(start):
    def failing(batch, is_single):
        calls.append(None)
        if len(calls) == 2:
            raise LockUnavailable
        insert(batch, is_single)

    own, calls, insert = recorder.Recorder(), [], table._insert
    own._has_thread = True
    for number in range(60):
        own.add(incident("discarded", str(number), ago=start() + number % 2 * 60))
    with mock.patch.object(table, "_insert", failing):
        own.write()
    assert rows() == table.WRITE_BATCH
    own.write()
    assert [each.events for each in incidents()] == [1] * 60


def test_old_incidents_go_by_their_aliass_history(aliases, memory):
    aliases(default=memory, brief={**memory, "HISTORY": timedelta(hours=1)})
    for using in ("default", "brief", "removed"):
        for days in (0, 6, 8):
            record(using=using, ago=days * 86400)
    assert (len(incidents()), rows()) == (5, 9)
    own = recorder.Recorder()
    own._has_thread = True
    own.add(incident("grace", ""))
    own.write()
    assert rows() == 6
    record(ago=8 * 86400)
    bring_up_to_date()
    assert rows() == 6


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("STRASSE", ["Straße"]),
        ("100%", ["100%"]),
        ("_", ["a_b"]),
        ("锁 <script>", [NASTY]),
        (r"\x1b[2j", [NASTY]),
        ("\0", [NASTY]),
        ("checkout a_", ["a_b"]),
        ("' OR 1=1 --", []),
    ],
)
def test_a_search_takes_its_words_as_text(search, found):
    for name in ("Straße", "100%", "1000", "a_b", NASTY):
        record(name=name)
    assert [each.name for each in incidents(search=search)] == found


def test_sums_over_time_and_by_name():
    for name, ago, waited in (("a", 250, 1), ("a", 150, 2), ("b", 150, 9), ("", 150, 99)):
        record(name=name, ago=ago, waited=waited, events=2, refusals=1)
    record("lost", ago=50, once="token")
    record("lost", ago=50, once="token")
    selection = Selection(since=time.time() - 300)
    assert selection.counts(100) == {"contention": {0: 2, 1: 6}, "lost": {2: 1}}
    assert [cost[1:] for cost in selection.costliest(5)] == [("b", "", 2, 1, 9), ("a", "", 4, 2, 3)]


def test_a_tenant_reads_its_own_and_not_who_else_was_in_the_way():
    for scope in ("north", "North", ""):
        record(scope=scope)
    record("outage", "", who="")
    with mock.patch("django_dlock.core.holder.tenant_schema", return_value="south"):
        record(name="shared", tenant="north", who=describe("view", "secret"))
    seen = incidents(scopes={"default": "north"})
    assert [(each.kind, each.scope) for each in seen] == [("outage", ""), ("contention", "north")]
    unscoped = {"scopes": {"default": ""}, "schema": "north", "kind": "contention"}
    assert [(each.name, each.who) for each in incidents(**unscoped)] == [("shared", "")]
    assert incidents(**unscoped, search="secret") == []
