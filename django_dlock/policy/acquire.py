"""The whole of taking a lock: re-entering, asking, waiting in line, and giving up."""

import math

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import Backend
from django_dlock.backends.rules import SECOND, Answer, Bid, Refusal
from django_dlock.errors import LockBusy, LockError, LockUnavailable
from django_dlock.policy.conf import get_backend
from django_dlock.policy.hold import Hold, release_unused
from django_dlock.policy.holder import Holder
from django_dlock.policy.keeper import keeper
from django_dlock.policy.lease import Lease
from django_dlock.policy.ownership import entered, own_leases
from django_dlock.policy.terms import Terms
from django_dlock.policy.transactions import begun, open_transactions
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import new_token, now
from django_dlock.runtime.waiting import Bell, Gate, Listen
from django_dlock.signals import announce, lock_acquired, lock_busy, logger

#: A waiter repeats its bid this often, well within the time for which the store keeps its place.
HEARTBEAT = 0.8
OUTAGE_PAUSE = 0.1

#: So many of a process's waiters for one name stand in the store's queue. The others wait here,
#: and join it by the time at which they first asked.
PLACES = 8


def take(
    terms: Terms,
    names: tuple[str, ...],
    holder: str,
    wait: float | None = None,
    reenter: bool = True,
) -> Flow[Lease]:
    """Take all the names or none. They are sorted, so two callers cannot deadlock.

    `wait` applies if the terms have none.
    """
    backend = get_backend(terms.using)
    if terms.wait is not None:
        wait = terms.wait
    started = now()
    give_up = started + (backend.alias.wait if wait is None else wait)
    ours = _held_already(backend, names, terms, reenter) if entered.get() or begun.get() else None
    # Made first, so that none of our holds changes hands while we wait for another name.
    lease = Lease(tuple(ours.values()) if ours else (), terms.raises_if_lost)
    try:
        for name in names:
            if not ours or name not in ours:
                hold = yield from _win(backend, name, terms, holder, give_up)
                hold.leases = 1
                lease.holds += (hold,)
        if terms.timed or lock_acquired.receivers or ours or len(names) > 1:
            yield from _begin(lease, len(ours or ()), terms, started)
        return lease
    except BaseException as error:
        for hold in lease.holds:
            hold.leases -= 1
        yield from release_unused(lease.holds, isinstance(error, GeneratorExit | LockUnavailable))
        if isinstance(error, LockBusy):
            logger.debug("The lock %r on %r is busy.", error.name, terms.using)
            details = {"name": error.name, "using": terms.using, "waited": now() - started}
            announce(lock_busy, type(backend), **details)
        raise


def _begin(lease: Lease, reentered: int, terms: Terms, started: float) -> Flow[None]:
    """The grant is complete. The first `reentered` holds were ours before."""
    new = lease.holds[reentered:]
    lease.holds = tuple(sorted(lease.holds, key=lambda hold: hold.bid.name))
    for hold in new:
        hold.limit_to(terms.min_hold, terms.max_hold)
        if lock_acquired.receivers:
            announce(lock_acquired, type(hold.backend), waited=now() - started, **hold.details())
    try:
        if new and terms.min_hold > new[0].ttl:  # It has to outlast even a holder that dies.
            yield from _renew_now(new)
        if terms.raises_if_lost:
            lease.check()
    except BaseException:
        for hold in new:
            hold.limit_to(0, terms.max_hold)  # No work was done that must not be repeated.
        raise


def _renew_now(holds: tuple[Hold, ...]) -> Flow[None]:
    sent = now()
    answers = yield from holds[0].backend.renew([hold.renewal(sent) for hold in holds])
    for hold, answer in zip(holds, answers, strict=True):
        hold.renewed(sent, answer)
        if answer is None:
            raise LockUnavailable("The lock store did not confirm min_hold.", hold.bid.name)


