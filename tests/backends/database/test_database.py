"""What is particular to the row in a database."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import transaction

from django_dlock import LockBusy, distributed_lock
from django_dlock.checks import check_settings
from django_dlock.core.settings import get_backend
from lab import wait_until
from tests.app.models import Event
from tests.support.children import environment, in_thread
from tests.support.locks import hold, is_free, until_waiting
from tests.support.servers import set_database


@pytest.fixture
def no_settings(settings):
    settings.DLOCK = {}
    del settings.DLOCK


@pytest.mark.usefixtures("no_settings")
def test_contention_neither_waits_for_nor_breaks_the_callers_transaction(database, child, servers):
    holder = child(hold, "theirs", {})
    holder.receive()
    log = servers.postgres.log
    logged = log.stat().st_size
    with transaction.atomic():
        Event.objects.create(label="before")
        with pytest.raises(LockBusy), distributed_lock("theirs", wait=0.1):
            pass
        with distributed_lock("ours"):
            assert not is_free("ours")
        Event.objects.create(label="after")
    assert Event.objects.count() == 2
    assert b"ERROR" not in log.read_bytes()[logged:]
    holder.send()
    holder.receive()


@pytest.mark.usefixtures("no_settings")
def test_a_full_connection_pool_does_not_keep_locks_from_working(use_database):
    pool = {"min_size": 1, "max_size": 1, "timeout": 10}
    connection = use_database("postgres", OPTIONS={"pool": pool, "server_side_binding": True})
    try:
        with transaction.atomic():
            assert is_free("a")
    finally:
        connection.close()
        connection.close_pool()


PSYCOPG2 = """
import sys, django
sys.modules["psycopg"] = None
django.setup()
from django_dlock import distributed_lock
with distributed_lock("a", wait=60) as lease:
    print(lease.fence, "psycopg2" in sys.modules)
"""


@pytest.mark.usefixtures("no_settings")
def test_psycopg2_waits_its_turn_too(use_database):
    use_database("postgres")
    with distributed_lock("a") as lease:
        waiter = in_thread(run_python, ["-c", PSYCOPG2], environment())
        until_waiting("a", 1)
    fence, loaded = waiter.result(60).split()
    assert (int(fence) > lease.fence, loaded) == (True, "True")


class NothingInDefault:
    def allow_migrate(self, db, app_label, **hints):
        return db != "default"

    def db_for_read(self, model, **hints):
        return "no such replica"


def test_routers_choose_where_the_table_may_be_and_nothing_else(sql_store, use_database, settings):
    use_database("postgres")
    settings.DATABASE_ROUTERS = [NothingInDefault()]
    assert is_free("a")
    settings.DLOCK = {}
    assert ["a router keeps" in error.msg for error in check_settings()] == [True]


@pytest.mark.usefixtures("no_settings")
@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_missing_table_says_to_migrate(vendor, servers, sqlite):
    set_database("default", getattr(servers, vendor).database("unmigrated"))
    with pytest.raises(ImproperlyConfigured, match=r"manage\.py migrate django_dlock"):
        is_free("a")


def test_idle_connections_are_closed(sql_store, monkeypatch):
    assert is_free("a")
    pool = get_backend("default")._pool
    assert pool.is_open
    monkeypatch.setattr("django_dlock.backends.database.backend.IDLE_TIMEOUT", 0)
    wait_until(lambda: not pool.is_open, "the connections to close", 20)
    assert is_free("a")


def test_the_models_and_the_migrations_agree(sqlite):
    call_command("makemigrations", "django_dlock", check=True, dry_run=True, verbosity=0)


USERS_TESTS = """
import multiprocessing

import django
from django.db import transaction
from django.test import TestCase, TransactionTestCase
from django_dlock import LockBusy, distributed_lock
from tests.app.models import Event

if django.VERSION < (6, 0):  # Its parallel runner cannot use Python's default, the fork server.
    multiprocessing.set_start_method("fork", force=True)

class Checks:
    def test_lock(self):
        with transaction.atomic(), distributed_lock("a"):
            Event.objects.create(label="x")
            with self.assertRaises(LockBusy):
                distributed_lock("a", wait=0.1).acquire()
        distributed_lock("a", wait=0).acquire().release()

    def test_guarded(self):
        with distributed_lock("a", atomic=True, wait=0):
            Event.objects.create(label="x")

    async def test_async(self):
        async with distributed_lock("a", wait=0):
            await Event.objects.acreate(label="x")

class Wrapped(Checks, TestCase): ...
class Flushed(Checks, TransactionTestCase): ...
"""


def run_python(arguments, variables):
    result = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    ("vendor", "runner"),
    [
        ("sqlite", "django test --parallel 2"),
        ("sqlite file", "pytest -q -p no:cacheprovider -c /dev/null"),
        ("postgres", "django test --parallel 2"),
        ("postgres", "pytest -q -p no:cacheprovider -c /dev/null"),
        ("mariadb", "django test"),
    ],
)
def test_a_users_own_suite_needs_no_set_up_and_tears_down(vendor, runner, servers, tmp_path):
    (tmp_path / "test_shop.py").write_text(USERS_TESTS)
    if vendor.startswith("sqlite"):
        entry = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "real.sqlite3")}
        entry["TEST"] = {"NAME": str(tmp_path / "test.sqlite3") if "file" in vendor else None}
    else:
        entry = getattr(servers, vendor).database("users")
    variables = {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "DLOCK_TEST_SETTINGS": json.dumps({"DATABASES": {"default": entry}, "DLOCK": None}),
        "PYTHONPATH": str(Path(__file__).parents[3]),
    }
    printed = run_python(["-m", *runner.split(), str(tmp_path)], variables)
    assert "Ran 6 tests" in printed or "6 passed in" in printed
    assert not list(tmp_path.glob("*.sqlite3*"))
    with servers.postgres.connect() as connection:
        assert not connection.execute("SELECT FROM pg_database WHERE datname ~ '^test_'").rowcount
