"""The Celery task that the running code belongs to. Celery is imported only if the project has."""

import functools
import sys
from importlib import import_module
from typing import Any, Protocol

from django_dlock.core.acquire import acquire
from django_dlock.core.lease import Lease
from django_dlock.core.options import Options
from django_dlock.errors import LockBusy, LockError
from django_dlock.integrations.layers import reaches
from django_dlock.runtime.flows import Flow
from django_dlock.signals import logger


class Body(Protocol):
    """One of the locks on a task's body."""

    options: Options
    wrapper: Any
    innermost: bool


def join_celery() -> None:
    if "celery" in sys.modules:
        _connect_signals()


@functools.cache
def _connect_signals() -> None:
    import_module("django_dlock.integrations.tasks.worker")


def running_task() -> Any:
    """The task whose message this code runs for, if any. One that it calls directly has no id."""
    state = sys.modules.get("celery._state")
    if state is None or state.get_current_task() is None:
        return None
    join_celery()
    return state.get_current_worker_task()


def task_with_body(function: Any) -> Any:
    """The current task, if this is the call of its body, and not of a helper or a recursion."""
    state = sys.modules.get("celery._state")
    task = state and state.get_current_task()
    if task is None or not reaches(task.run, function):
        return None
    join_celery()
    return None if function in getattr(task.request, "dlock_inside", ()) else task


def acquire_for_body(task: Any, body: Body, names: tuple[str, ...], holder: str) -> Flow[Lease]:
    request, options = task.request, body.options
    # A recursive call copies the request, and without headers it would take our notes for some.
    request.headers = request.headers or {}
    lease: Lease | Exception
    if delivery := getattr(request, "dlock_delivery", None):
        lease = yield from delivery.acquire(options, names, holder, body.innermost)
        if isinstance(lease, Exception):
            raise lease from None  # From here, as Celery takes 0.2 ms over each frame of it.
    else:
        lease = yield from acquire(Lease(options.raises_if_lost), options, names, holder, 0)
    request.dlock_inside = (*getattr(request, "dlock_inside", ()), body.wrapper)
    return lease


def refuse(task: Any, error: LockError, on_busy: object) -> Any:
    """For a task that is not parked. Raise, or return a skip's result, or None for a function."""
    reason = "busy" if isinstance(error, LockBusy) else "unavailable"
    log = logger.info if reason == "busy" else logger.warning
    log("The task %s does not run now: the lock %r is %s.", task.name, error.name, reason)
    if callable(on_busy):
        return None
    if on_busy != "skip":
        raise error
    return {"skipped": True, "reason": reason, "lock": error.name}
