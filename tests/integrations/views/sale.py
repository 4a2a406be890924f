"""Racing, freezing and robbing the shop of shop.py, and what has to hold under every server."""

import os
import signal
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from django_dlock import distributed_lock
from lab import WebServer, wait_until
from lab.processes import is_stopped
from tests.app.models import Account, Event
from tests.support.children import environment, in_thread
from tests.support.locks import is_free, until_free
from tests.support.stores import make_store

SOLD, SOLD_OUT, ERROR = 201, 410, 500
BUYERS = 8


def connect(server, path):
    connection = HTTPConnection(server.host, server.port, timeout=90)
    connection.request("POST", f"/{path}")
    return connection


def visit(server, path):
    with closing(connect(server, path)) as connection:
        return connection.getresponse().status


class Shop(WebServer):
    def __init__(self, servers, server, vendor, backend, without=""):
        self.vendor = vendor
        self.store = make_store("redis" if backend == "redis" else vendor, servers)
        data = {**servers.database(vendor, "app_default"), "ATOMIC_REQUESTS": True}
        if server == "gunicorn":
            data["CONN_MAX_AGE"] = None
        variables = environment(
            DATABASES={"default": data, **self.store.databases},
            DLOCK=self.store.dlock,
            ROOT_URLCONF="tests.integrations.views.shop",
            MIDDLEWARE=[],
        )
        app = "tests.integrations.views.shop:" + ("wsgi" if server == "gunicorn" else "asgi")
        variables["SHOP_WITHOUT"] = without
        super().__init__(app, server=server, workers=2, threads=BUYERS, env=variables)

    connect, visit = connect, visit

    def sell_out(self, view, units):
        """Return by how many units the stock was oversold, and how often each status came."""

        def buyer():
            statuses = [self.visit(view)]
            while statuses[-1] != SOLD_OUT and time.monotonic() < closing_time:
                statuses.append(self.visit(view))
            return statuses

        stock(units)
        closing_time = time.monotonic() + 90
        buyers = [in_thread(buyer) for _ in range(BUYERS)]
        statuses = Counter(status for each in buyers for status in each.result(100))
        return Event.objects.count() - units, statuses

    @contextmanager
    def wiped_ten_times_a_second(self):
        done = threading.Event()

        def wipe():
            # Not for ever: on a slow machine every holder would be overtaken, and none sell.
            for _ in range(20):
                if done.wait(0.1):
                    return
                self.store.wipe()

        wiping = in_thread(wipe)
        try:
            yield
        finally:
            done.set()
            wiping.result(30)

    def buy_while_frozen(self, view, note):
        """Take the lock from a stopped holder, then resume it. Return its status and its sales."""
        stock(1)
        visit = in_thread(self.visit, f"{view}?note={note}")
        pid = int(wait_until(lambda: note.exists() and note.read_text(), "the holder's note", 30))
        wait_until(lambda: is_stopped(pid), "the holder to stop", 30)
        try:
            successor = distributed_lock("stock", wait=30).acquire()
        finally:
            os.kill(pid, signal.SIGCONT)
        with successor:
            return visit.result(30), Event.objects.count()


def stock(units):
    Event.objects.all().delete()
    Account.objects.all().delete()
    Account.objects.create(balance=units)


class UnderARealServer:
    server: str

    @pytest.fixture(
        scope="class",
        params=[(v, b) for v in ("postgres", "mariadb", "sqlite") for b in ("redis", "rows")],
        ids="-".join,
    )
    @classmethod
    def running_shop(cls, request, servers):
        with Shop(servers, cls.server, *request.param) as shop:
            yield shop

    @pytest.fixture
    def shop(self, running_shop, use_database, use_store):
        use_database(running_shop.vendor)
        use_store(running_shop.store)
        return running_shop

    def test_a_sale_under_atomic_requests_sells_exactly_the_stock(self, shop):
        assert shop.sell_out("buy", 200) == (0, {SOLD: 200, SOLD_OUT: BUYERS})

    @pytest.mark.parametrize("view", ["freeze_before_write", "freeze_before_commit"])
    def test_a_holder_that_was_stopped_past_its_lease_commits_nothing(self, shop, view, tmp_path):
        assert shop.buy_while_frozen(view, tmp_path / "pid") == (ERROR, 0)
        assert Account.objects.get().balance == 1
        assert shop.visit("buy") == SOLD

    @pytest.mark.parametrize("view", ["buy_guarded", "buy_guarded_alone"])
    def test_a_guarded_sale_sells_exactly_the_stock_while_the_store_is_wiped(self, shop, view):
        with shop.wiped_ten_times_a_second():
            oversold, statuses = shop.sell_out(view, 12)
        assert (oversold, statuses[SOLD]) == (0, 12)

    def test_a_stream_holds_the_lock_until_its_client_hangs_up(self, shop):
        with closing(shop.connect("export")) as connection, connection.getresponse() as response:
            assert response.readline() == b"row\n"
            assert not is_free("export")
        until_free("export", timeout=8)