def _win(backend: Backend, name: str, terms: Terms, holder: str, give_up: float) -> Flow[Hold]:
    ttl = terms.ttl or backend.alias.ttl
    if terms.timed:
        ttl = min(ttl, terms.max_hold)
    bid = Bid(name, new_token(), ttl, holder, terms.shared, terms.limit)
    backend.used, bids, sent = True, backend.bids, now()
    patient = give_up > sent
    # The first bidder for a name, who is usually the only one, needs no gate.
    first = backend.first_bids.setdefault(name, bid) is bid
    gate = backend.gates.setdefault(name, Gate(PLACES - 1)) if patient and not first else None
    turn = gate.join() if gate else None
    try:
        bids[bid.token] = bid
        bid.queue = patient and turn is None
        answer = yield from backend.acquire(bid)
        if type(answer) is Refusal and patient:
            sent, answer = yield from _wait_in_line(backend, bid, answer, turn, give_up)
        if now() - sent > ttl / 3 and type(answer) is int:
            # The lease counts from before the request, so little of it may be left: ask again.
            bid.queue, sent = False, now()
            answer = yield from backend.acquire(bid)
            if now() - sent > ttl:
                raise LockUnavailable("The lock store takes longer to answer than ttl.")
    except BaseException as error:
        yield from _withdraw(backend, bid, error)
        raise
    finally:
        del bids[bid.token]
        if first:
            del backend.first_bids[name]
        elif gate:
            gate.leave(turn)
    if not isinstance(answer, int):
        busy = LockBusy(f"The lock {name!r} is busy.", name)
        busy.task_id = Holder.parse(answer.holder).task_id
        raise busy
    bid.fence = answer
    return Hold(backend, bid, ttl, sent)


def _wait_in_line(
    backend: Backend, bid: Bid, refusal: Refusal, turn: Bell | None, give_up: float
) -> Flow[tuple[float, Answer]]:
    """Repeat the bid until it is granted or it is too late. Return when it was last sent, too."""
    bid.since = refusal.since
    if turn:
        yield Listen(turn, give_up - now())
    in_line = turn is None
    answered = now() if in_line else -math.inf
    while True:
        sent = now()
        # The last bid also leaves the queue.
        bid.queue = sent < give_up
        try:
            if in_line and bid.queue:
                pause = min(HEARTBEAT, give_up - sent, refusal.expires_in / SECOND + 0.001)
                answer = yield from backend.wait(bid, refusal, pause)
            else:
                answer = yield from backend.acquire(bid)
        except LockUnavailable:
            if now() > min(give_up, answered + backend.outage):
                raise
            in_line = False
            yield Listen(bid, OUTAGE_PAUSE)
            continue
        if isinstance(answer, int) or not bid.queue:
            return sent, answer
        refusal, in_line, answered = answer, True, now()


def _withdraw(backend: Backend, bid: Bid, error: BaseException) -> Flow[None]:
    """The store may have granted or queued a bid whose answer we never saw."""
    if isinstance(error, LockUnavailable):
        error.args, error.name = (str(error), bid.name), bid.name
    if isinstance(error, LockUnavailable | GeneratorExit):
        keeper().abandon(backend, bid)
    elif not isinstance(error, ImproperlyConfigured):
        try:
            yield from backend.release(bid)
        except BaseException as second:
            keeper().abandon(backend, bid)
            if not isinstance(second, Exception):
                raise


def _held_already(
    backend: Backend, names: tuple[str, ...], terms: Terms, reenter: bool
) -> dict[str, Hold]:
    """The caller's own holds on the names, and those that only wait for its transaction to end.

    A lost hold is none: the caller is stopped, or with on_lost="log" has to take the name again.
    """
    held = {
        name: hold
        for transaction in open_transactions()
        for name in names
        if (hold := transaction.holds.get((backend, name)))
        and not (hold.leases or hold.inherited or hold.lost)
    }
    wanted = set(names)
    for lease in own_leases() if reenter else ():
        for hold in lease.holds:
            if hold.bid.name in wanted and hold.backend.alias.name == terms.using:
                if not hold.lost:
                    held[hold.bid.name] = hold
                elif lease.guards_sql:
                    raise hold.error()
    for name, hold in held.items():
        has, wants = hold.bid.limit or math.inf, terms.limit or math.inf
        if has != 1 and (hold.bid.shared != terms.shared or has > wants):
            role = "a reader" if hold.bid.shared else f"one of {has}"
            message = f"The lock {name!r} is held here as {role}, and would wait for itself."
            raise LockError(message, name)
    return held
