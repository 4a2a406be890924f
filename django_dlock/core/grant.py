"""One name's state in this process, from the first bid until the store has let it go.

    asking --ask()--> held --release()--> ended
                       |
                       +--> lost: a renewal was refused, or our own deadline passed

Only the methods here change it. Its users, the leases and transactions that rely on it, are
referred to weakly. Whenever none is left that is still active, the renewer releases it. That is
what cleans up after an exception from a signal handler, wherever it lands.
"""

import os
from collections.abc import Iterable
from math import inf
from typing import Any, Protocol
from weakref import ref

from django.core.exceptions import ImproperlyConfigured
from django.dispatch import Signal

from django_dlock.backends.base import Backend, Call
from django_dlock.backends.grace import LOOK_INTERVAL
from django_dlock.backends.rules import WAITER_TTL, Bid, Refusal
from django_dlock.backends.server import Server
from django_dlock.core.holder import with_kind
from django_dlock.core.scopes import plain_name
from django_dlock.errors import LockLost, LockUnavailable
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import new_token, now, per_process
from django_dlock.runtime.workers import never_blocks
from django_dlock.signals import announce, lock_acquired, lock_lost, lock_released, logger

#: The part of a ttl that we rely on. The rest allows for a store whose clock runs faster.
TRUSTED = 0.99
#: A bid that got no answer may reach the store after its release. So that is repeated this late.
SECOND_RELEASE = 1.0
ANSWER_POLL = 0.005
#: A shorter wait is no incident.
LONG_WAIT = 1.0


class User(Protocol):
    @property
    def active(self) -> bool: ...

    def notice_loss(self) -> None:
        """One of its grants has been lost."""
        return


