"""What runs in the buyers' processes. Each talks to the sale over a pipe of its own."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

from django.db import connection
from django.test import override_settings

from django_dlock import LockError
from example_project.shop.models import Product
from example_project.shop.stock import call_payment_provider, purchase

from .naive import TryLater
from .rungs import RUNGS, lock_name
from .stores import Store

THREADS = 2


@dataclass(frozen=True)
class Errand:
    rung: str
    store: Store
    product_id: int
    #: Replaces the database's own port.
    database_port: int | None = None

    def settle_in(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the sale ends its buyers.
        if self.database_port:
            connection.settings_dict["PORT"] = self.database_port
        override_settings(DLOCK=self.store.dlock_setting()).enable()
        logging.disable(logging.ERROR)  # Lost locks are the point here, and no news.

    def buy(self, work: Callable[[Product], None] = call_payment_provider) -> bool:
        """Make one attempt, and say whether it led to an order."""
        try:
            with RUNGS[self.rung].lock(lock_name(self.product_id), self.store):
                return purchase(self.product_id, work) is not None
        except LockError, TryLater:
            return False


def first_buyer(pipe: Connection, errand: Errand) -> None:
    """Make one purchase, pausing between its read and its write until told to go on."""

    def pause(product: Product) -> None:
        pipe.send("holding")
        pipe.recv()

    errand.settle_in()
    pipe.send("ready")
    pipe.recv()
    errand.buy(work=pause)
    pipe.send("done")


def rival(pipe: Connection, errand: Errand, clock_ahead: float) -> None:
    """Buy again and again from the first message to the second; then send the longest wait."""
    errand.settle_in()
    if clock_ahead:
        _put_clock_ahead(clock_ahead)
    connected = threading.Barrier(THREADS + 1, timeout=60)
    opened, closed = threading.Event(), threading.Event()

    def shop() -> float:
        connection.ensure_connection()
        connected.wait()
        opened.wait()
        waits = []
        since = time.monotonic()
        while not closed.is_set():
            if errand.buy():
                waits.append(time.monotonic() - since)
                since = time.monotonic()
            else:
                closed.wait(0.01)
        # A buyer who was starved until the end has waited too.
        return max([*waits, time.monotonic() - since])

    with ThreadPoolExecutor(THREADS) as pool:
        shoppers = [pool.submit(shop) for _ in range(THREADS)]
        try:
            connected.wait()
            pipe.send("ready")
            pipe.recv()
            opened.set()
            pipe.recv()
        finally:
            closed.set()
            opened.set()
        pipe.send(max(shopper.result() for shopper in shoppers))


def _put_clock_ahead(seconds: float) -> None:
    """Shift `time.time` and `time.time_ns`, under every name that they were imported by."""
    real, real_ns = time.time, time.time_ns
    shifted = {
        id(real): lambda: real() + seconds,
        id(real_ns): lambda: real_ns() + int(seconds * 1e9),
    }
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if id(value) in shifted:
                setattr(module, name, shifted[id(value)])
