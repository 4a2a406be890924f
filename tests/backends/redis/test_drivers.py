"""A tour of every topology, which tox also runs with the oldest drivers that we support."""

import pytest

from django_dlock import distributed_lock, held_locks
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting
from tests.support.looking import take_and_release
from tests.support.stores import make_store


@pytest.mark.parametrize("kind", ["redis", "sentinel", "cluster"])
def test_a_lock_is_held_over_a_flush_listed_and_handed_on(kind, servers, use_store):
    store = use_store(make_store(kind, servers))
    with distributed_lock("a") as lease:
        for client in store.clients:
            client.flushdb()
        assert not is_free("a")
        waiter = in_thread(take_and_release, "a")
        until_waiting("a", 1)
    assert waiter.result(30) > lease.fence
    assert held_locks() == []
