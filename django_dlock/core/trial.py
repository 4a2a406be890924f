"""Doing once all that locks do to a store, to find what it withholds before a real lock does."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

from django_dlock.backends.base import Backend
from django_dlock.backends.rules import Bid
from django_dlock.core.acquire import wait_for
from django_dlock.core.grant import Grant
from django_dlock.core.holder import describe
from django_dlock.core.lease import Lease
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import new_token, now

TTL = 10.0
#: For a subscription to begin, and then for its message.
PATIENCE = 1.0


def try_out(backend: Backend) -> bool:
    """Take a lock, wait for it, and hand it on. Return False if the waiter was left asleep."""
    name, user, source = f"check:{new_token()}", Lease(), describe("command", "check")
    holder, waiter = (Grant(backend, Bid(name, new_token(), TTL, source), user) for _ in range(2))
    with ExitStack() as stack:
        for grant in (holder, waiter):
            stack.callback(_clean_up, grant)
        run(wait_for(holder, give_up=-math.inf))
        subscribed = backend.should_wake and _soon(backend.wakes_waiters)
        woken = backend.waiters.join((backend, name), waiter.bid.token)
        if not waiter.ask(stay=True):
            raise backend.alias.refuse("the store has granted one lock twice.")
        if not (all(backend.renew([holder.bid])) and backend.release(holder.hand_on())):
            raise backend.alias.unavailable("it has lost a lock")
        was_woken = subscribed and _soon(lambda: woken.is_set)
        run(wait_for(waiter, give_up=now() + TTL))
        backend.release(waiter.hand_on())
    backend.read()
    backend.sweep()
    return was_woken or not backend.should_wake


def _soon(condition: Callable[[], bool]) -> bool:
    give_up = now() + PATIENCE
    while not condition() and now() < give_up:
        time.sleep(0.01)
    return condition()


def _clean_up(grant: Grant) -> None:
    if not grant.ended:
        grant.backend.release_later(grant.hand_on())
