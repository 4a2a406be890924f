"""Each worker's regular look at the parked tasks.

A task that ends sends the next one itself. This covers the rest: holders that die or are not tasks,
lost messages, debounced calls, expiry and revokes.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

from django_dlock.integrations.tasks.dispatch import advance, dispatch
from django_dlock.integrations.tasks.messages import app_key
from django_dlock.parking import lines, rows
from django_dlock.runtime.process import now
from django_dlock.runtime.workers import BACKGROUND, on_behalf_of
from django_dlock.signals import logger

IDLE_PAUSE, BUSY_PAUSE, SHORTEST_PAUSE = 1.0, 0.2, 0.01
#: For how long one look goes through lines. The next goes on from there.
LONGEST_LOOK = 0.2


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
        """Return the pause before the next look. One step's failure does not stop another."""
        pause = IDLE_PAUSE
        for step in (self._discard_revoked, self._advance_lines, self._act_on_due_rows):
            try:
                pause = min(pause, step())
            except Exception as error:
                if now() > self._last_complaint + 60:
                    self._last_complaint = now()
                    logger.warning("Could not look after the parked tasks: %r", error)
        return max(pause, SHORTEST_PAUSE)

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
            advance(self._app, self._line)
            pause = max(BUSY_PAUSE, 4 * (now() - began))
        return pause

    def _act_on_due_rows(self) -> float:
        key = app_key(self._app)
        if (left := rows.next_due(key)) > 0:
            return left
        due = rows.due(key)
        if receipts := [row.id for row in due if row.state in (rows.RUNNING, rows.ENDED)]:
            rows.delete(receipts)
        for row in due:
            if row.state not in (rows.RUNNING, rows.ENDED):
                dispatch(self._app, row)
        return 0
