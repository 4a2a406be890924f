"""Sending parked tasks when their turn comes, and storing the results of discarded ones."""

from typing import Any

from celery import signals

from django_dlock.integrations.tasks.messages import TWIN_HEADER, Message, app_key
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
            _announce_discarded(app, message, row.has_expired)
            rows.end(row.token, receipt_time(app))
        elif message.is_accepted_by(app):
            _send(app, message, row.token, version)
        else:
            logger.error("Discarding the task %r: accept_content refuses it.", message.task_id)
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


def _announce_discarded(app: Any, message: Message, expired: bool) -> None:
    """As a worker does for a revoked message that it is about to run."""
    if TWIN_HEADER in message.headers:  # The result is the first delivery's.
        return
    request = message.as_request(app)
    task = app.tasks.get(request.get("task"))
    store = not request.ignore_result or getattr(task, "store_errors_even_if_ignored", False)
    reason = "expired" if expired else "revoked"
    (task or app).backend.mark_as_revoked(request.id, reason, request=request, store_result=store)
    if task:
        signals.task_revoked.send(
            sender=task, request=request, terminated=False, signum=None, expired=expired
        )
