"""What goes wrong during a sale. No condition knows which lock it is up against.

In all but the calm one, a first buyer takes the lock and reads the stock before the rivals come.
If they can buy before it writes, the same unit is sold twice.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .cell import Sale
from .network import database_port
from .rungs import Rung
from .stores import Layout

# Short where the condition has to outlast it, and django_dlock's default elsewhere.
SHORT_EXPIRY = 1
LONG_EXPIRY = 30


def calm(sale: Sale) -> None:
    sale.admit_rivals()


def killed(sale: Sale) -> None:
    sale.admit_first()
    sale.first.kill()
    sale.admit_rivals()


def slow(sale: Sale) -> None:
    sale.admit_first()
    sale.admit_rivals()
    sale.give_rivals_time(2.5 * SHORT_EXPIRY)
    sale.let_first_finish()


def frozen(sale: Sale) -> None:
    sale.admit_first()
    with sale.first.frozen():
        sale.admit_rivals()
        sale.give_rivals_time(2.5 * SHORT_EXPIRY)
    sale.let_first_finish()


def held_up(sale: Sale) -> None:
    assert sale.network
    sale.admit_first()
    sale.network.go_down_at_commit(lambda: sale.first.tell("go on"))
    sale.admit_rivals()
    sale.give_rivals_time(2.5 * SHORT_EXPIRY)
    sale.network.come_back()
    sale.first.listen()


def clock_ahead(sale: Sale) -> None:
    sale.admit_first()
    _work_well_within_the_expiry(sale)


def failover(sale: Sale) -> None:
    assert sale.pair
    sale.pair.stall_replication()
    sale.admit_first(may_be_refused=True)
    sale.pair.fail_over()
    _work_well_within_the_expiry(sale)


def wiped(sale: Sale) -> None:
    sale.admit_first()
    sale.wipe_lock()
    _work_well_within_the_expiry(sale)


def forced(sale: Sale) -> None:
    sale.admit_first()
    sale.delete_lock()
    _work_well_within_the_expiry(sale)


def _work_well_within_the_expiry(sale: Sale) -> None:
    sale.admit_rivals()
    sale.give_rivals_time(4)  # Past django_dlock's grace period, so the lock has to be back.
    sale.let_first_finish()


@dataclass(frozen=True)
class Condition:
    key: str
    description: str
    play: Callable[[Sale], None]
    expiry: int = LONG_EXPIRY
    clock_ahead: float = 0
    fails_over: bool = False
    needs_store: bool = False
    loses_network: bool = False

    def applies_to(self, rung: Rung) -> bool:
        if self.loses_network:
            return database_port() is not None
        if self.fails_over:
            return rung.layout.uses_redis
        return not (self.needs_store and rung.layout is Layout.NONE)


CONDITIONS = {
    condition.key: condition
    for condition in [
        Condition("calm", "nothing goes wrong", calm),
        Condition("killed", "a holder is killed", killed, SHORT_EXPIRY),
        Condition("slow", "a holder's work outlasts the expiry", slow, SHORT_EXPIRY),
        Condition("frozen", "a holder is frozen past the expiry and resumes", frozen, SHORT_EXPIRY),
        Condition(
            "network",
            "a holder's network is down past the expiry, with its commit on the way",
            held_up,
            SHORT_EXPIRY,
            loses_network=True,
        ),
        Condition("clock", "one rival's clock is a minute ahead", clock_ahead, clock_ahead=60),
        Condition(
            "failover",
            "the Redis primary dies with a write that its replica never got",
            failover,
            fails_over=True,
        ),
        Condition("wiped", "the store is emptied while a holder works", wiped, needs_store=True),
        Condition("forced", "an operator deletes the holder's lock", forced, needs_store=True),
    ]
}
