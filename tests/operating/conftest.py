import socket

import pytest
from django.test import Client, override_settings

from django_dlock import distributed_lock
from django_dlock.policy.conf import MEMORY
from tests.operating.support import staff
from tests.support.stores import redis_alias


@pytest.fixture
def operator(sqlite):
    """A client that is logged in with both permissions."""
    client = Client()
    client.force_login(staff("operator", "view_lock", "release_lock"))
    return client


@pytest.fixture
def aliases(stack):
    """Set DLOCK for the test."""
    return lambda **dlock: stack.enter_context(override_settings(DLOCK=dlock))


@pytest.fixture
def dead_alias(stack):
    """The settings of a Redis that refuses connections: its port is ours, and nothing listens."""
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    return redis_alias(f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}/1")


@pytest.fixture
def memory():
    return {"BACKEND": MEMORY}


@pytest.fixture
def take(stack):
    """Acquire a lock until the test ends."""

    def take(key, **terms):
        lease = distributed_lock(key, on_lost="log", wait=0, **terms).acquire()
        stack.callback(lease.release)
        return lease

    return take
