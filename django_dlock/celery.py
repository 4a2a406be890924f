"""`UniqueTask`: a Celery task that is not queued twice."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from celery import signals, uuid
from celery.app.control import Control
from celery.utils.functional import maybe_list
from django.core.exceptions import ImproperlyConfigured

from django_dlock.core.keys import Arguments, Keywords, names_from_call, signature_of, text
from django_dlock.core.options import LONGEST_DURATION, SHORTEST_TTL, Duration, seconds
from django_dlock.core.scopes import MARKER_PREFIX, current_scope, stored_name, tenant_schema
from django_dlock.core.settings import get_backend
from django_dlock.errors import LockUnavailable
from django_dlock.integrations.layers import is_locked
from django_dlock.integrations.tasks.debounce import debounce, debounced_task
from django_dlock.integrations.tasks.markers import Marker, free_markers, task_with_marker
from django_dlock.integrations.tasks.messages import seconds_until
from django_dlock.integrations.tasks.results import has_ended
from django_dlock.integrations.tasks.worker import refuse_old_celery
from django_dlock.parking import rows
from django_dlock.runtime.process import now
from django_dlock.signals import logger

refuse_old_celery()
from celery.contrib.django.task import DjangoTask  # noqa: E402

__all__ = ["UniqueTask"]

#: Carries the marker's name, since arguments may change on their way through the broker.
MARKER_HEADER = "dlock_unique"
OPTIONS = ("unique_key", "unique_until", "unique_for", "unique_using", "debounce", "debounce_max")
#: What would never run if the call were dropped.
CALLBACKS = ("chain", "chord", "link", "link_error")
READABLE_NAME = 200


class UniqueTask(DjangoTask):  # type: ignore[type-arg]
    """While one call is in the queue, an equal call is not sent and returns its result."""

    #: A key as for `distributed_lock`, among this task's calls. By default, all its arguments.
    unique_key: Any = None
    #: "start" or "finish". A task with a lock starts when it has got the lock.
    unique_until = "start"
    #: How long a marker lasts if its task is never heard of again, after any countdown.
    unique_for: Duration = 3600
    #: The DLOCK alias.
    unique_using = "default"
    #: Run once, with the last call's arguments, when there has been no call for this long.
    debounce: Duration | None = None
    #: But no later than this after the first call.
    debounce_max: Duration | None = None

    def __new__(cls) -> Self:
        """`base=` would replace the app's own task class, which may select the tenant."""
        app_class = getattr(vars(cls).get("app"), "Task", None)
        if app_class and not issubclass(cls, app_class.__base__):
            cls.__bases__ += (app_class,)
        return super().__new__(cls)

    def __init__(self) -> None:
        super().__init__()
        _check_options(self)
        self._signature = signature_of(self.run)
        self._key_text = _compile_key(self)
        self._is_locked = is_locked(self.run)
        if self.debounce is not None and not self._is_locked:
            self.run = _starting_once(self, self.run)  # type: ignore[method-assign]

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
        if self.debounce is not None:
            if not is_awaited:
                try:
                    return self._debounce(self.debounce, *call, options)
                except LockUnavailable as error:
                    logger.warning("Sending %s without debouncing it: %s", self.name, error)
            return super().apply_async(args, kwargs, task_id, **options)

        task_id = task_id or uuid()
        marker = self._marker_for(task_id, *call)
        lifetime = seconds("unique_for", self.unique_for) + _delay(options)
        ends_at = now() + min(
            lifetime, seconds_until(options.get("expires", self.expires), lifetime)
        )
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

    def queued(self, *args: Any, **kwargs: Any) -> Any:
        """The result of the queued call that this one would join, or None. Nothing is sent."""
        self._signature.bind(*args, **kwargs)
        name = self._name_for(args, kwargs)
        if self.debounce is not None:
            task_id = debounced_task(name)
        elif (task_id := task_with_marker(self.unique_using, name)) and self._has_ended(task_id):
            return None
        return self.AsyncResult(task_id) if task_id else None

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

    def _debounce(
        self, quiet: Duration, args: Arguments, kwargs: Keywords, options: dict[str, Any]
    ) -> Any:
        def send(task_id: str, producer: Any) -> Any:
            undelayed: dict[str, Any] = options | dict.fromkeys(
                ("countdown", "eta", "connection", "publisher")
            )
            undelayed["producer"] = producer
            return super(UniqueTask, self).apply_async(args, kwargs, task_id, **undelayed)

        pause = max(seconds("debounce", quiet), _delay(options))
        return debounce(self.app, self._name_for(args, kwargs), pause, _debounce_max(self), send)

    def _name_for(self, args: Arguments, kwargs: Keywords) -> str:
        name = f"{MARKER_PREFIX}{self.name}:{self._key_text(args, kwargs)}"
        if len(name) > READABLE_NAME:
            digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
            name = f"{name[:READABLE_NAME]}...{digest}"
        # Equal calls of two tenants do different work, even where they share their locks.
        scope = current_scope(get_backend(self.unique_using).alias) or tenant_schema()
        return stored_name(scope, name)

    def _marker_for(self, task_id: str, args: Arguments, kwargs: Keywords) -> Marker:
        """A running task passes its marker on, to its own retry or to its next run."""
        request: Any = self.request
        own, is_retry = _marker_of(self, request), task_id == request.id
        if own and is_retry and (args, kwargs) == (tuple(request.args), request.kwargs):
            return own
        marker = Marker(self.unique_using, self.name, task_id, self._name_for(args, kwargs))
        if own and own.name == marker.name:
            return own if is_retry else own.pass_to(marker)
        return marker

    def _has_ended(self, task_id: str) -> bool:
        """Whether a marker has outlived its task, as after a revoke from the command line."""
        return has_ended(self, task_id)


