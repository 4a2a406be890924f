"""From trouble on any thread to the table. Noting an incident does no I/O."""

import atexit
import math
import time
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS

from django_dlock.backends.base import Alias, Kind
from django_dlock.core.holder import Holder
from django_dlock.core.off_limits import is_off_limits
from django_dlock.core.scopes import INTERNAL, MARKER_PREFIX, lock_id, scope_and_name
from django_dlock.errors import LockUnavailable
from django_dlock.history import table
from django_dlock.history.incident import Incident
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now, per_process, spawn
from django_dlock.runtime.workers import BACKGROUND, on_behalf_of
from django_dlock.signals import logger

#: The pauses before a first write, between writes, and after one that failed.
FIRST_PAUSE, PAUSE, FAILURE_PAUSE = 0.2, 2.0, 15.0
PRUNE_INTERVAL = 60.0
#: So many incidents of each kind wait in memory. Those beyond are summed up.
MOST_PENDING = 1000


class Recorder:
    def __init__(self) -> None:
        self._pending: dict[Kind, dict[str, Incident]] = {}
        self._mutex = Mutex(reentrant=True)
        self._writing = Mutex(reentrant=True)
        self._has_thread = self._is_stopped = False
        self._failed_at = 0.0
        self._prune_at = -math.inf
        atexit.register(
            self._write_at_exit
        )  # Not at import: multiprocessing's children clear that.

    def add(self, incident: Incident) -> None:
        with self._mutex:
            self._merge(incident)
            if not (self._has_thread or self._is_stopped):
                spawn("history", self._run)
                self._has_thread = True

    def write(self) -> None:
        """What cannot be written now is kept for the next time."""
        with self._writing:
            with self._mutex:
                taken, self._pending = self._pending, {}
            left = [] if self._is_stopped else [i for kind in taken.values() for i in kind.values()]
            try:
                if left:
                    table.write(left)
                    self._failed_at = 0
                    self._prune_if_due()
            except (LockUnavailable, ImproperlyConfigured) as error:
                if not self._failed_at:
                    logger.warning("Could not record the locks' incidents yet: %r", error)
                self._failed_at = now()
                with self._mutex:
                    for incident in left:
                        self._merge(incident)
            except Exception:
                logger.exception("Could not record some of the locks' incidents.")

    def stop(self) -> None:
        with self._writing:
            self._is_stopped = True

    def _write_at_exit(self) -> None:
        """A database that does not answer is waited for only once, and a parent's not at all."""
        if self is recorder():
            began = now()
            with self._writing:
                if self._failed_at < began:
                    self.write()

    def _merge(self, incident: Incident) -> None:
        pending = self._pending.setdefault(incident.kind, {})
        if len(pending) >= MOST_PENDING and incident.key not in pending:
            incident = incident.unnamed()
            if len(pending) >= 2 * MOST_PENDING:  # The database has been away for many hours.
                incident.at -= incident.at % 86400
        if (known := pending.setdefault(incident.key, incident)) is not incident:
            known.add(incident)

    def _prune_if_due(self) -> None:
        if now() > self._prune_at and table.prune():
            self._prune_at = now() + PRUNE_INTERVAL

    def _run(self) -> None:
        on_behalf_of.set(BACKGROUND)
        Wait(Event(), FIRST_PAUSE).run()  # Users' tests may have mocked time.sleep.
        while self._has_thread:
            self.write()
            Wait(Event(), FAILURE_PAUSE if self._failed_at else PAUSE).run()
            with self._mutex:
                if not self._pending:
                    self._has_thread = False
                    return


recorder = per_process(Recorder)


def note(alias: Alias, kind: Kind, name: str, who: str, caller: str = "", **details: Any) -> None:
    """The receiver of `trouble`. `caller` describes whom it happened to, if that is not `who`."""
    scope, plain = scope_and_name(name)
    subject = Holder.parse(caller or who) if caller or who else None
    if is_off_limits(DEFAULT_DB_ALIAS) or _is_routine(kind, plain, subject):
        return
    del details["signal"], details["sender"]
    details.setdefault("tenant", subject.tenant if subject else "")
    named = lock_id(alias.name, scope, plain) if name else ""
    incident = Incident(time.time(), kind, alias.name, plain, scope, who=who, **details)
    incident.lock_id = named
    recorder().add(incident)


def _is_routine(kind: Kind, name: str, holder: Holder | None) -> bool:
    """Running out is how these normally end."""
    is_unattended = holder is not None and holder.kind in ("finished", "ticket")
    return kind == "died" and (is_unattended or name.startswith((INTERNAL, MARKER_PREFIX)))


def write_now() -> None:
    recorder().write()
