"""A debounced call is a parked message with a time, which a later call replaces."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django_dlock.integrations.tasks.messages import Message, diverted
from django_dlock.parking import rows
from django_dlock.runtime.process import new_token


def debounce(
    app: Any, key: str, quiet: float, longest: float, send: Callable[[str, Any], Any]
) -> Any:
    """`send` is given the task's id and a producer. Return its result."""
    was_overtaken, has_returned = True, False

    def keep(message: Message) -> None:
        nonlocal was_overtaken
        row = message.new_row(app, token=token)
        was_overtaken = not (row.replace(quiet) if earlier else row.debounce(key, quiet, longest))
        if was_overtaken and has_returned:  # The task's class publishes only at the commit.
            message.new_row(app).park()

    while was_overtaken:  # By another call, or by the task's start.
        was_overtaken, earlier = False, rows.by_debounced_key(key)
        token = earlier.token if earlier else new_token()
        with diverted(app, _task_id(token), keep) as producer:
            result = send(_task_id(token), producer)
    has_returned = True
    return result


def debounced_task(key: str) -> str:
    """The id of the task that waits under the key, or ""."""
    row = rows.by_debounced_key(key)
    return _task_id(row.token) if row else ""


def _task_id(token: str) -> str:
    return str(UUID(token))
