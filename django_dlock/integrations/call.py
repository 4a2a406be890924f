"""One call of a locked function: who is calling, and what busy means to them."""

from dataclasses import dataclass
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.http import HttpResponse

from django_dlock.core.acquire import acquire
from django_dlock.core.holder import describe
from django_dlock.core.keys import Arguments, BadName, FromCall, Keywords
from django_dlock.core.lease import Lease
from django_dlock.core.options import Options
from django_dlock.errors import LockBusy, LockError, LockUnavailable
from django_dlock.integrations import ninja, refusals, views
from django_dlock.integrations.tasks import current as tasks
from django_dlock.runtime.flows import Flow

#: What may keep the body from running, and has an answer that depends on the caller.
REFUSALS = (LockBusy, LockUnavailable, BadName)
#: Exit statuses, as in sysexits.h.
EXIT_BUSY, EXIT_UNAVAILABLE = 75, 69


@dataclass(slots=True)
class Locked:
    """What is known about a decorated function before any call."""

    options: Options
    key: object
    names: FromCall
    #: Its dotted path, and the last part of that.
    source: str
    name: str
    #: What a URL or a task leads to, if this is a view or a task's body.
    wrapper: Any = None
    #: Whether no other lock stands between this one and the body.
    innermost: bool = True
    #: Whether django-ninja has made an operation of it.
    is_operation: bool = False


class Call:
    __slots__ = ("args", "bound", "function", "instance", "kwargs", "locked", "request", "task")

    def __init__(
        self, locked: Locked, function: Any, bound: Any, args: Arguments, kwargs: Keywords
    ) -> None:
        """`bound` is the `self` of a method that does not have it among its arguments."""
        self.locked = locked
        self.function = function
        self.bound = bound
        self.args = args
        self.kwargs = kwargs
        everything = args if bound is None else (bound, *args)
        self.instance: Any = everything[0] if everything else None
        self.request = views.find_request(everything, kwargs)
        if self.request is None and locked.is_operation and hasattr(self.instance, "META"):
            self.request = self.instance  # The request of ninja's test client is a mock.
        self.task = tasks.task_with_body(locked.wrapper)

    def names(self) -> tuple[str, ...] | None:
        """The names to lock, or None for a request whose method needs no lock."""
        locked, args = self.locked, self.args
        if methods := locked.options.methods:
            if self.request is None:
                raise TypeError(f"methods is for views, and {locked.source} got no request.")
            if self.request.method not in methods:
                return None
        if self.bound is not None and not callable(locked.key):
            args = (self.bound, *args)  # A template can read {self}.
        return locked.names(args, self.kwargs)  # type: ignore[no-any-return]

    def acquire(self, names: tuple[str, ...]) -> Flow[Lease]:
        locked = self.locked
        if self.request is not None and not self.task:
            holder = describe("view", locked.source, self.request.path)
        elif task := tasks.running_task():
            holder = describe("task", task.name, task.request.id)
        else:
            holder = describe("command" if self._is_command() else "function", locked.source)
        if self.task:
            return tasks.acquire_for_body(self.task, locked, names, holder)
        return acquire(Lease(locked.options.raises_if_lost), locked.options, names, holder)

    def refuse(self, error: Exception) -> Any:
        """Return the call's result, or raise."""
        on_busy = self.locked.options.on_busy
        if isinstance(error, LockError):
            if self.task and (skipped := tasks.refuse(self.task, error, on_busy)):
                return skipped
            if callable(on_busy):
                return on_busy(error, *self.args, **self.kwargs)
            if on_busy == "skip" and isinstance(error, LockBusy):
                return HttpResponse(status=204) if self._is_view() else None
            if on_busy == "retry":
                error.add_note(
                    f'on_busy="retry" is for the body of a Celery task, and this call of '
                    f"{self.locked.source} is not one."
                )
            if on_busy in ("raise", "retry"):
                raise error
            if self._is_command():
                raise command_error(error) from error
        if self.locked.is_operation:
            ninja.ask_for_answer(error)
        elif self._is_view():
            return refusals.of_view(error, self.function, self.instance, self.request)
        raise error

    def _is_view(self) -> bool:
        locked, request = self.locked, self.request
        return locked.is_operation or (
            request is not None and views.is_view(locked.wrapper, self.instance, request)
        )

    def _is_command(self) -> bool:
        return self.locked.name == "handle" and isinstance(self.instance, BaseCommand)


def command_error(error: LockError) -> CommandError:
    status = EXIT_BUSY if isinstance(error, LockBusy) else EXIT_UNAVAILABLE
    return CommandError(str(error), returncode=status)
