"""A write that is held up on its way lands within the lease or not at all."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
from django.db import OperationalError, connection, connections, transaction
from django.db.transaction import atomic

from django_dlock import LockLost, distributed_lock, resume_lease
from django_dlock.db import guard
from django_dlock.runtime.process import now
from lab import Proxy, wait_until
from lab.proxy import COMMIT
from tests.app.models import Account, Order
from tests.db.support import committed, write
from tests.support.children import in_thread
from tests.support.docs import ROOT
from tests.support.locks import is_free, until_lost
from tests.support.servers import set_database
from tests.support.stores import make_store

TTL = 2
#: From this ttl on, MySQL's timer is enough. Below it, the commit carries a condition.
WHOLE_SECONDS = 3.5
UPDATE = rb"UPDATE .app_account"
MODES = {"autocommit": nullcontext, "transaction": atomic}


class Host:
    """This process as a holder's host, whose links can fail. The aliases "direct" have none."""

    def __init__(self, to_database, to_store):
        self.to_database = to_database
        self.to_store = to_store

    def lose_network(self, at, holder, *args):
        """Start a holder, and go silent as it sends that request. Return its future."""
        reached = self.to_database.blackhole_at(at)
        future = in_thread(holder, *args)
        wait_until(lambda: reached.is_set() or future.done(), "the holder's request", 30)
        assert reached.is_set(), future.exception()
        self.to_store.blackhole()
        return future

    def heal(self):
        self.to_database.heal()
        self.to_store.heal()


@pytest.fixture
def make_host(servers, stack, use_database, use_store):
    def make_host(vendor, kind="redis"):
        direct = make_store(kind, servers)
        to_store = stack.enter_context(Proxy(direct.server.port))
        store = make_store(kind, servers, to_store.port)
        store.dlock["direct"] = direct.dlock["default"]
        if direct.databases:
            store.databases["direct_locks"] = direct.databases["locks"]
            store.dlock["direct"]["OPTIONS"] = {"database": "direct_locks"}
        use_store(store)
        to_database = stack.enter_context(Proxy(getattr(servers, vendor).port))
        use_database(vendor, PORT=to_database.port)
        set_database("direct", servers.database(vendor, "app_default"))
        stack.callback(set_database, "direct", None)
        Account.objects.create(pk=1, balance=10)
        host = Host(to_database, to_store)
        stack.callback(host.heal)
        return host

    return make_host


@pytest.fixture
def without_the_guard(monkeypatch):
    """Only look at the lease, and then send."""

    def look_and_send(_where, holds, send, *_args, **_kwargs):
        guard.time_left(holds)
        return send()

    monkeypatch.setattr(guard, "execute", look_and_send)
    monkeypatch.setattr(guard, "commit", look_and_send)


def stock():
    return Account.objects.using("direct").get().balance


def sell(using="default"):
    accounts = Account.objects.using(using)
    accounts.update(balance=accounts.get().balance - 1)


def holder(mode, ttl=TTL):
    with distributed_lock("stock", ttl=ttl), MODES[mode]():
        sell()


def rival():
    return distributed_lock("stock", using="direct", wait=30)


def others_sell_five(host, at, *args):
    """Return the holder's error, once the network is back."""
    future = host.lose_network(at, *args)
    for _ in range(5):
        with rival():
            sell("direct")
    host.heal()
    return future.exception(30)


