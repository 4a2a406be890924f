"""A delivery's right to start a task that is, or was, in the table.

A row may be sent any number of times, and a broker may repeat any message. The delivery that
changes the row starts the task, and every other one is a *double*.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from django.core.exceptions import ImproperlyConfigured

from django_dlock.backends.database.sql import digest
from django_dlock.errors import LockUnavailable
from django_dlock.integrations.layers import is_locked
from django_dlock.integrations.tasks.dispatch import receipt_time
from django_dlock.integrations.tasks.messages import PARKED_HEADER, Origin
from django_dlock.parking import lines, rows
from django_dlock.runtime.process import new_token
from django_dlock.signals import logger

RETRY_PAUSE = 1.0
#: For how long the broker may bring back a late-acknowledged task whose worker has died.
LONGEST_RUN = 30 * 86400


class Claim:
    def __init__(self, task: Any) -> None:
        self._task = task
        self._request = request = task.request
        self._origin = Origin.of(request.headers, request.id, request.retries)
        self.is_double = False
        #: The row's token while it waits for this delivery, and once this delivery has started it.
        self.waiting = self._started = ""
        #: The lines in which it has come to the front.
        self.lines: list[lines.Line] = []
        if self._origin:
            del request.headers[PARKED_HEADER]  # The body's own retry() would pass it on.
            request.expires = self._origin.expires
            patiently(self._look_up_row, self._origin)
            if not (is_locked(task.run) or getattr(task, "debounce", None) is not None):
                self.start()  # A deploy has removed the lock, which would have done this.
        # The worker that parked this message may have died before it acknowledged it.
        was_repeated = (request.delivery_info or {}).get("redelivered")
        if was_repeated and not (self.waiting or self.is_double) and is_locked(task.run):
            with suppress(LockUnavailable, ImproperlyConfigured):
                parked = {row.fingerprint for row in rows.by_task_id(request.id)}
                self.is_double = self.fingerprint() in parked

    def fingerprint(self) -> str:
        """What only a repeat of this message has in common with it. Users may reuse a task's id."""
        properties = self._request.properties or {}
        sent_as = properties.get("message_id") or properties.get("delivery_tag") or new_token()
        return digest(self._origin.copy if self._origin else str(sent_as))

    def start(self) -> bool:
        """Say whether the task may start."""
        if self._origin and (token := self.waiting):
            state, keep_for = rows.ENDED, receipt_time(self._task.app)
            if self._task.acks_late:
                state, keep_for = rows.RUNNING, LONGEST_RUN
            runner = self._origin.copy + new_token()
            if patiently(rows.start, token, self._origin.version, runner, state, keep_for):
                self._started = token if state == rows.RUNNING else ""
            else:
                self.is_double = True
                # If a later call has replaced the message, that one must not be overtaken too.
                with suppress(LockUnavailable):
                    rows.stop_debouncing(token)
                    rows.send_again(token, 0)
            self.waiting = ""
        return not self.is_double

    def end(self) -> None:
        """The task has an outcome, even if it never came as far as its lock."""
        if self._origin and (token := self.waiting or self._started) and not self.is_double:
            patiently(rows.end, token, receipt_time(self._task.app), self._origin.version)

    def _look_up_row(self, origin: Origin) -> None:
        row, its_lines = lines.look_up("token", origin.token)
        if row and row.state in rows.WAITING:
            self.waiting, self.lines = row.token, its_lines
        elif row and row.state == rows.RUNNING and row.runner.startswith(origin.copy):
            self._started = row.token  # The broker repeats it, which is what acks_late asks for.
        else:
            self.is_double = True


def patiently[T](work: Callable[..., T], *args: Any) -> T:
    """For a step whose outcome decides whether this delivery is the task's only copy."""
    failed = False
    while True:
        try:
            if failed:
                time.sleep(RETRY_PAUSE)
            return work(*args)
        except (LockUnavailable, ImproperlyConfigured, SoftTimeLimitExceeded) as error:
            logger.warning("The worker keeps a parked task until its table answers: %r", error)
            failed = True
