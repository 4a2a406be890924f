"""The marker that says that a call of a unique task is on its way. It is a lock in three stages.

- *Being sent*: short-lived and without a task id. A duplicate waits to see whether the sender
  fails or dies, since it must not rely on a message that does not exist yet.
- *Queued*: long-lived, and renewed by nobody. Its token travels in the message.
- *Running*: renewed by the worker like any lock, so it goes soon after a worker that is killed.
  It has a second token, so that a sender who is slower than the worker cannot prolong it.

A store that does not answer never stops a task: running twice is the lesser evil.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from django_dlock.backends.retries import LONGEST_PATIENCE
from django_dlock.backends.rules import Bid, Entry, Refusal
from django_dlock.core.grant import Grant, User
from django_dlock.core.holder import Holder, describe
from django_dlock.core.scopes import MARKER_PREFIX, plain_name
from django_dlock.core.settings import get_backend
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import new_token, now
from django_dlock.signals import logger

#: How long a sender has for publishing its message.
SENDING_TIME = 5.0
SHORTEST_PAUSE, LONGEST_PAUSE = 0.001, 0.05


class Marker(User):
    #: As the user of a grant, it lasts while the task's request refers to it.
    active = True

    def __init__(self, using: str, source: str, task_id: str, name: str, token: str = "") -> None:
        self.name = name
        self.token = token or new_token()
        self._backend = get_backend(using)
        self._source = source
        self._task_id = task_id
        self._running_token = self.token[::-1]
        self._grant: Grant | None = None
        #: Whether it is for us to free, and not for the receiver of a message that we have sent.
        self._ours = True

    def reserve(self, has_ended: Callable[[str], bool]) -> str | None:
        """Take the marker before sending, or return the id of the task that has it."""
        bid = Bid(self.name, self.token, SENDING_TIME, describe("task", self._source))
        running, self._ours = self._stop_renewing(), True
        give_up, pause = now() + SENDING_TIME * 1.2, SHORTEST_PAUSE
        try:
            if running and self._backend.transfer(running, bid):
                return None
            while isinstance(answer := self._backend.acquire(bid), Refusal):
                if now() > give_up:
                    break
                other = Holder.parse(answer.holder).task_id
                if not other:
                    time.sleep(pause)
                    pause = min(pause * 2, LONGEST_PAUSE)
                elif has_ended(other):
                    free_markers(self._backend.alias.name, [other], self.name)
                else:
                    return other
        except LockUnavailable as error:
            logger.warning("Sending %s without a check for duplicates: %s", self._source, error)
        return None

    def pass_to(self, successor: Marker) -> Marker:
        """For the call with which a running task schedules its next run."""
        successor._grant, self._grant, self._ours = self._grant, None, False
        return successor

    def confirm(self, ttl: float) -> None:
        """The message has been sent."""
        self._ours = False
        bid = Bid(self.name, self.token, ttl, describe("task", self._source, self._task_id))
        with suppress(LockUnavailable):
            self._backend.transfer(bid, bid)

    def keep_alive(self, longest: float) -> None:
        """The message has arrived."""
        ttl, holder = self._backend.alias.ttl, describe("task", self._source, self._task_id)
        bid = Bid(self.name, self._running_token, min(ttl, longest), holder)
        self._grant = grant = Grant(self._backend, bid, self)
        with suppress(LockUnavailable):
            if grant.take_over(Bid(self.name, self.token)):
                grant.limit_to(0, longest)
                grant.begin()
                return
        self._stop_renewing()

    def free(self) -> None:
        if not self._ours:
            return
        tokens = [self.token, self._running_token]
        bids = [Bid(self.name, token, LONGEST_PATIENCE) for token in tokens]
        if running := self._stop_renewing():  # An old copy of the store may have it as queued.
            bids = [running, bids[0]]
        try:
            for bid in bids:
                if self._backend.release(bid):
                    break
        except BaseException as error:
            for bid in bids:
                self._backend.release_later(bid)
            if not isinstance(error, LockUnavailable):
                raise
        self._ours = False

    def _stop_renewing(self) -> Bid | None:
        grant, self._grant = self._grant, None
        return grant.hand_on() if grant else None


def task_with_marker(using: str, name: str) -> str:
    """Its id, or "" if no call has been sent."""
    records = get_backend(using).read(name).values()
    holders = (Holder.parse(entry.holder) for record in records for entry in record.entries)
    return next((holder.task_id for holder in holders), "")


def free_markers(using: str, task_ids: Collection[str], name: str | None = None) -> None:
    """Free the markers that these tasks have, among all names or of one."""
    backend = get_backend(using)

    def is_theirs(entry: Entry) -> bool:
        return Holder.parse(entry.holder).task_id in task_ids

    for found, record in backend.read(name).items():
        if plain_name(found).startswith(MARKER_PREFIX):
            for entry in filter(is_theirs, record.entries):
                backend.release(Bid(found, entry.token))
