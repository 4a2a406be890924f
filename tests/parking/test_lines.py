"""Whose turn it is, on every lock store and with the table on every database."""

import pytest
from django.db import connections

from django_dlock import distributed_lock, held_locks
from django_dlock.core.settings import get_backend
from django_dlock.core.tables import connected, query
from django_dlock.parking import lines, rows
from django_dlock.parking.lines import Line
from django_dlock.parking.listing import discard, list_parked
from tests.admin.support import NASTY
from tests.support.children import in_thread
from tests.support.looking import until_settled
from tests.support.parking import empty_the_table, park


def ready(name):
    return [row.id for row in lines.ready(Line("default", name))]


def start(*parked):
    for row in parked:
        assert rows.start(row.token, 0, row.token, rows.ENDED, 60)


def test_a_line_waits_for_the_holder_and_its_flag_is_neither_listed_nor_left(store):
    empty_the_table()
    line, first, second = Line("default", "a"), park("a"), park("a")
    with distributed_lock("a"):
        assert ready("a") == []
        assert line.flag_left()
        assert [info.name for info in held_locks("default")] == ["a"]
    until_settled()
    assert ready("a") == [first.id]
    start(first, second)
    assert ready("a") == []
    until_settled()
    assert (line.flag_left(), store.size()) == (0, 0)


@pytest.mark.usefixtures("memory_store")
class TestOnEachDatabase:
    @pytest.fixture(params=["sqlite", "postgres", "mariadb", "pgbouncer"], autouse=True)
    @staticmethod
    def table(request, use_database):
        use_database(request.param)
        empty_the_table()

    def test_nobody_passes_a_task_that_is_on_its_way(self):
        first, second = park("a"), park("a")
        assert rows.take(first) == (0, b"")
        assert (rows.take(first), ready("a")) == (None, [])
        start(first)
        assert ready("a") == [second.id]

    def test_a_semaphore_lets_in_as_many_as_it_has_room_for(self, take):
        parked = [park("a", limit=6).id for _ in range(10)]
        take("a", limit=6)
        assert ready("a") == parked[:5]

    def test_readers_go_together_and_do_not_pass_a_writer(self, take):
        readers = [park("a", shared=True, limit=0) for _ in range(40)]
        writer, _ = park("a"), park("a", shared=True, limit=0)
        assert ready("a") == [row.id for row in readers]
        start(*readers)
        assert ready("a") == [writer.id]

    def test_a_task_with_two_names_keeps_its_place_in_both_lines(self):
        first, both, last = park("a"), park("a", "b"), park("b")
        assert (ready("a"), ready("b")) == ([first.id], [])
        start(first)
        assert ready("a") == ready("b") == [both.id]
        start(both)
        assert ready("b") == [last.id]

    def test_one_of_many_runners_starts_a_task_and_may_ask_again(self):
        token = park("a", message=b"\0\xff").token
        runners = [in_thread(rows.start, token, 0, str(n), rows.ENDED, 60) for n in range(8)]
        [winner] = [str(n) for n, runner in enumerate(runners) if runner.result(30)]
        assert rows.start(token, 0, winner, rows.ENDED, 60)
        assert [bytes(each) for (each,) in query(f"SELECT message FROM {rows.TASKS}").rows] == [b""]

    def test_a_message_and_a_name_come_back_as_they_were(self):
        row = park(NASTY, "A", "a ", message=bytes(range(256)) * 1000)
        assert rows.take(row) == (0, bytes(range(256)) * 1000)
        assert [info.name for info in list_parked()] == [NASTY, "A", "a "]

    def test_discarding_spares_later_tasks_and_frees_the_line(self, monkeypatch):
        monkeypatch.setattr(lines, "MOST_READ", 4)
        for _ in range(10):
            park("a")
        [shown], later = list_parked(), park("a")
        assert (shown.tasks, discard(shown), discard(shown)) == (10, 10, 0)
        assert (len(rows.due("app")), ready("a")) == (10, [later.id])
        assert rows.next_due("app") <= 0 < rows.next_due("another app")

    def test_a_debounced_row_is_replaced_until_it_starts(self):
        first = rows.NewRow("app", "id", b"first")
        assert first.debounce("key", 600, 600)
        assert not rows.NewRow("app", "id", b"rival").debounce("key", 0, 0)
        later = rows.NewRow("app", "id", b"later", token=first.token)
        assert (rows.due("app"), later.replace(0)) == ([], True)
        assert rows.take(*rows.due("app")) == (1, b"later")
        assert not rows.start(first.token, 0, "old copy", rows.ENDED, 60)
        assert rows.start(first.token, 1, "new copy", rows.ENDED, 60)
        assert (later.replace(0), rows.by_debounced_key("key")) == (False, None)


def test_the_table_shares_the_connection_of_locks_in_its_database(use_database, settings):
    use_database("postgres")
    settings.DLOCK = None
    assert connected(id) == get_backend("default").call("", id)


class KeepingUsApart:
    def allow_migrate(self, database, app_label, **hints):
        return (database == "locks") == (app_label == "django_dlock")


def test_the_table_is_where_the_routers_allow_it(use_database, settings, memory_store):
    use_database("postgres", "locks")
    settings.DATABASE_ROUTERS = [KeepingUsApart()]
    park("a")
    with connections["locks"].cursor() as cursor:
        cursor.execute(f"SELECT count(*) FROM {rows.TASKS}")
        assert cursor.fetchone() == (1,)
