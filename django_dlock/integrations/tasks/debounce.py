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
    kept = False

    def keep(message: Message) -> None:
        nonlocal kept
        row = message.new_row(app, token=token)
        kept = row.replace(quiet) if earlier else row.debounce(key, quiet, longest)

    while not kept:  # Another call may come first, or the task may start.
        earlier = rows.by_debounced_key(key)
        token = earlier.token if earlier else new_token()
        with diverted(app, _task_id(token), keep) as producer:
            result = send(_task_id(token), producer)
    return result


def debounced_task(key: str) -> str:
    """The id of the task that waits under the key, or ""."""
    row = rows.by_debounced_key(key)
    return _task_id(row.token) if row else ""


def _task_id(token: str) -> str:
    return str(UUID(token))
