"""The whole of taking a lock: re-entering, asking, waiting in line, and giving up."""

import math

from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.base import HEARTBEAT, Backend, Call
from django_dlock.backends.grace import GRACE, TRUST
from django_dlock.backends.rules import SECOND, Bid
from django_dlock.core.grant import Grant
from django_dlock.core.holder import Holder
from django_dlock.core.lease import Lease, entered, own_leases
from django_dlock.core.options import Options
from django_dlock.core.renewer import renew
from django_dlock.core.scopes import AskScope, stored_name
from django_dlock.core.settings import get_backend
from django_dlock.core.transactions import begun, open_transactions
from django_dlock.errors import LockBusy, LockError, LockUnavailable
from django_dlock.runtime.events import Wait
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import new_token, now
from django_dlock.signals import announce, lock_busy, logger

OUTAGE_PAUSE = 0.1
#: How far beyond its `wait` a caller rides out grace periods that follow one another.
LONGEST_PAUSE = 4 * GRACE


def acquire(
    lease: Lease,
    options: Options,
    names: tuple[str, ...],
    holder: str,
    default_wait: float | None = None,
    reenter: bool = True,
) -> Flow[Lease]:
    """Give a new lease all the names or none. They are sorted, so two callers cannot deadlock."""
    backend, started = get_backend(options.using), now()
    wait = default_wait if options.wait is None else options.wait
    give_up = started + (backend.alias.wait if wait is None else wait)
    ttl = min(options.ttl or backend.alias.ttl, options.max_hold)
    if backend.alias.scope:
        scope = yield AskScope(backend.alias)
        names = tuple(stored_name(scope, name) for name in names)
    # First, so that none of these changes hands while we wait for another name.
    ours = _held_already(backend, names, options, reenter) if entered.get() or begun.get() else {}
    lease.share(ours.values())
    try:
        for name in names:
            if name not in ours:
                bid = Bid(name, new_token(), ttl, holder, options.shared, options.limit)
                lease.grants += (grant := Grant(backend, bid, lease),)
                give_up = yield from wait_for(grant, give_up)
        new = lease.grants[len(ours) :]
        for grant in new:
            grant.start_holding(options.min_hold, options.max_hold, started)
        if new and options.min_hold > ttl:  # It has to outlast even a holder that dies.
            yield Call(backend, new[0].bid.name, _confirm_min_hold, new)
        if options.on_lost:
            lease.on_lost = [options.on_lost]
        if options.raises_if_lost:
            lease.raise_if_lost()
        return lease
    except BaseException as error:
        # A store that is down is not waited for a second time, and a closing flow cannot wait.
        hurried = isinstance(error, LockUnavailable | ImproperlyConfigured | GeneratorExit)
        yield from lease.withdraw(in_background=hurried)
        if isinstance(error, LockBusy):
            logger.debug("The lock %r on %r is busy.", error.name, options.using)
            details = {"name": error.name, "using": options.using, "waited": now() - started}
            announce(lock_busy, type(backend), **details)
        raise


def wait_for(grant: Grant, give_up: float) -> Flow[float]:
    """Repeat the bid until it is granted or it is too late. The last one also leaves the queue.

    A grace period does not count as waiting, so this returns when to give up from now on.
    """
    backend, name = grant.backend, grant.bid.name
    lock, token = (backend, name), grant.bid.token
    woken = backend.waiters.join(lock, token)
    answered = -math.inf  # So a first bid rides out no outage.
    moved, ahead, was_late = 0.0, -1, False
    last_chance = max(give_up, now()) + LONGEST_PAUSE
    while True:
        asked = now()
        patient = asked < give_up
        stay = patient and backend.waiters.has_place(lock, token)
        try:
            refusal = yield Call(backend, name, grant.ask, stay)
        except LockUnavailable as error:
            if now() > min(give_up, answered + backend.outage):
                raise LockUnavailable(str(error), grant.name) from error
            yield Wait(woken, OUTAGE_PAUSE)
            continue
        answered = now()

        if refusal is None:
            # The ttl counts from before the request. If the answer is old, ask once more.
            left = grant.deadline - answered
            is_fresh = left > grant.ttl * 2 / 3 and answered - asked < TRUST
            if is_fresh or (was_late and left > 0):
                backend.waiters.leave(lock, token)
                grant.begin()
                return give_up
            if was_late:
                raise LockUnavailable("The lock store takes longer to answer than ttl.", grant.name)
        elif refusal.grace:
            if answered > last_chance:
                raise LockUnavailable("The lock store keeps forgetting its locks.", grant.name)
            yield Wait(woken, min(refusal.grace / SECOND + 0.001, HEARTBEAT))
            give_up += now() - asked
        elif not patient:
            grant.report_contention(refused=True)
            busy = LockBusy(f"The lock {grant.name!r} is busy.", grant.name)
            busy.task_id = Holder.parse(refusal.holder).task_id
            raise busy
        elif stay:
            if refusal.ahead != ahead:
                moved, ahead = answered, refusal.ahead
            pause = backend.pause(refusal, stalled=answered - moved)
            yield Wait(woken, min(pause, refusal.expires_in / SECOND + 0.001, give_up - answered))
        else:  # Until one of this process's earlier waiters has left the store's queue.
            yield Wait(woken, give_up - answered)
            answered = now()
        was_late = refusal is None


def _confirm_min_hold(grants: tuple[Grant, ...]) -> None:
    if not renew(list(grants)):
        raise LockUnavailable("The lock store did not confirm min_hold.", grants[0].name)


def _held_already(
    backend: Backend, names: tuple[str, ...], options: Options, reenter: bool
) -> dict[str, Grant]:
    """The caller's own grants of the names, and those that only wait for its transaction to end.

    A lost grant is none: the caller is stopped, or with on_lost="log" has to take the name again.
    """
    held: dict[str, Grant] = {}
    for transaction in open_transactions():
        held |= transaction.idle_grants(backend, names)
    for outer in own_leases() if reenter else ():
        for grant in outer.grants:
            if grant.bid.name in names and grant.backend.alias.name == options.using:
                if not grant.lost:
                    held[grant.bid.name] = grant
                elif outer.guards_sql:
                    raise grant.error()
    for grant in held.values():
        has, wants = grant.bid.limit or math.inf, options.limit or math.inf
        if has != 1 and (grant.bid.shared != options.shared or has > wants):
            role = "a reader" if grant.bid.shared else f"one of {has}"
            message = f"The lock {grant.name!r} is held here as {role}, and would wait for itself."
            raise LockError(message, grant.name)
    return held