@pytest.mark.parametrize("at", [UPDATE, COMMIT], ids=["update", "commit"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("vendor", "kind", "ttl"),
    [
        ("postgres", "redis", TTL),
        ("postgres", "postgres", TTL),
        ("pgbouncer", "redis", TTL),
        ("mariadb", "redis", TTL),
        ("mariadb", "mariadb", WHOLE_SECONDS),
    ],
)
def test_a_write_that_the_network_holds_up_does_not_land(make_host, vendor, kind, ttl, mode, at):
    error = others_sell_five(make_host(vendor, kind), at, holder, mode, ttl)
    assert isinstance(error, LockLost)
    assert stock() == 5


@pytest.mark.usefixtures("without_the_guard")
def test_without_the_guard_a_late_update_undoes_five_sales(make_host):
    others_sell_five(make_host("postgres"), UPDATE, holder, "autocommit")
    assert stock() == 9


@pytest.mark.usefixtures("without_the_guard")
def test_without_the_guard_a_late_commit_lands_under_the_next_holder(make_host):
    host = make_host("postgres")
    future = host.lose_network(COMMIT, holder, "transaction")
    with rival():
        assert stock() == 10
        host.heal()
        future.exception(30)
        assert stock() == 9


def after_the_block():
    with atomic(), distributed_lock("stock", ttl=TTL):
        sell()


def by_hand():
    transaction.set_autocommit(False)
    distributed_lock("stock", ttl=TTL)(sell)()
    transaction.commit()


@distributed_lock("stock", ttl=TTL)
def in_plain_sql():
    with connection.cursor() as cursor:
        cursor.execute("BEGIN")
        sell()
        cursor.execute("COMMIT")


@distributed_lock("stock", ttl=TTL)
def many():
    with connection.cursor() as cursor:
        cursor.executemany("UPDATE app_account SET balance = %s", [[9], [8]])


def locked(key="stock", **terms):
    return distributed_lock(key, ttl=TTL, **terms)(sell)


def from_a_ticket():
    with resume_lease(distributed_lock("stock", ttl=TTL).acquire().detach(30)):
        sell()


@distributed_lock("stock", ttl=TTL)
def generator():
    yield sell()


HOLDERS = {
    "commit after the block": after_the_block,
    "manual commit": by_hand,
    "COMMIT in plain SQL": in_plain_sql,
    "executemany": many,
    "atomic=True": locked(atomic=True),
    "semaphore": locked(limit=2),
    "reader": locked(shared=True),
    "several keys": locked(["shelf", "stock"]),
    "ticket": from_a_ticket,
    "generator": lambda: list(generator()),
}


@pytest.mark.parametrize(
    ("vendor", "way"),
    [("postgres", way) for way in HOLDERS] + [("mariadb", way) for way in list(HOLDERS)[:4]],
)
def test_every_kind_of_holder_is_guarded(make_host, vendor, way):
    error = others_sell_five(make_host(vendor), COMMIT, HOLDERS[way])
    assert isinstance(error, LockLost)
    assert stock() == 5


def test_a_lock_that_only_saves_work_is_not_guarded(make_host):
    assert others_sell_five(make_host("postgres"), UPDATE, locked(on_lost="log")) is None
    assert stock() == 9


def test_a_commit_on_mysql_is_refused_after_a_lease_of_less_than_a_second(make_host):
    host, leases = make_host("mariadb"), []

    def brief():
        with distributed_lock("stock") as lease, atomic():
            sell()
            [hold] = lease.grants
            hold.due = hold.deadline = now() + 0.6  # As near the end of max_hold.
            leases.append(lease)

    future = host.lose_network(COMMIT, brief)
    until_lost(leases[0])
    host.heal()
    assert isinstance(future.exception(30), LockLost)
    assert stock() == 10


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
@pytest.mark.parametrize("mode", MODES)
def test_a_holder_is_not_told_that_a_commit_failed_if_it_may_have_landed(make_host, vendor, mode):
    host = make_host(vendor)
    future = host.lose_network(rb"\bCOMMIT\b", holder, mode, WHOLE_SECONDS)
    host.to_database.drop_replies()
    with rival():
        assert stock() == 9
    host.to_database.cut()
    host.to_store.heal()
    error = future.exception(30)
    assert isinstance(error, LockLost)
    assert "may have gone through" in str(error)


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_name_stays_taken_while_an_abandoned_commit_can_still_land(make_host, vendor):
    host = make_host(vendor)
    future = host.lose_network(COMMIT, holder, "transaction", 30)
    host.to_store.heal()
    host.to_database.cut()
    assert isinstance(future.exception(30), OperationalError)  # The lease is not at fault.
    assert not is_free("stock")


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_broken_connection_frees_the_name_at_once_if_no_commit_was_sent(make_host, vendor):
    host = make_host(vendor)
    future = host.lose_network(UPDATE, holder, "autocommit", 30)
    host.to_store.heal()
    host.to_database.cut()
    assert isinstance(future.exception(30), OperationalError)
    assert is_free("stock")
    assert stock() == 10


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
@pytest.mark.parametrize("mode", MODES)
def test_the_connection_works_again_after_a_refused_commit(make_host, vendor, mode):
    def lose_and_go_on():
        with pytest.raises(LockLost):
            holder(mode)
        write("plain")
        atomic(write)("atomic")

    assert others_sell_five(make_host(vendor), COMMIT, lose_and_go_on) is None
    assert committed() == ["atomic", "plain"]


def rows_are_awaited():
    with connections["direct"].cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write_to_it", [sell, lambda: Order.objects.create(account_id=1)])
def test_a_write_that_waited_for_a_row_lock_past_the_lease_does_not_land(
    make_host, mode, write_to_it
):
    """A foreign key waits for its row as late as the commit."""
    host = make_host("postgres")

    def waiting_holder():
        with distributed_lock("stock", ttl=TTL), MODES[mode]():
            write_to_it()

    with atomic("direct"):
        Account.objects.using("direct").select_for_update().get()
        future = in_thread(waiting_holder)
        wait_until(rows_are_awaited, "the holder to wait", 20)
        host.to_store.blackhole()
        in_thread(lambda: rival().acquire().release()).result(30)
    host.heal()
    assert isinstance(future.exception(30), LockLost)
    assert (stock(), Order.objects.count()) == (10, 0)


ON_PSYCOPG2 = """
import sys
sys.modules["psycopg"] = None
from django.db.backends.postgresql import psycopg_any
import django.db.backends.postgresql.base
assert not psycopg_any.is_psycopg3
del sys.modules["psycopg"]  # The lab needs it.
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.timeout(300)
def test_the_guard_works_on_the_older_driver_too():
    chosen = (
        "(postgres-redis or pgbouncer-redis or landed or abandoned or postgres-COMMIT or "
        "test_live_holder.py and postgres) and not (mariadb or psycopg3 or ten_times)"
    )
    files = [__file__, "tests/db/test_live_holder.py"]
    result = subprocess.run(
        [sys.executable, "-c", ON_PSYCOPG2, *files, "-q", "-k", chosen, "-p", "no:cacheprovider"],
        cwd=ROOT,
        env={**os.environ, "DJANGO_SETTINGS_MODULE": "tests.settings"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
