"""Each worker's regular look at the parked tasks.

A task that ends sends the next one itself. This covers the rest: holders that die or are not tasks,
lost messages, debounced calls, expiry and revokes.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from django_dlock.integrations.tasks.dispatch import advance, dispatch
from django_dlock.integrations.tasks.messages import app_key
from django_dlock.parking import lines, rows
from django_dlock.runtime.process import now
from django_dlock.runtime.workers import BACKGROUND, on_behalf_of
from django_dlock.signals import logger

IDLE_PAUSE, BUSY_PAUSE, SHORTEST_PAUSE = 1.0, 0.2, 0.01
#: For how long one look goes through lines. The next goes on from there.
LONGEST_LOOK = 0.2

#: The tokens of the parked tasks that this worker has been sent, by its request for each.
received: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Lookout:
    def __init__(self, app: Any, revoked: Callable[[], set[str]]) -> None:
        self._app = app
        self._revoked = revoked
        self._discarded: set[str] = set()
        self._line: lines.Line | None = None
        self._last_complaint = -math.inf
        self.stopped = threading.Event()

    def run(self) -> None:
        on_behalf_of.set(BACKGROUND)
        while not self.stopped.is_set():
            self.stopped.wait(self.look())

    def look(self) -> float:
        """Return the pause before the next look."""
        pause = IDLE_PAUSE
        for step in (self._discard_revoked, self._advance_lines, self._act_on_due_rows):
            with self._going_on():
                pause = min(pause, step())
        return max(pause, SHORTEST_PAUSE)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """A failure with one step, line or row does not stop the others."""
        try:
            yield
        except Exception as error:
            if now() > self._last_complaint + 60:
                self._last_complaint = now()
                logger.warning("Could not look after the parked tasks: %r", error)

    def _discard_revoked(self) -> float:
        """A worker forgets its revokes when it stops, and a parked task may wait for longer."""
        revoked = self._revoked()
        rows.discard_task_ids(revoked - self._discarded)
        self._discarded = revoked
        return IDLE_PAUSE

    def _advance_lines(self) -> float:
        began, pause = now(), IDLE_PAUSE
        while now() < began + LONGEST_LOOK:
            self._line = lines.line_after(self._line)
            if self._line is None:
                break
            with self._going_on():
                advance(self._app, self._line)
            pause = max(BUSY_PAUSE, 4 * (now() - began))
        return pause

    def _act_on_due_rows(self) -> float:
        # These are not lost, but wait for a free place or for the task's rate limit.
        rows.postpone([token for each, token in received.copy().items() if not each.acknowledged])
        key = app_key(self._app)
        if (left := rows.next_due(key)) > 0:
            return left
        due = rows.due(key)
        if receipts := [row.id for row in due if row.state in (rows.RUNNING, rows.ENDED)]:
            rows.delete(receipts)
        for row in due:
            if row.state not in (rows.RUNNING, rows.ENDED):
                dispatch(self._app, row)  # If this fails, it is due later than the others.
        return 0
