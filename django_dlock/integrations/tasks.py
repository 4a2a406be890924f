"""A Celery task that finds its lock busy. Celery is imported only if the project has done so."""

import random
import sys
import time
from contextlib import suppress
from typing import Any

from django_dlock.errors import LockBusy, LockError
from django_dlock.integrations import time_limits
from django_dlock.integrations.layers import reaches
from django_dlock.signals import logger

#: How often the task has come back since its body last ran.
ATTEMPTS_HEADER = "dlock_attempts"
#: Set on a second delivery of a task that was still running.
TWIN_HEADER = "dlock_twin"
#: Slow growth, since the lock stands idle while the last tasks of a backlog sit out their delays.
FIRST_DELAY, GROWTH, LONGEST_DELAY = 0.2, 1.12, 30.0
PUBLISH_PAUSE = 1.0


def running_task() -> Any:
    """The task whose message this code runs for, if any. One that it calls directly has no id."""
    state = sys.modules.get("celery._state")
    if state is None or state.get_current_task() is None:
        return None
    time_limits.watch()
    return state.get_current_worker_task()


def task_with_body(function: Any) -> Any:
    """The current task, if this is the call of its body, and not of a helper or a recursion."""
    state = sys.modules.get("celery._state")
    task = state and state.get_current_task()
    if task is None or not reaches(task.run, function):
        return None
    time_limits.watch()
    return None if function in getattr(task.request, "dlock_inside", ()) else task


def body_begins(task: Any, function: Any, innermost: bool) -> None:
    request = task.request
    # A recursive call copies the request, and without headers it would take our notes for some.
    headers = request.headers = request.headers or {}
    request.dlock_inside = (*getattr(request, "dlock_inside", ()), function)
    if innermost:
        headers.pop(ATTEMPTS_HEADER, None)  # The body's own retry() would pass it on.
        if hasattr(task, "dlock_started"):
            task.dlock_started()


def refuse(task: Any, error: LockError, on_busy: object) -> Any:
    """Raise, or return the result of a skipped task. None leaves it to an on_busy function."""
    request = task.request
    reason = "busy" if isinstance(error, LockBusy) else "unavailable"
    log = logger.info if reason == "busy" else logger.warning
    log("The task %s does not run now: the lock %r is %s.", task.name, error.name, reason)
    if not (request.called_directly or request.is_eager):
        # Whatever a second delivery stored under the id would replace the first one's result.
        is_twin = TWIN_HEADER in (request.headers or ()) or (
            isinstance(error, LockBusy) and error.task_id == request.id
        )
        if is_twin or on_busy in (None, "retry"):
            raise _come_back_later(task, error, is_twin) from None
    if callable(on_busy):
        return None
    if on_busy != "skip":
        raise error
    return {"skipped": True, "reason": reason, "lock": error.name}


def _come_back_later(task: Any, error: LockError, is_twin: bool) -> Exception:
    """Send the task again by hand: `Task.retry` would spend its own `max_retries`."""
    from celery.exceptions import Ignore, Retry

    request = task.request
    headers = dict(request.headers or {})
    attempts = headers.get(ATTEMPTS_HEADER, 0)
    headers[ATTEMPTS_HEADER] = attempts + 1
    delay = _back_off(task, attempts)
    if is_twin:
        _send_again(task, delay, {**headers, TWIN_HEADER: True})
        return Ignore(str(error))
    # The state goes first. Stored after sending, as Celery does, it could land on the result.
    if not (task.ignore_result or request.ignore_result):
        with suppress(Exception):
            task.backend.mark_as_retry(request.id, error, request=request)
    _send_again(task, delay, headers)
    request.ignore_result = True
    return Retry(exc=error, when=round(delay, 2))  # type: ignore[arg-type]


def _back_off(task: Any, attempts: int) -> float:
    # Redis and SQS deliver a message again that a worker keeps for longer than this.
    visibility = task.app.conf.broker_transport_options.get("visibility_timeout") or 3600
    longest = min(LONGEST_DELAY, float(visibility) / 2)
    return min(FIRST_DELAY * GROWTH ** min(attempts, 100), longest) * random.uniform(0.5, 1)


def _send_again(task: Any, delay: float, headers: dict[str, Any]) -> None:
    """Keep trying: the message may be acknowledged already, so this is the task's only copy."""
    from celery.exceptions import SoftTimeLimitExceeded
    from kombu.exceptions import EncodeError, OperationalError

    signature = task.signature_from_request(countdown=delay)
    # The worker must not subscribe to the result, which fails while the result backend is down.
    headers["ignore_result"] = signature.options.get("ignore_result", task.ignore_result)
    signature.set(headers=headers, ignore_result=True, add_to_parent=False)
    # The request does not say which serializer its sender chose.
    serializers = [task.serializer, *task.app.conf.accept_content]
    failed = False
    while True:
        try:
            if failed:
                time.sleep(PUBLISH_PAUSE)
            signature.apply_async(serializer=_serializer_name(serializers[0]))
            return
        except (OperationalError, SoftTimeLimitExceeded) as failure:
            logger.warning("Could not send the task %s again yet: %r", task.name, failure)
            failed = True
        except EncodeError:
            del serializers[0]
            if not serializers:
                raise


def _serializer_name(name_or_type: str) -> str:
    from kombu.serialization import registry  # type: ignore[attr-defined]

    return str(registry.type_to_name.get(name_or_type, name_or_type))