class Registry:
    """This process's grants, which the renewer goes through."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.grants: dict[str, Grant] = {}
        #: The rests of min_hold that need no renewal. They can be many, so it seldom looks at them.
        self.resting: dict[str, Grant] = {}
        #: When the renewer looks next, unless `changed` is set before.
        self.next_look = inf
        self.changed = Event()

    def everything(self) -> list[Grant]:
        return list((self.grants | self.resting).values())


registry = per_process(Registry)


class Grant:
    #: Since when it has been refused, and who had the name then.
    _kept_out: tuple[float, str] | None = None

    def __init__(self, backend: Backend, bid: Bid, user: User) -> None:
        self.backend = backend
        self.bid = bid
        self.ttl = bid.ttl
        #: On our own clock: when it was granted, until when we trust it, and when to renew it.
        self.granted = self.deadline = self.due = inf
        #: From max_hold, and from min_hold or a commit that may still be on its way.
        self._ends_at, self._kept_until = inf, -inf
        self.ended = self._lost = self._reported = self._expires_if_dropped = False
        #: Whether the store may have its entry, and whether a bid went unanswered.
        self._in_store = self._unanswered = False
        #: What the store said to its release.
        self._was_held = True
        self._mutex = Mutex()
        self._registry = known = registry()
        self._users = [ref(user, self._user_vanished)]
        known.grants[bid.token] = self

    @property
    def name(self) -> str:
        """The name that users know. The store's, with the scope, is the bid's."""
        return plain_name(self.bid.name)

    # Asking.

    def ask(self, stay: bool) -> Refusal | None:
        """Send the bid. If it is refused, it stays in the store's queue or not."""
        bid, sent, unanswered = self.bid, now(), self._unanswered
        bid.queue_for = WAITER_TTL if stay else 0
        self._in_store = self._unanswered = self.backend.used = True
        try:
            answer = self.backend.acquire(bid)
        except LockUnavailable as error:
            self.backend.alias.report("outage", detail=str(error))
            raise
        self._unanswered = unanswered
        if isinstance(answer, Refusal):
            if answer.grace:
                self.backend.alias.report("grace")
            elif not self._kept_out:
                self._kept_out = sent, answer.holder
            bid.since, self._in_store = answer.since, stay or unanswered
            return answer
        bid.fence, self.deadline = answer, sent + self.ttl * TRUSTED
        return None

    def report_contention(self, refused: bool) -> None:
        if self._kept_out:
            since, in_the_way = self._kept_out
            if (waited := now() - since) > LONG_WAIT or refused:
                details: dict[str, Any] = {
                    "caller": self.bid.holder,
                    "waited": waited,
                    "refusals": int(refused),
                }
                self.backend.alias.report("contention", self.bid.name, in_the_way, **details)

    def take_over(self, predecessor: Bid) -> bool:
        """Get it from a ticket or a marker, and not from the queue."""
        self.deadline, self._in_store = now() + self.ttl * TRUSTED, True
        self._in_store = self.backend.transfer(predecessor, self.bid)
        return self._in_store

    def begin(self) -> None:
        """The store has granted it, and enough of its time is left. It is renewed from now on."""
        self.granted = moment = now()
        due = self.deadline - self.ttl * (TRUSTED - 1 / 3)
        if self.backend.forgets and due > moment + LOOK_INTERVAL:
            due = moment + LOOK_INTERVAL  # Its first renewal ties it to the store's mark.
        self.due = due
        if due < self._registry.next_look:
            self._registry.changed.set()
        if self._kept_out:
            self.report_contention(refused=False)

    # Holding.

    @property
    def lost(self) -> bool:
        if not self.ended and now() > self.deadline:
            self._lost = True  # For good, even if a late renewal succeeds.
        return self._lost

    @property
    def sure_until(self) -> float:
        """Until when it is ours even if the store has forgotten it."""
        return (
            self.deadline if self.ended else min(self.deadline, self.backend.sure_until(self.bid))
        )

    def make_sure(self, ahead: float = 0, patience: float = inf) -> float:
        """Return `sure_until`, once it is `ahead` of now, is the lease's end, or is brand new.

        If the store has been silent for too long for that, wait until it answers the renewer.
        """
        began, ask_at, before = now(), -inf, inf
        while not self.lost:
            deadline, until, moment = self.deadline, self.sure_until, now()
            if until > moment + ahead or until >= deadline or until > max(before, moment):
                return until
            before = until
            if moment > began + self.ttl:  # It answers, but every answer is too old on arrival.
                self.report_loss()
            elif moment > began + patience:
                raise LockUnavailable(f"The lock {self.name!r} cannot be confirmed.", self.name)
            elif moment >= ask_at:
                ask_at = moment + LOOK_INTERVAL
                self.renew_now()
            Wait(Event(), ANSWER_POLL).run()
        raise self.error()

    def renew_now(self) -> None:
        if self.due < inf:
            self.due = min(self.due, now())
            self._registry.changed.set()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which it may neither use nor free."""
        return self._registry.pid != os.getpid()

    @property
    def server(self) -> Server:
        return self.backend.server(self.bid.name)

    def users(self) -> list[User]:
        return [user for each in self._users if (user := each()) and user.active]

    def in_use(self) -> bool:
        for each in (known := self._users):
            if (user := each()) and user.active:
                return True
        # Another thread may just have passed it on, to a user that we have missed.
        return known is not self._users and self.in_use()

    def add_user(self, user: User) -> None:
        self._users = [ref(each, self._user_vanished) for each in {*self.users(), user}]

    def _user_vanished(self, _reference: object) -> None:
        if not self.in_use():
            self._registry.changed.set()

    def expire_if_dropped(self) -> None:
        """Its holder may work on without a reference to it, so the name must not be freed early."""
        self._expires_if_dropped = True

    def limit_to(self, min_hold: float, max_hold: float) -> None:
        moment = now()
        self._kept_until, self._ends_at = moment + min_hold, moment + max_hold

    def start_holding(self, min_hold: float, max_hold: float, asked: float) -> None:
        """Every name of its lease is granted."""
        if min_hold or max_hold < inf:
            self.limit_to(min_hold, max_hold)
        if lock_acquired.receivers:
            self.announce(lock_acquired, waited=now() - asked)

    def keep_until(self, moment: float) -> None:
        self._kept_until = max(self._kept_until, moment)

    def renewal(self, moment: float) -> Bid:
        term = min(self.ttl, self._ends_at - moment)
        self.bid.ttl = max(term, self._kept_until - moment, 0.001)
        return self.bid

    def renewed(self, sent: float, answer: bool | None) -> None:
        """`sent` is from before the request, so our deadline comes before the store's."""
        if self.ended or self.lost:
            return
        if answer is None:
            self.due = min(now() + min(self.ttl / 10, 0.5), self.deadline)
        elif not answer:
            self._lost = True
        elif sent + self.ttl < self._ends_at:
            self.deadline, self.due = sent + self.ttl * TRUSTED, sent + self.ttl / 3
        else:
            self.deadline = self.due = sent + (self._ends_at - sent) * TRUSTED

    def error(self) -> LockLost:
        return LockLost(f"The lock {self.name!r} was lost.", self.name)

    def report_loss(self) -> None:
        reported, self._reported, self._lost, self.due = self._reported, True, True, inf
        if self.granted < inf and not reported:
            logger.warning("The lock %r on %r was lost.", self.name, self.backend.alias.name)
            self.backend.alias.report("lost", self.bid.name, self.bid.holder, once=self.bid.token)
            self.announce(lock_lost, held=now() - self.granted)
            for user in self.users():
                user.notice_loss()

    def announce(self, signal: Signal, **details: float) -> None:
        lock = {"name": self.name, "using": self.backend.alias.name, "fence": self.bid.fence}
        announce(signal, type(self.backend), **lock, **details)

    # Ending.

    def release(self, in_background: bool = False) -> Flow[bool]:
        """Free the name, and say whether that failed. It is no error: the work is done."""
        moment, was_ended, failed = now(), self.ended, False
        self._lost |= not was_ended and moment > self.deadline
        self.ended = True
        try:
            if in_background or never_blocks.get():
                self._free_later()
            else:
                yield Call(self.backend, self.bid.name, self._free)
                self._lost |= not self._was_held
        except BaseException as error:
            self._free_later()
            if not isinstance(error, LockUnavailable | ImproperlyConfigured):
                raise
            logger.warning("Could not release the lock %r yet: %r", self.name, str(error))
            self.backend.alias.report("outage", detail=str(error))
            failed = True
        if self._lost:
            self.report_loss()
        if self.granted < inf and lock_released.receivers and not was_ended:
            self.announce(lock_released, held=moment - self.granted)
        return failed

    def abandon(self) -> Flow[None]:
        """For the renewer, when it finds no active user."""
        if self._expires_if_dropped and not self.ended and not any(each() for each in self._users):
            self.hand_on()
        else:
            yield from self.release(in_background=True)

    def hand_on(self) -> Bid:
        """Stop renewing it, and leave its entry to whoever has the bid that is returned."""
        self.ended, self._in_store = True, False
        self._forget()
        return self.bid

    def _free_later(self) -> None:
        self.backend.retries.add(self.bid, self._free)
        self._forget()
        self._registry.changed.set()

    def _free(self) -> None:
        """The holder's thread and the renewer may both come here. Only one asks the store."""
        with self._mutex:
            if self._in_store:
                kept = self._kept_until > now() and self._keep_for_the_rest()
                self._was_held = kept or self.backend.release(self.bid)
                self._in_store = False
                if self._unanswered:
                    self.backend.release_later(self.bid, SECOND_RELEASE)
        self._forget()

    def _keep_for_the_rest(self) -> bool:
        """For the rest of min_hold, pass the lock to an owner who never comes."""
        bid, rest = self.bid, max(self._kept_until - now(), 0.001)
        sent, successor = now(), bid.successor(new_token(), rest, with_kind(bid.holder, "finished"))
        kept = self.backend.transfer(bid, successor)
        if kept and self.backend.forgets:
            Remainder(self.backend, successor, sent)
        return kept

    def _forget(self) -> None:
        if self.granted == inf:
            self.backend.waiters.leave((self.backend, self.bid.name), self.bid.token)
        self._registry.grants.pop(self.bid.token, None)
        self._users = []


