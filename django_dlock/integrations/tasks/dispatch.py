"""Sending parked tasks when their turn comes, and storing the results of discarded ones."""

from typing import Any

from celery import signals
from django.db import close_old_connections

from django_dlock.core.listing import LockInfo, list_locks
from django_dlock.core.scopes import MARKER_PREFIX
from django_dlock.integrations.tasks.messages import TWIN_HEADER, Message, app_key
from django_dlock.integrations.tasks.results import has_ended
from django_dlock.parking import lines, rows
from django_dlock.signals import logger

BROKER_PAUSE = 1.0
#: What Celery's Redis transport takes for `visibility_timeout`.
USUAL_VISIBILITY = 3600


def advance(app: Any, line: lines.Line) -> None:
    for row in lines.ready(line):
        if row.app == app_key(app):
            dispatch(app, row)


def dispatch(app: Any, row: rows.Row) -> None:
    """Act on a row whose turn or time has come, unless another worker does."""
    if row.has_expired and row.state in rows.WAITING:
        rows.discard([row.id])
    elif taken := rows.take(row):
        version, message = taken[0], Message.unpack(taken[1])
        if row.state == rows.DISCARDED:
            _end_discarded(app, row, message)
        # Celery drops in silence what it cannot decode, so that is asked before a second try.
        elif message.is_accepted_by(app) and (not row.sends or message.contents(app)):
            _send(app, message, row.token, version)
        else:
            logger.error("Discarding the task %r, which cannot be decoded.", message.task_id)
            rows.discard([row.id])


def receipt_time(app: Any) -> float:
    """For how long the broker may still deliver a message that a dead worker had parked."""
    visibility = app.conf.broker_transport_options.get("visibility_timeout") or 0
    return 2 * max(float(visibility), USUAL_VISIBILITY)


def _send(app: Any, message: Message, token: str, version: int) -> None:
    try:
        message.publish(app, token, version)
    except Exception:
        rows.send_again(token, BROKER_PAUSE)
        raise


def _end_discarded(app: Any, row: rows.Row, message: Message) -> None:
    """A second delivery leaves the result to the first, unless that has died without one."""
    is_twin = TWIN_HEADER in message.headers
    if is_twin and any(info.holder.task_id == message.task_id for info in _running_tasks()):
        return  # The row will be due again.
    try:
        if not (is_twin and has_ended(app, message.task_id)):
            _announce_discarded(app, message, row.has_expired)
    finally:
        close_old_connections()  # Results may be kept in the database.
    rows.end(row.token, receipt_time(app))


def _running_tasks() -> list[LockInfo]:
    return [info for info in list_locks(scope="").locks if not info.name.startswith(MARKER_PREFIX)]


def _announce_discarded(app: Any, message: Message, expired: bool) -> None:
    """As a worker does for a revoked message that it is about to run."""
    request = message.as_request(app)
    task = app.tasks.get(request.get("task"))
    store = not request.ignore_result or getattr(task, "store_errors_even_if_ignored", False)
    reason = "expired" if expired else "revoked"
    (task or app).backend.mark_as_revoked(request.id, reason, request=request, store_result=store)
    if task:
        signals.task_revoked.send(
            sender=task, request=request, terminated=False, signum=None, expired=expired
        )
