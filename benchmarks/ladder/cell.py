"""One sale: one lock, one condition, real processes. The result comes from the orders table."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.db.models import Max
from django.utils import timezone

from example_project.sale.premises import product_on_sale
from example_project.shop.stock import tally
from lab import wait_until

from . import buyers
from .network import Network
from .rungs import Rung, lock_name
from .stores import FailingPair, Store, start_redis

if TYPE_CHECKING:
    from .conditions import Condition

# Far longer than a grace period, or the expiry that any condition leaves a dead holder.
STALLED_AFTER = 5
OVERLAP = 10


class BuyerFailed(Exception):
    pass


@dataclass(frozen=True)
class Terms:
    stock: int
    work_ms: int
    processes: int


@dataclass(frozen=True)
class Outcome:
    rung: str
    condition: str
    stock: int
    sold: int
    oversold: int
    stalled: bool
    sales_per_second: float
    worst_wait: float


class Buyer:
    """A buyer's process, seen from outside."""

    def __init__(self, stack: ExitStack, role: Callable[..., None], *arguments: object) -> None:
        # Not a plain fork: this process has threads and open connections.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.ladder.preload"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=role, args=[theirs, *arguments], daemon=True)
        self._process.start()
        theirs.close()
        stack.callback(self.kill)

    def tell(self, message: str) -> None:
        with suppress(BrokenPipeError):  # The next listen() reports it.
            self._pipe.send(message)

    def listen(self) -> Any:
        with suppress(EOFError, ConnectionResetError):
            if self._pipe.poll(60):
                return self._pipe.recv()
        raise BuyerFailed(f"The buyer in process {self._process.pid} crashed or hangs.")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Sale:
    """The stage on which a condition plays: a first buyer, its rivals, and the servers."""

    def __init__(self, stack: ExitStack, rung: Rung, condition: Condition, terms: Terms) -> None:
        self._rung = rung
        self._condition = condition
        self._product = stack.enter_context(product_on_sale(terms.stock, terms.work_ms))
        self.pair = FailingPair(stack) if condition.fails_over else None
        self._store = Store(
            rung.layout, condition.expiry, start_redis(rung.layout, stack, self.pair)
        )
        errand = buyers.Errand(rung.key, self._store, self._product.pk)
        self.network = Network(stack, errand) if condition.loses_network else None
        self.first = Buyer(
            stack, buyers.first_buyer, self.network.errand if self.network else errand
        )
        self._first_is_holding = False
        self._rivals = [
            Buyer(stack, buyers.rival, errand, condition.clock_ahead if number == 0 else 0)
            for number in range(terms.processes)
        ]
        rung.warm_up(self._store)
        for buyer in (self.first, *self._rivals):
            buyer.listen()

    def admit_first(self, may_be_refused: bool = False) -> None:
        """Return once the first buyer holds the lock and has read the stock."""
        self.first.tell("go")
        self._first_is_holding = self.first.listen() == "holding"
        if not (self._first_is_holding or may_be_refused):
            raise BuyerFailed("The first buyer was refused a lock that nobody held.")

    def admit_rivals(self) -> None:
        self._opened = timezone.now()
        for rival in self._rivals:
            rival.tell("go")

    def give_rivals_time(self, seconds: float) -> None:
        """Wait that long, or until they have clearly got past the first buyer."""
        with suppress(TimeoutError):
            wait_until(lambda: self._product.orders.count() >= OVERLAP, "rivals to buy", seconds)

    def let_first_finish(self) -> None:
        if self._first_is_holding:
            self.first.tell("go on")
            self.first.listen()

    def wipe_lock(self) -> None:
        self._rung.wipe(lock_name(self._product.pk), self._store)

    def delete_lock(self) -> None:
        self._rung.delete(lock_name(self._product.pk), self._store)

    def finish(self) -> Outcome:
        """Let the sale run until it sells out or stalls, and count."""
        sold, last_sale_seen = 0, time.monotonic()
        while (counted := tally(self._product.pk)).stock:
            if counted.sold > sold:
                sold, last_sale_seen = counted.sold, time.monotonic()
            elif time.monotonic() - last_sale_seen > STALLED_AFTER:
                break
            time.sleep(0.05)
        for rival in self._rivals:
            rival.tell("stop")
        worst_wait = max(rival.listen() for rival in self._rivals)

        counted = tally(self._product.pk)
        last_order = self._product.orders.aggregate(at=Max("placed_at"))["at"]
        rate = counted.sold / (last_order - self._opened).total_seconds() if last_order else 0
        return Outcome(
            rung=self._rung.key,
            condition=self._condition.key,
            stock=counted.supplied,
            sold=counted.sold,
            oversold=counted.oversold,
            stalled=counted.sold < counted.supplied,
            sales_per_second=rate,
            worst_wait=worst_wait,
        )


def run_cell(rung: Rung, condition: Condition, terms: Terms) -> Outcome:
    with ExitStack() as stack:
        logging.disable(logging.WARNING)  # Wiping a lock is logged, into our progress lines.
        stack.callback(logging.disable, logging.NOTSET)
        sale = Sale(stack, rung, condition, terms)
        condition.play(sale)
        return sale.finish()
