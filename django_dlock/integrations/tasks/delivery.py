"""One delivery of a task to a worker: it gets its locks and starts, or it is parked."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from billiard.process import current_process
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded
from celery.utils.time import maybe_iso8601
from django.core.exceptions import ImproperlyConfigured

from django_dlock.core.acquire import acquire
from django_dlock.core.lease import Lease
from django_dlock.core.options import Options
from django_dlock.core.scopes import AskScope, stored_name, tenant_schema
from django_dlock.core.settings import get_backend
from django_dlock.core.tables import is_in_memory
from django_dlock.errors import LockBusy, LockError, LockUnavailable
from django_dlock.integrations.tasks.claim import RETRY_PAUSE, Claim, patiently
from django_dlock.integrations.tasks.dispatch import advance
from django_dlock.integrations.tasks.messages import TWIN_HEADER, Message, diverted
from django_dlock.integrations.tasks.results import store_nothing_more
from django_dlock.parking import rows
from django_dlock.parking.lines import Line, Place
from django_dlock.runtime.events import Event, Wait
from django_dlock.runtime.flows import Flow
from django_dlock.signals import announce, lock_busy, logger

#: For how long a task whose turn has come waits for a caller who has slipped in.
BRIEF_WAIT = 0.25
#: The property in which the worker's main process notes how a message was serialized.
SERIALIZER = "dlock_serializer"


class Delivery:
    def __init__(self, task: Any) -> None:
        self._task = task
        self._request = task.request
        self._claim = Claim(task)
        #: For each name that it has asked for.
        self._places: list[Place] = []
        self._parked = False
        self._store_failed = False
        if self.is_double:
            store_nothing_more(task)

    @property
    def is_double(self) -> bool:
        return self._claim.is_double

    def acquire(
        self, options: Options, names: tuple[str, ...], holder: str, innermost: bool
    ) -> Flow[Lease | Exception]:
        """Return the lease, or the exception that tells Celery that the task is parked."""
        self._stop_if_double()
        backend = get_backend(options.using)
        scope = (yield AskScope(backend.alias)) if backend.alias.scope else ""
        lines = {name: Line(options.using, stored_name(scope, name)) for name in names}
        self._places += [Place(line, options.shared, options.limit) for line in lines.values()]
        parks = options.on_busy in (None, "retry") or TWIN_HEADER in self._request.headers
        wait = BRIEF_WAIT if self._claim.waiting else 0
        for attempt in itertools.count():
            lease = Lease(options.raises_if_lost)
            try:
                if attempt:
                    yield Wait(Event(), RETRY_PAUSE)
                elif parks:
                    self._stay_behind(lines)
                yield from acquire(lease, options, names, holder, wait)
            except (LockBusy, LockUnavailable) as error:
                self._store_failed = isinstance(error, LockUnavailable)
                if not (parks or self._is_twin(error)):
                    raise
                if parked := self._park(error):
                    return parked
            except SoftTimeLimitExceeded:
                if not attempt:  # Otherwise the time went on our trouble, not on the task's.
                    raise
            else:
                if not innermost or (yield from self._start_with(lease)):
                    break
        return lease

    def start(self) -> None:
        """The body is about to run. It is safe to repeat."""
        if hasattr(self._task, "dlock_started"):
            self._task.dlock_started()
        self._claim.start()
        self._stop_if_double()

    def end(self, has_outcome: bool) -> None:
        """Its locks are free. A hand-off that fails is made up for by the next look."""
        try:
            for line in {*self._claim.lines, *(place.line for place in self._places)}:
                has_line = self._parked or line in self._claim.lines
                if not self._store_failed and (has_line or line.flag_left()):
                    advance(self._task.app, line)
        except Exception as error:
            logger.warning("Could not send the next parked task yet: %r", error)
        if has_outcome and not self._parked:
            self._claim.end()

    def _stop_if_double(self) -> None:
        if self.is_double:
            store_nothing_more(self._task)
            raise Ignore("Another delivery has this task.")

    def _stay_behind(self, lines: dict[str, Line]) -> None:
        for name, line in lines.items():
            try:
                has_line = line not in self._claim.lines and line.flag_left()
            except LockUnavailable as error:
                raise LockUnavailable(str(error), name) from error
            if has_line:
                backend = get_backend(line.alias)
                backend.alias.report("contention", line.name, refusals=1, tenant=tenant_schema())
                announce(lock_busy, type(backend), name=name, using=line.alias, waited=0.0)
                raise LockBusy(f"Other tasks are parked behind the lock {name!r}.", name)

    def _start_with(self, lease: Lease) -> Flow[bool]:
        """Return False if that took so long that the lock has to be taken again."""
        try:
            self.start()
        except BaseException as error:
            yield from lease.withdraw(in_background=isinstance(error, GeneratorExit))
            raise
        if lost := lease.raises_if_lost and lease.lost:
            yield from lease.withdraw(in_background=True)
        return not lost

    def _is_twin(self, error: LockError) -> bool:
        """Whatever a second delivery stored under the id would replace the first one's result."""
        is_holder = isinstance(error, LockBusy) and error.task_id == self._request.id
        return is_holder or TWIN_HEADER in self._request.headers

    def _park(self, error: LockError) -> Exception | None:
        """Return None if the worker has to keep the task."""
        name, is_twin = self._task.name, self._is_twin(error)
        try:
            token = self._store_again(error) if self._claim.waiting else self._store(error)
        except Exception as failure:
            logger.error("The worker keeps the task %s, as it cannot be parked: %r", name, failure)
            return None
        self._parked = True
        store_nothing_more(self._task)
        with suppress(LockUnavailable, SoftTimeLimitExceeded):  # It would only be sent too soon.
            for place in self._places if token else ():
                place.take(token)
            rows.rest(token)
        reason = "busy" if isinstance(error, LockBusy) else "unavailable"
        log = logger.info if reason == "busy" else logger.warning
        log("The task %s is parked: the lock %r is %s.", name, error.name, reason)
        return Ignore(str(error)) if is_twin else Retry(str(error), error)

    def _store(self, error: LockError) -> str:
        """Return the new row's token."""
        if current_process().daemon and is_in_memory():
            raise ImproperlyConfigured("No other process can see a SQLite database in memory.")
        stored: list[str] = []

        def keep(message: Message) -> None:
            row = message.new_row(self._task.app, fingerprint=self._claim.fingerprint())
            try:
                row.park()
            except Exception:
                if not (row.was_sent and patiently(rows.by_token, row.token)):
                    raise
            stored.append(row.token)

        try:
            self._send_to(keep, error)
        except Exception:
            if not stored:
                raise
        return stored[0]

    def _store_again(self, error: LockError) -> str:
        """The row has the message already. Return "" if it has started elsewhere meanwhile."""
        with suppress(Exception):
            row = rows.by_token(self._claim.waiting)
            if row and row.state in rows.WAITING:
                self._send_to(lambda _: None, error)
                return row.token
        return ""

    def _send_to(self, keep: Callable[[Message], None], error: LockError) -> None:
        """As `Task.retry` does, but for spending one of the task's own `max_retries`."""
        task, request, headers = self._task, self._request, dict(self._request.headers)
        if self._is_twin(error):
            headers[TWIN_HEADER] = True
        # The state goes first. Stored afterwards, as Celery does, it could land on the result.
        elif not (task.ignore_result or request.ignore_result):
            with suppress(Exception):
                task.backend.mark_as_retry(request.id, error, request=request)
        signature = task.signature_from_request()
        signature.set(headers={**signature.options["headers"], **headers}, add_to_parent=False)
        # The worker must not subscribe to the result, which fails while the result backend is down.
        signature.options["headers"]["ignore_result"] = task.ignore_result or request.ignore_result
        with diverted(task.app, request.id, keep) as producer:
            signature.apply_async(
                producer=producer,
                ignore_result=True,
                expires=maybe_iso8601(request.expires),  # Celery 5.5's protocol 1 takes no text.
                serializer=(request.properties or {}).get(SERIALIZER) or task.serializer,
                argsrepr=request.get("argsrepr"),
                kwargsrepr=request.get("kwargsrepr"),
            )
            producer.close()  # The task's class may have put the publishing off.
