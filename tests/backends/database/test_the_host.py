"""Locks do no harm to the database server, whatever the project's own connections are like."""

import os
import pwd
import shutil
import sqlite3
import stat
import tempfile
from contextlib import closing
from pathlib import Path
from threading import Event

import pytest
from django.conf import settings as django_settings
from django.db import connection
from django.db.backends.signals import connection_created

from django_dlock import LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.database import backend
from django_dlock.backends.database.postgresql import PostgreSQLConnection
from django_dlock.core.grant import registry
from django_dlock.core.settings import get_backend
from lab import MariaDB, Postgres, wait_until
from tests.backends.database.test_database import run_python
from tests.support.children import environment, in_thread
from tests.support.locks import hold, is_free, until_free, until_waiting
from tests.support.looking import take_and_release, until_renewed
from tests.support.servers import SQLITE, migrated, set_database

pytestmark = pytest.mark.usefixtures("locks_in_default")


@pytest.fixture
def locks_in_default(settings):
    settings.DLOCK = {}


@pytest.fixture
def own_server(stack, sqlite):
    """Make a server that no other test shares the default database."""

    def own_server(server):
        stack.enter_context(server)
        stack.callback(lambda: print(server.output()[-4000:]))  # Shown if the test fails.
        set_database("default", migrated(server.database("site")))
        stack.callback(lambda: get_backend("default").close())
        return server

    return own_server


def sessions(server, only_busy=False):
    """How many connections the database "site" has, or how many of those run a statement."""
    if isinstance(server, Postgres):
        query = "SELECT state = 'active' FROM pg_stat_activity WHERE datname = 'site' "
        query += "AND backend_type = 'client backend'"
    else:
        query = "SELECT command = 'Query' FROM information_schema.processlist WHERE db = 'site'"
    with closing(server.connect()) as observer, observer.cursor() as cursor:
        cursor.execute(query)
        return sum(busy or not only_busy for (busy,) in cursor.fetchall())


def hold_renew_and_wait(pipe):
    opened, connect = [], backend.DatabaseBackend._connect
    backend.DatabaseBackend._connect = lambda self: opened.append(1) or connect(self)
    backend.IDLE_TIMEOUT = 0
    with distributed_lock("kept", ttl=60), distributed_lock("renewed", ttl=2) as renewed:
        before = len(opened)
        with distributed_lock("a", wait=60):
            until_renewed(renewed)
        pipe.send(len(opened) - before)
        pipe.recv()


@pytest.mark.parametrize("kind", [Postgres, MariaDB])
def test_a_process_with_one_thread_holds_renews_and_waits_on_one_connection(
    own_server, child, kind
):
    server = own_server(kind(durable=False))
    with distributed_lock("a"):
        worker = child(hold_renew_and_wait)
        until_waiting("a", 1)
    assert worker.receive() == 0
    get_backend("default").close()
    wait_until(lambda: sessions(server) == 1, "only the worker's connection to be left")


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        (Postgres, "BEGIN; LOCK TABLE django_dlock_lock"),
        (MariaDB, "LOCK TABLES django_dlock_lock WRITE"),
    ],
)
def test_a_blocked_table_is_left_with_no_statement_and_no_ghost(own_server, kind, block):
    server = own_server(kind(durable=False))
    assert is_free("a")
    with closing(server.connect("site")) as blocker:
        blocker.cursor().execute(block)
        for _ in range(2):
            with pytest.raises(LockUnavailable):
                take_and_release("a", ttl=300)
        # What is left is the release that is being repeated, and perhaps a sweep.
        wait_until(lambda: sessions(server, only_busy=True) <= 1, "our statements to end")
        assert sessions(server) <= 3
    until_free("a")


def test_commits_that_wait_for_an_absent_standby_do_not_pile_up(own_server):
    server = own_server(Postgres(durable=False))

    def expect_standby(name):
        with server.connect() as admin:
            admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
            admin.execute("SELECT pg_reload_conf()")

    def is_unavailable(name):
        try:
            take_and_release(name, ttl=300)
        except LockUnavailable:
            return True
        return False

    expect_standby("away")
    wait_until(lambda: is_unavailable("a"), "commits to wait for the standby")
    assert all(is_unavailable(name) for name in "bcd")
    wait_until(lambda: sessions(server, only_busy=True) <= 1, "our statements to end")
    expect_standby("")
    for name in "abcd":
        until_free(name)


def test_giving_up_on_a_statement_cuts_no_other_connection(use_database, stack, monkeypatch):
    ours = PostgreSQLConnection(use_database("postgres").settings_dict)
    stack.callback(ours.close)
    connection.ensure_connection()
    with monkeypatch.context() as patch:  # As if ours had closed, and the project's had its number.
        patch.setattr(ours.raw, "fileno", connection.connection.fileno)
        ours.interrupt()
    assert connection.is_usable()
    ours.interrupt()
    with pytest.raises(ours.raw.OperationalError):
        ours.run("SELECT 1")


