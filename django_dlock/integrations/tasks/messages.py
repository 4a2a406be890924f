"""A task's message as Celery would have published it, kept to be published later.

Its body stays as bytes, so whoever receives it decodes it under the app's `accept_content`.
"""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils import json
from kombu.utils.encoding import str_to_bytes

from django_dlock.backends.database.sql import digest
from django_dlock.parking.rows import NEVER, NewRow
from django_dlock.runtime.process import new_token

#: On a message from the table.
PARKED_HEADER = "dlock_parked"
#: On a second delivery of a task that was still running.
TWIN_HEADER = "dlock_twin"
PROPERTIES = (
    "routing_key",
    "priority",
    "delivery_mode",
    "reply_to",
    "correlation_id",
    "compression",
)


class Origin(NamedTuple):
    """The parked header: which row a message comes from."""

    task_id: str
    retries: int
    token: str
    version: int
    #: Drawn anew each time that the row is sent.
    copy: str
    expires: str | None

    @classmethod
    def of(cls, headers: dict[str, Any] | None, task_id: str, retries: int) -> Origin | None:
        """A retry, or a task that passes its headers on, carries a header that is not its own."""
        header = (headers or {}).get(PARKED_HEADER)
        return cls(*header) if header and tuple(header[:2]) == (task_id, retries) else None


@dataclass(frozen=True, repr=False)
class Message:
    task_id: str
    #: For the producer.
    options: dict[str, Any]
    body: bytes

    @classmethod
    def unpack(cls, stored: bytes) -> Message:
        envelope, _, body = stored.partition(b"\n")
        task_id, options = json.loads(base64.b64decode(envelope))
        return cls(task_id, options, body)

    def new_row(self, app: Any, **more: str) -> NewRow:
        # Base64, so that a database's error message cannot show the arguments in the headers.
        envelope = base64.b64encode(json.dumps([self.task_id, self.options]).encode())
        expires_in = min(seconds_until(self.headers.get("expires"), NEVER), NEVER)
        stored = envelope + b"\n" + self.body
        return NewRow(app_key(app), self.task_id, stored, expires_in, **more)  # type: ignore[arg-type]

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self.options["headers"]
        return headers

    def is_accepted_by(self, app: Any) -> bool:
        return self.options["content_type"] in _accepted(app)

    def publish(self, app: Any, token: str, version: int) -> None:
        """Expiry is left to the row. Celery would also mark a late double as revoked."""
        retries, expires = self.headers.get("retries", 0), self.headers.get("expires")
        origin = Origin(self.task_id, retries, token, version, new_token(), expires)
        headers = {**self.headers, "expires": None, PARKED_HEADER: list(origin)}
        body: str | bytes = self.body
        if (encoding := self.options["content_encoding"]) != "binary":
            body = self.body.decode(encoding)
        with app.producer_or_acquire() as producer:
            policy = app.conf.task_publish_retry_policy
            options = {**self.options, "headers": headers}
            producer.publish(body, **options, retry=True, retry_policy=policy)

    def as_request(self, app: Any) -> Any:
        """What a worker would make of it, for the result backend and for signals."""
        fields = {**self.options, **self.headers, "id": self.task_id, "headers": self.headers}
        return Context(fields | self.contents(app))

    def contents(self, app: Any) -> dict[str, Any]:
        """It is empty if the app may not decode the body, or no longer can."""
        kind = self.options["content_type"], self.options["content_encoding"]
        try:
            body = serialization.loads(self.body, *kind, accept=_accepted(app))
        except ContentDisallowed, DecodeError:
            return {}
        return body if isinstance(body, dict) else {"args": body[0], "kwargs": body[1], **body[2]}


class _Diversion:
    """A producer whose first message goes to `keep`. A second is the event that says it is sent."""

    def __init__(self, producer: Any, task_id: str, keep: Callable[[Message], object]) -> None:
        self._producer = producer
        self._task_id = task_id
        self._keep = [keep]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def close(self) -> None:
        self._keep.clear()

    def publish(self, body: Any, **given: Any) -> None:
        if self._keep:
            content_type, encoding, data = serialization.dumps(body, given["serializer"])
            options = {name: given.get(name) for name in (*PROPERTIES, "headers")}
            if isinstance(body, dict):  # Protocol 1 has these in the body.
                options["headers"] = given["headers"] | {n: body[n] for n in ("retries", "expires")}
            options["exchange"] = getattr(given["exchange"], "name", given["exchange"])
            options |= {"content_type": content_type, "content_encoding": encoding}
            self._keep.pop()(Message(self._task_id, options, str_to_bytes(data)))


@contextmanager
def diverted(app: Any, task_id: str, keep: Callable[[Message], object]) -> Iterator[Any]:
    """A producer for `apply_async`, which then does all that it always does, except to send."""
    with app.producer_or_acquire() as producer:
        yield _Diversion(producer, task_id, keep)


def app_key(app: Any) -> str:
    """Apps with different brokers may share the table."""
    return digest(app.main or "")


def seconds_until(when: datetime | str | float | None, default: float) -> float:
    """For the forms that Celery's `eta` and `expires` take."""
    if isinstance(when, str | datetime):
        moment: Any = maybe_iso8601(when)
        return (maybe_make_aware(moment) - datetime.now(UTC)).total_seconds()
    return default if when is None else float(when)


def _accepted(app: Any) -> Any:
    return serialization.prepare_accept_content(app.conf.accept_content)
