"""`UniqueTask`: a Celery task that is not queued twice."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery import signals, uuid
from celery.app.control import Control
from celery.contrib.django.task import DjangoTask
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.time import maybe_iso8601, maybe_make_aware

from django_dlock.core.keys import Arguments, Keywords, names_from_call, signature_of, text
from django_dlock.core.options import SHORTEST_TTL, Duration, seconds
from django_dlock.core.scopes import current_scope, stored_name
from django_dlock.core.settings import get_backend
from django_dlock.errors import LockUnavailable
from django_dlock.integrations.layers import layers
from django_dlock.integrations.markers import PREFIX, Marker, free_markers
from django_dlock.runtime.process import now
from django_dlock.signals import logger

__all__ = ["UniqueTask"]

#: Carries the marker's name, since arguments may change on their way through the broker.
MARKER_HEADER = "dlock_unique"
OPTIONS = ("unique_key", "unique_until", "unique_for", "unique_using")
#: What would never run if the call were dropped.
CALLBACKS = ("chain", "chord", "link", "link_error")
READABLE_NAME = 200


class UniqueTask(DjangoTask):  # type: ignore[type-arg]
    """While one call is in the queue, an equal call is not sent and returns its result."""

    #: A key as for `distributed_lock`, among this task's calls. By default, all its arguments.
    unique_key: Any = None
    #: "start" or "finish". A task with a lock starts when it has got the lock.
    unique_until = "start"
    #: How long a marker lasts if its task is never heard of again.
    unique_for: Duration = 3600
    #: The DLOCK alias.
    unique_using = "default"

    def __init__(self) -> None:
        super().__init__()
        _check_options(self)
        self._signature = signature_of(self.run)
        self._key_text = _compile_key(self)
        self._is_locked = any(hasattr(layer, "dlock_locked") for layer in layers(self.run))

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        options.update(producer=producer, link=link, link_error=link_error, shadow=shadow)
        call = tuple(args or ()), kwargs or {}
        # Celery has its own words for arguments that do not fit.
        if self.app.conf.task_always_eager or not self._fits(*call):
            return super().apply_async(args, kwargs, task_id, **options)

        # Whoever chose the id waits for it: a retry, a chain, a group or a chord.
        is_awaited = task_id or any(map(options.get, CALLBACKS))
        task_id = task_id or uuid()
        marker = self._marker_for(task_id, *call)
        lifetime = self._lifetime(options.get("expires", self.expires))
        ends_at = now() + lifetime
        queued_id = marker.reserve(self._has_ended)
        if queued_id and not is_awaited:
            duplicate = self.AsyncResult(queued_id)
            duplicate.ignored = options.get("ignore_result", self.ignore_result)
            return duplicate
        header = [task_id, marker.name, marker.token]
        options["headers"] = {**(options.get("headers") or {}), MARKER_HEADER: header}
        try:
            result = super().apply_async(args, kwargs, task_id, **options)
        except BaseException:
            marker.free()
            raise
        marker.confirm(max(ends_at - now(), SHORTEST_TTL))
        return result

    def dlock_started(self) -> None:
        """Called by `distributed_lock` when the body is about to run."""
        if self.unique_until == "start" and (marker := _marker_of(self, self.request)):
            marker.free()

    def _fits(self, args: Arguments, kwargs: Keywords) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _marker_for(self, task_id: str, args: Arguments, kwargs: Keywords) -> Marker:
        """A task that sends itself again passes its marker on."""
        request: Any = self.request
        own = _marker_of(self, request) if task_id == request.id else None
        if own and (args, kwargs) == (tuple(request.args), request.kwargs):
            return own
        name = f"{PREFIX}{self.name}:{self._key_text(args, kwargs)}"
        if len(name) > READABLE_NAME:
            digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
            name = f"{name[:READABLE_NAME]}...{digest}"
        name = stored_name(current_scope(get_backend(self.unique_using).alias), name)
        if own and own.name == name:
            return own
        return Marker(self.unique_using, self.name, task_id, name)

    def _lifetime(self, expires: Any = None) -> float:
        if isinstance(expires, str | datetime):
            moment: Any = maybe_iso8601(expires)
            expires = (maybe_make_aware(moment) - self.app.now()).total_seconds()
        longest = seconds("unique_for", self.unique_for)
        return longest if expires is None else min(longest, float(expires))

    def _has_ended(self, task_id: str) -> bool:
        """Whether a marker has outlived its task, as after a revoke from the command line."""
        try:
            return self.AsyncResult(task_id).ready()
        except SoftTimeLimitExceeded:
            raise
        except Exception:  # There is no result backend, or it is down.
            return False


def _check_options(task: UniqueTask) -> None:
    for option in vars(type(task)):
        if option.startswith("unique_") and option not in OPTIONS:
            raise TypeError(f"{task.name} has no option {option}. It has {', '.join(OPTIONS)}.")
    if task.unique_until not in ("start", "finish"):
        raise ValueError(f'unique_until must be "start" or "finish", not {task.unique_until!r}.')
    if not isinstance(task.unique_using, str):
        raise TypeError(f"unique_using must be a DLOCK alias, not {task.unique_using!r}.")
    seconds("unique_for", task.unique_for, SHORTEST_TTL)


def _compile_key(task: UniqueTask) -> Callable[[Arguments, Keywords], str]:
    key = inspect.getattr_static(task, "unique_key")  # A function here is not a method.
    key = key.__func__ if isinstance(key, staticmethod) else key
    signature = signature_of(task.run)

    def every_argument(args: Arguments, kwargs: Keywords) -> str:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return text(bound.arguments)

    if key is None:
        return every_argument
    # With bind=True a key sees the task first, as the key of its lock does.
    first = (task,) if inspect.ismethod(task.run) else ()
    names = names_from_call(key, signature_of(getattr(task.run, "__func__", task.run)))

    def listed(args: Arguments, kwargs: Keywords) -> str:
        if joined := ", ".join(names(first + args, kwargs)):
            return joined
        raise ValueError("unique_key gave no names, so unrelated calls would be duplicates.")

    return listed


def _marker_of(task: object, request: Any) -> Marker | None:
    """The marker that came with a message. Tasks that pass their headers on pass the wrong id."""
    if not isinstance(task, UniqueTask):
        return None
    if not hasattr(request, "dlock_marker"):
        header = (request.headers or {}).get(MARKER_HEADER)
        if not header or header[0] != request.id:
            return None
        request.dlock_marker = Marker(task.unique_using, task.name, *header)
    marker: Marker = request.dlock_marker
    return marker


@signals.task_prerun.connect
def _arrived(task: Any, **_: Any) -> None:
    if marker := _marker_of(task, task.request):
        if task.unique_until == "start" and not task._is_locked:
            marker.free()
        else:
            marker.keep_alive(task._lifetime())


@signals.task_postrun.connect
def _ended(task: Any, **_: Any) -> None:
    if marker := _marker_of(task, task.request):
        marker.free()


@signals.task_revoked.connect
def _discarded(sender: Any, request: Any, **_: Any) -> None:
    if marker := _marker_of(sender, request):
        marker.free()


def _freeing_markers(revoke: Callable[..., Any]) -> Callable[..., Any]:
    """Celery announces a revoked task only when it is due. Calls until then would be lost."""

    @functools.wraps(revoke)
    def wrapper(control: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        replies = revoke(control, task_id, *args, **kwargs)
        tasks = list(control.app.tasks.values())
        for using in {task.unique_using for task in tasks if isinstance(task, UniqueTask)}:
            try:
                free_markers(using, {task_id} if isinstance(task_id, str) else set(task_id))
            except LockUnavailable as error:
                logger.warning("Could not free the marker of the task %s: %s", task_id, error)
        return replies

    return wrapper


Control.revoke = _freeing_markers(Control.revoke)  # type: ignore[method-assign]
