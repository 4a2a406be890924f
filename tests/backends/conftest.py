import pytest

from django_dlock.backends.base import Backend
from django_dlock.backends.redis import connection
from django_dlock.core import renewer
from tests.backends.quorum.trio import Trio
from tests.support.stores import Store, make_store


@pytest.fixture
def use(use_store):
    """Set DLOCK: `use(default=..., other=...)`."""
    return lambda caches=None, databases=None, **dlock: use_store(
        Store("failover", dlock, caches or {}, databases or {})
    )


@pytest.fixture
def databases(servers):
    """The shared PostgreSQL, without the locks that other tests have left in it."""
    store = make_store("postgres", servers)
    store.wipe()
    return store.databases


@pytest.fixture
def no_sweeps(monkeypatch):
    """A sweep may borrow or open the very connection that a test has prepared."""
    monkeypatch.setattr(renewer, "_sweep", lambda backend: None)


@pytest.fixture
def inspected_once(monkeypatch):
    """Once a server has been inspected, only a missing acknowledgement shows what has changed."""
    monkeypatch.setattr(connection, "INFO_INTERVAL", 3600)


@pytest.fixture
def slow_failover(monkeypatch):
    """Any failover takes longer than a waiter gives a store that has none."""
    monkeypatch.setattr(Backend, "outage", 0)


@pytest.fixture
def trio(stack, use):
    return Trio(stack, use)
