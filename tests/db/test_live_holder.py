"""A holder whose lease lasts notices nothing of the guard on its writes."""

import os
import sqlite3
import time
from contextlib import closing, nullcontext

import pytest
from django.db import IntegrityError, OperationalError, transaction
from django.db.models import F
from django.db.transaction import atomic
from django.test.utils import CaptureQueriesContext

from django_dlock import LockLost, distributed_lock
from django_dlock.db import guard
from lab import Proxy
from tests.app.models import Account, Event, Order
from tests.db.support import committed, expire, write
from tests.support.children import in_thread
from tests.support.locks import is_free

lock = distributed_lock("stock")
modes = pytest.mark.parametrize("mode", [nullcontext, atomic], ids=["autocommit", "transaction"])


def run(connection, sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else None


def test_a_statement_may_run_for_ten_times_the_ttl(database):
    sleep = {"postgresql": "length(pg_sleep(10)::text)", "mysql": "sleep(10)", "sqlite": "nap(10)"}
    if database.vendor == "sqlite":
        database.connection.create_function("nap", 1, lambda seconds: time.sleep(seconds) or 0)
    Account.objects.create()
    with distributed_lock("stock", ttl=1):
        run(database, f"UPDATE app_account SET balance = 7 + {sleep[database.vendor]}")
    assert Account.objects.get().balance == 7


@modes
@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_write_may_wait_for_a_row_lock_for_longer_than_the_ttl(use_database, vendor, mode):
    use_database(vendor)
    Account.objects.create(pk=1)

    def holder(name, write_to_it):
        with distributed_lock(name, ttl=2), mode():
            write_to_it()

    with atomic():
        Account.objects.select_for_update().get()
        holders = [
            in_thread(holder, "row", lambda: Account.objects.update(balance=7)),
            in_thread(holder, "foreign key", lambda: Order.objects.create(account_id=1)),
        ]
        time.sleep(2.5)
    assert [each.exception(30) for each in holders] == [None, None]
    assert (Account.objects.get().balance, Order.objects.count()) == (7, 1)


def test_values_may_take_longer_to_make_than_the_timer_runs(database):
    def labels():
        yield ["first"]
        time.sleep(1.2)
        yield ["second"]

    with distributed_lock("stock", ttl=2), database.cursor() as cursor:
        cursor.executemany("INSERT INTO app_event (label) VALUES (%s)", labels())
    assert committed() == ["first", "second"]


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
@pytest.mark.parametrize(
    ("method", "params"),
    [("execute", ["x" * 100_000]), ("executemany", [["x"]])],
    ids=["large", "many"],
)
def test_a_bulky_statement_may_take_longer_to_send_than_the_timer_runs(
    use_database, servers, stack, vendor, method, params
):
    link = stack.enter_context(Proxy(getattr(servers, vendor).port))
    connection = use_database(vendor, PORT=link.port)
    reached = link.blackhole_at(b"INSERT")
    in_thread(lambda: (reached.wait(30), time.sleep(1.3), link.heal()))
    with distributed_lock("stock", ttl=2), connection.cursor() as cursor:
        getattr(cursor, method)("INSERT INTO app_event (label) VALUES (left(%s, 1))", params)
    assert committed() == ["x"]


def test_the_connections_own_idle_timeout_does_not_run_while_values_are_made(use_database):
    def labels():
        yield ["a"]
        time.sleep(0.6)
        yield ["b"]

    connection = use_database("postgres")
    run(connection, "SET idle_in_transaction_session_timeout = 500")
    with lock, connection.cursor() as cursor:
        cursor.executemany("INSERT INTO app_event (label) VALUES (%s)", labels())
    assert committed() == ["a", "b"]


OUTSIDE_TRANSACTIONS = {
    "postgresql": ["CREATE INDEX CONCURRENTLY i ON app_account (balance)", "VACUUM app_account"],
    "mysql": ["CREATE INDEX i ON app_account (balance)", "ANALYZE TABLE app_account"],
    "sqlite": ["CREATE INDEX i ON app_account (balance)", "VACUUM"],
}


def test_statements_that_cannot_be_in_a_transaction_run(database):
    with lock:
        for sql in OUTSIDE_TRANSACTIONS[database.vendor]:
            run(database, sql)
        assert "i" in database.introspection.get_constraints(database.cursor(), "app_account")
        run(database, "DROP INDEX i" + " ON app_account" * (database.vendor == "mysql"))


def test_a_procedure_on_postgres_may_commit(use_database):
    connection = use_database("postgres")
    with lock:
        run(connection, "DO $$ BEGIN INSERT INTO app_event (label) VALUES ('a'); COMMIT; END $$")
    assert committed() == ["a"]


def test_djangos_log_wrappers_and_callbacks_see_only_the_callers_own_statements(database):
    def work(label):
        seen = []

        def wrapper(execute, sql, *args):
            seen.append(sql.split()[0])
            return execute(sql, *args)

        with CaptureQueriesContext(database) as log, database.execute_wrapper(wrapper):
            write(label)
            transaction.on_commit(lambda: seen.append("at once"))
            with atomic():
                transaction.on_commit(lambda: seen.append(Event.objects.update(label=F("label"))))
                Event.objects.filter(label=label).update(label=f"{label}!")
        Event.objects.all().delete()
        return seen, [query["sql"].replace(label, "") for query in log]

    assert lock(work)("locked") == work("plain")


TIMEOUTS = {
    "postgresql": (
        "SET idle_in_transaction_session_timeout = 77000; SET statement_timeout = 88000",
        "SELECT name, setting FROM pg_settings WHERE name ~ 'timeout'",
    ),
    "mysql": ("SET wait_timeout = 77", "SELECT @@wait_timeout, @@autocommit"),
    "sqlite": ("PRAGMA busy_timeout = 7700", "PRAGMA busy_timeout"),
}


@modes
@pytest.mark.parametrize("ttl", [1.9, 30])
def test_the_connections_own_settings_stay_whatever_becomes_of_the_write(database, mode, ttl):
    change, show = TIMEOUTS[database.vendor]
    run(database, change)
    before = run(database, show)
    with distributed_lock("stock", ttl=ttl):
        with mode():
            write("once")
        assert run(database, show) == before
        with pytest.raises(IntegrityError), mode():
            write("once")
        assert run(database, show) == before
        with pytest.raises(IntegrityError), mode():
            Order.objects.create(account_id=404)
        assert run(database, show) == before
        write("after")
        assert committed() == ["after", "once"]
    assert is_free("stock")


def test_a_write_gives_its_rows_and_counts_and_the_cursor_goes_on(database):
    with lock, database.cursor() as cursor:
        for _ in range(2):
            cursor.execute("DELETE FROM app_event")
            cursor.execute(
                "INSERT INTO app_event (label) VALUES ('a'), ('b'), ('c') RETURNING label"
            )
            assert committed() == ["a", "b", "c"]
            assert (cursor.description[0][0], cursor.rowcount) == ("label", 3)
            rows = [cursor.fetchone(), *cursor.fetchmany(), *cursor]
            assert (rows, list(cursor.fetchall())) == ([("a",), ("b",), ("c",)], [])
        cursor.execute("SELECT count(*) FROM app_event")
        assert cursor.fetchone() == (3,)
        assert Event.objects.update(label=F("pk")) == 3
        assert Account.objects.create().pk == Account.objects.get().pk


def test_a_transaction_begun_in_plain_sql_stays_the_callers(database):
    run(database, "BEGIN")
    with lock:
        write("undone")
        run(database, "ROLLBACK")
        run(database, "BEGIN")
        write("kept")
        assert committed() == []
        run(database, "COMMIT")
    assert committed() == ["kept"]


def test_autocommit_turned_off_in_plain_sql_on_mysql_stays_off(use_database):
    connection = use_database("mariadb")
    run(connection, "SET autocommit = 0")
    lock(write)("a")
    assert (committed(), run(connection, "SELECT @@autocommit")) == ([], [(0,)])


def test_tables_locked_on_mysql_stay_locked(use_database):
    connection = use_database("mariadb")
    with lock:
        run(connection, "LOCK TABLES app_event WRITE")
        write("a")
        with pytest.raises(OperationalError, match="was not locked"):
            Account.objects.count()
        run(connection, "UNLOCK TABLES")
    assert committed() == ["a"]


@pytest.mark.parametrize("vendor", ["sqlite", "mariadb"])
@pytest.mark.parametrize("lost", [False, True])
def test_turning_autocommit_on_commits_only_for_a_live_holder(use_database, vendor, lost):
    use_database(vendor)
    transaction.set_autocommit(False)
    with lock as lease:
        write("a")
    if lost:
        expire(lease)
    with pytest.raises(LockLost) if lost else nullcontext():
        transaction.set_autocommit(True)
    assert (committed(), transaction.get_autocommit()) == ([] if lost else ["a"], True)
    assert is_free("stock")


def test_an_exception_from_a_signal_handler_leaves_no_transaction_open(database, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with lock:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(guard.Commit, "finish", interrupt)
            write("interrupted")
        write("next")
    assert committed() == ["next"]


def test_a_commit_on_sqlite_waits_for_a_reader_who_is_a_new_holder(use_database):
    use_database("sqlite")
    with atomic():
        Event.objects.count()
        writer = in_thread(distributed_lock("till")(write), "a")
        time.sleep(0.3)  # Time to reach its commit, which this transaction holds up.
        assert lock(Event.objects.count)() == 0
    writer.result(30)
    assert committed() == ["a"]


def test_a_commit_on_sqlite_gives_up_on_a_reader_after_the_usual_time(use_database):
    connection = use_database("sqlite", OPTIONS={"timeout": 0.2})
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as reader, lock:
        reader.executescript("BEGIN; SELECT * FROM app_event")
        with pytest.raises(OperationalError, match="database is locked"):
            write("a")
    assert committed() == []


def test_a_holder_on_sqlite_reads_beside_somebody_elses_open_write(use_database):
    use_database("sqlite", OPTIONS={"timeout": 0.2})
    with atomic():
        write("open")
        assert in_thread(lock(Event.objects.count)).result(30) == 0


def test_every_user_of_an_sqlite_database_can_open_the_file_beside_it(use_database, stack):
    path = use_database("sqlite").settings_dict["NAME"] + ".dlock-commit"
    lock(write)("a")
    os.remove(path)
    stack.callback(os.umask, os.umask(0o077))
    lock(write)("b")
    assert os.stat(path).st_mode & 0o777 == 0o644


def test_psycopg3_may_pool_prepare_compose_and_pipeline(use_database, stack):
    from psycopg import sql

    options = {"pool": True, "server_side_binding": True, "prepare_threshold": 0}
    connection = use_database("postgres", OPTIONS=options)
    stack.callback(connection.close_pool)
    stack.callback(connection.close)
    insert = sql.SQL("INSERT INTO {} (label) VALUES (%s)").format(sql.Identifier("app_event"))
    with lock:
        write("a")
        atomic(write)("b")
        run(connection, insert, ["c"])
        run(connection, insert.as_bytes(), ["d"])
        with connection.connection.pipeline():
            connection.cursor().execute(insert, ["e"])
    assert committed() == list("abcde")


@pytest.mark.parametrize("vendor", ["postgres", "pgbouncer", "mariadb"])
@pytest.mark.parametrize(
    ("work", "on_postgres", "on_mysql"),
    [
        (Account.objects.count, 0, 0),
        (lambda: Account.objects.update(balance=1), 2, 3),
        (atomic(lambda: [Account.objects.update(balance=each) for each in range(3)]), 1, 2),
        (atomic(lambda: None), 0, 2),
    ],
    ids=["read", "write", "transaction", "empty transaction"],
)
def test_the_round_trips_that_the_guard_adds(
    use_database, servers, stack, vendor, work, on_postgres, on_mysql
):
    link = stack.enter_context(Proxy(getattr(servers, vendor).port))
    use_database(vendor, PORT=link.port)

    def trips(around):
        before = link.requests
        with around:
            work()
        return link.requests - before

    plain = trips(nullcontext())
    assert trips(lock) == plain + (on_mysql if vendor == "mariadb" else on_postgres)
    assert trips(distributed_lock("stock", on_lost="log")) == plain