def _check_options(task: UniqueTask) -> None:
    for option in vars(type(task)):
        if option.startswith(("unique_", "debounce")) and option not in OPTIONS:
            raise TypeError(f"{task.name} has no option {option}. It has {', '.join(OPTIONS)}.")
    if task.unique_until not in ("start", "finish"):
        raise ValueError(f'unique_until must be "start" or "finish", not {task.unique_until!r}.')
    if not isinstance(task.unique_using, str):
        raise TypeError(f"unique_using must be a DLOCK alias, not {task.unique_using!r}.")
    seconds("unique_for", task.unique_for, SHORTEST_TTL)
    if task.debounce is None:
        if task.debounce_max is not None:
            raise ValueError("debounce_max needs debounce.")
    elif task.unique_until == "finish":
        raise ValueError('debounce loses no call: it cannot go with unique_until="finish".')
    elif seconds("debounce", task.debounce) > _debounce_max(task):
        raise ValueError("debounce cannot be longer than debounce_max.")


def _debounce_max(task: UniqueTask) -> float:
    given = task.debounce_max
    return LONGEST_DURATION if given is None else seconds("debounce_max", given)


def _delay(options: dict[str, Any]) -> float:
    return max(seconds_until(options.get("countdown") or options.get("eta"), 0), 0)


def _starting_once(task: UniqueTask, run: Callable[..., Any]) -> Callable[..., Any]:
    """For a task that has no lock to do it."""

    @functools.wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if delivery := getattr(task.request, "dlock_delivery", None):
            delivery.start()
        return run(*args, **kwargs)

    return wrapper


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
    delivery = getattr(request, "dlock_delivery", None)
    if not isinstance(task, UniqueTask) or (delivery and delivery.is_double):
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
            marker.keep_alive(seconds("unique_for", task.unique_for))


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
        ids = set(map(str, maybe_list(task_id) or ()))
        tasks = [task for task in list(control.app.tasks.values()) if isinstance(task, UniqueTask)]
        try:
            for using in {task.unique_using for task in tasks}:
                free_markers(using, ids)
            if any(task.debounce is not None for task in tasks):
                with suppress(ImproperlyConfigured):
                    rows.discard_task_ids(ids)
        except LockUnavailable as error:
            logger.warning("The task %s still counts as queued: %s", task_id, error)
        return replies

    return wrapper


Control.revoke = _freeing_markers(Control.revoke)  # type: ignore[method-assign]
