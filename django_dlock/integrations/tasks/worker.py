"""What importing this adds to Celery's workers: receivers of its signals, and the lookout."""

from contextlib import suppress
from typing import Any

import celery
from celery import bootsteps, signals, states
from celery.exceptions import Reject
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from kombu.serialization import registry  # type: ignore[attr-defined]

from django_dlock.errors import LockUnavailable
from django_dlock.history import recorder
from django_dlock.integrations.layers import is_locked
from django_dlock.integrations.tasks.delivery import SERIALIZER, Delivery
from django_dlock.integrations.tasks.dispatch import receipt_time
from django_dlock.integrations.tasks.lookout import Lookout, received
from django_dlock.integrations.tasks.messages import Origin
from django_dlock.integrations.tasks.time_limits import free_locks_if_timed_out
from django_dlock.parking import rows
from django_dlock.runtime.process import new_token, spawn

OLDEST_CELERY = 5, 5
#: After any other, the broker may deliver the message again.
OUTCOMES = states.SUCCESS, states.FAILURE, states.RETRY, states.IGNORED


def refuse_old_celery() -> None:
    if celery.version_info[:2] < OLDEST_CELERY:
        raise ImproperlyConfigured(
            f"django_dlock needs Celery 5.5 or later for tasks, and this is {celery.__version__}."
        )


class LookoutStep(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    def include_if(self, worker: Any) -> bool:
        if any(is_locked(task.run) for task in worker.app.tasks.values()):
            refuse_old_celery()
        return apps.is_installed("django_dlock")

    def create(self, worker: Any) -> None:
        self._lookout = Lookout(worker.app, lambda: set(map(str, worker.state.revoked.as_dict())))

    def start(self, worker: Any) -> None:
        self._lookout.stopped.clear()
        spawn("lookout", self._lookout.run)

    def stop(self, worker: Any) -> None:
        self._lookout.stopped.set()

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


@signals.worker_init.connect
def _add_lookout(sender: Any, **_: Any) -> None:
    if apps.ready:
        sender.app.steps["worker"].add(LookoutStep)


@signals.worker_process_shutdown.connect
def _write_history(**_: Any) -> None:
    """A prefork child ends without running `atexit`."""
    recorder.write_now()


@signals.before_task_publish.connect
def _identify(properties: dict[str, Any], **_: Any) -> None:
    """RabbitMQ has nothing else to tell a repeated message from an equal one."""
    properties.setdefault("message_id", new_token())


@signals.task_received.connect
def _received(request: Any, **_: Any) -> None:
    fields = request.request_dict
    if origin := Origin.of(fields.get("headers") or fields, request.id, fields.get("retries", 0)):
        received[request] = origin.token
    # Another serializer could change the arguments.
    if serializer := registry.type_to_name.get(request.content_type):
        fields["properties"] = {**fields["properties"], SERIALIZER: serializer}


@signals.task_prerun.connect
def _arrived(task: Any, **_: Any) -> None:
    if not task.request.is_eager:
        task.request.dlock_delivery = Delivery(task)


@signals.task_postrun.connect
def _ended(task: Any, task_id: str, retval: Any, state: str, **_: Any) -> None:
    free_locks_if_timed_out(task_id, retval)
    if delivery := getattr(task.request, "dlock_delivery", None):
        is_dropped = isinstance(retval, Reject) and not retval.requeue  # type: ignore[attr-defined]
        delivery.end(has_outcome=state in OUTCOMES or is_dropped)


@signals.task_revoked.connect
def _revoked(sender: Any, request: Any, **_: Any) -> None:
    _end_row(sender.app, Origin.of(request.headers, request.id, request.retries))


@signals.task_unknown.connect
def _unknown(sender: Any, message: Any, **details: Any) -> None:
    headers = message.headers
    _end_row(sender.app, Origin.of(headers, details["id"], headers.get("retries", 0)))


def _end_row(app: Any, origin: Origin | None) -> None:
    """Celery has stored the outcome of a message that it did not run."""
    if origin:
        with suppress(LockUnavailable, ImproperlyConfigured):
            rows.end(origin.token, receipt_time(app))