def test_2000_readers_are_all_served_and_no_other_name_waits_for_them(use_database, monkeypatch):
    use_database("postgres")
    run, stuck, go_on = PostgreSQLConnection.run, Event(), Event()

    def hold_up_the_readers(db, sql, values=None, *args, **kwargs):
        if isinstance(values, dict) and values.get("name") == "catalogue":
            stuck.set()
            go_on.wait()
        return run(db, sql, values, *args, **kwargs)

    monkeypatch.setattr(PostgreSQLConnection, "run", hold_up_the_readers)
    reader = distributed_lock("catalogue", shared=True, ttl=300)
    crowd = [in_thread(lambda: [reader.acquire() for _ in range(50)]) for _ in range(40)]
    try:
        wait_until(lambda: stuck.is_set() and len(registry().grants) >= 40, "the readers to ask")
        assert is_free("unrelated")
    finally:
        go_on.set()
    leases = [lease for each in crowd for lease in each.result(100)]
    assert len(held_locks(name="catalogue")) == 2000
    for lease in leases:
        lease.release()
    assert is_free("catalogue")


LOCK_AND_THEN_QUERY = """
from concurrent.futures import ThreadPoolExecutor
import django
django.setup()
from django.db import connection
from django_dlock import distributed_lock
from django_dlock.core.settings import get_backend

ThreadPoolExecutor().submit(lambda: distributed_lock("a").acquire().release()).result()
get_backend("default").close()
with connection.cursor() as cursor:
    cursor.execute("SHOW statement_timeout")
    print(cursor.fetchone()[0])
"""


def test_an_engine_that_pools_never_gets_our_connection(servers):
    pooled = {
        **servers.database("postgres"),
        "ENGINE": "dj_db_conn_pool.backends.postgresql",
        "POOL_OPTIONS": {"POOL_SIZE": 1, "MAX_OVERFLOW": 0},
    }
    variables = environment(DATABASES={"default": pooled})
    assert run_python(["-c", LOCK_AND_THEN_QUERY], variables) == "0\n"


def test_a_lock_before_the_first_query_takes_no_place_in_djangos_pool(servers):
    pool = {"min_size": 1, "max_size": 1, "timeout": 10}
    variables = environment(
        DATABASES={"default": {**servers.database("postgres"), "OPTIONS": {"pool": pool}}},
        INSTALLED_APPS=[*django_settings.INSTALLED_APPS, "django.contrib.postgres"],
    )
    assert run_python(["-c", LOCK_AND_THEN_QUERY], variables) == "0\n"


def test_no_receiver_hears_of_our_connection(database, stack):
    heard = []

    def receiver(**_):
        heard.append(True)

    connection_created.connect(receiver)
    stack.callback(connection_created.disconnect, receiver)
    assert is_free("a")
    assert not heard


def use_every_operation(pipe):
    with (
        distributed_lock("alone", ttl=2) as alone,
        distributed_lock("readers", shared=True, ttl=2) as reader,
    ):
        until_renewed(alone, reader, times=1)
        assert not is_free("alone")
        waiter = in_thread(take_and_release, "readers")
        until_waiting("readers", 1)
    waiter.result(30)
    get_backend("default").sweep()
    return connection.settings_dict["ENGINE"], held_locks()


def test_mysqls_own_connector_works(servers, child):
    entry = {**servers.database("mariadb"), "ENGINE": "mysql.connector.django"}
    entry["OPTIONS"] = {"charset": "utf8mb4", "collation": "utf8mb4_general_ci"}
    user = child(use_every_operation, DATABASES={"default": entry})
    assert user.receive() == ("mysql.connector.django", [])


def test_a_binary_log_of_statements_works(own_server):
    server = own_server(MariaDB("--log-bin=binlog", durable=False))
    with closing(server.connect()) as admin:
        admin.cursor().execute("SET GLOBAL binlog_format = 'STATEMENT'")
    assert use_every_operation(None)[1] == []


def test_the_lock_file_is_as_usable_as_the_database(stack, child):
    directory = Path(tempfile.mkdtemp())
    stack.callback(shutil.rmtree, directory)
    database = directory / "site.sqlite3"
    sqlite3.connect(database).close()
    database.chmod(0o660)
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        for path in (directory, database):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
    settings = {"DATABASES": {"default": {"ENGINE": SQLITE, "NAME": str(database)}}}
    holder = child(hold, "a", {}, **settings)
    holder.receive()

    def access(path):
        return path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)

    assert {path.name: access(path) for path in directory.iterdir()} == {
        f"site.sqlite3{suffix}": access(database)
        for suffix in ("", ".dlock", ".dlock-wal", ".dlock-shm")
    }
