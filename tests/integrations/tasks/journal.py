"""What tasks have done, and gates at which a test holds them. It lives beside the broker."""

import functools
import json

import redis

from lab import wait_until
from tests.integrations.tasks.app import app

PATIENCE = 40


@functools.cache
def client():
    return redis.Redis.from_url(app.conf.journal_url, socket_timeout=PATIENCE + 5)


def note(topic, entry=True):
    """Return how many entries the topic has now."""
    return client().rpush(topic, json.dumps(entry))


def read(topic):
    return [json.loads(entry) for entry in client().lrange(topic, 0, -1)]


def until(topic, count=1):
    wait_until(lambda: client().llen(topic) >= count, f"{count} of {topic!r}", PATIENCE)
    return read(topic)


def outcome(result):
    """Wait for a task's result, or its exception."""
    wait_until(result.ready, f"the result of {result.id}", PATIENCE)
    return result.result


def until_succeeded(result):
    """A worker reports an attempt only after it has stored the result."""
    wait_until(lambda: "SUCCESS" in read(f"ended:{result.id}"), f"{result.id} to end", PATIENCE)


def wait_at(gate):
    assert client().blpop([f"gate:{gate}"], PATIENCE), f"Nobody opened the gate {gate!r}."


def let_through(gate, count=1):
    client().rpush(f"gate:{gate}", *[""] * count)