class Remainder(Grant, User):
    """The rest of a min_hold, kept only so that it comes back if the store forgets it."""

    def __init__(self, backend: Backend, bid: Bid, sent: float) -> None:
        super().__init__(backend, bid, self)
        self.limit_to(bid.ttl, bid.ttl)
        self.deadline = sent + self.ttl * TRUSTED
        self.begin()

    @property
    def active(self) -> bool:
        return not self.ended

    def renewed(self, sent: float, answer: bool | None) -> None:
        super().renewed(sent, answer)
        grants, resting, token = self._registry.grants, self._registry.resting, self.bid.token
        home, other = (resting, grants) if answer else (grants, resting)
        home[token] = self
        other.pop(token, None)

    def report_loss(self) -> None:
        """Running out is its normal end."""
        self.hand_on()
        self._registry.resting.pop(self.bid.token, None)


def drop_remainders() -> None:
    """Leave them to expire, so that the stores of a test that is over are left alone."""
    for grant in registry().everything():
        if isinstance(grant, Remainder):
            grant.report_loss()


def release_unused(grants: Iterable[Grant], in_background: bool = False) -> Flow[None]:
    """If this is interrupted, the renewer finds the rest."""
    failing: list[Server] = []  # Each is waited for only once.
    for grant in grants:
        if not grant.in_use():
            later = in_background or (bool(failing) and grant.server in failing)
            if (yield from grant.release(later)):
                failing.append(grant.server)
