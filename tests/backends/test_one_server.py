"""A database or a Redis that stands alone."""

import pytest

from django_dlock import LockUnavailable, distributed_lock
from lab import Redis
from tests.faults.topologies import ROWS
from tests.support.locks import is_free, until_lost
from tests.support.looking import take_and_release, until_renewed
from tests.support.marks import as_if_long_in_use
from tests.support.stores import redis_alias


@pytest.fixture
def deploy(request, use, stack, servers):
    def deploy(kind):
        if kind == "database":
            use(databases=request.getfixturevalue("databases"), default=ROWS)
            stack.callback(lambda: servers.postgres.start().thaw())
            return servers.postgres
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        server = stack.enter_context(Redis(*durable * (kind == "durable redis")))
        as_if_long_in_use(server.client())
        use(default=redis_alias(server.url()))
        return server

    return deploy


@pytest.mark.parametrize("kind", ["database", "durable redis"])
def test_a_holder_keeps_its_lock_over_a_crash_of_a_durable_server(deploy, kind):
    server = deploy(kind)
    with distributed_lock("a", ttl=60) as lease:
        server.kill()
        with pytest.raises(LockUnavailable):
            take_and_release("b")
        server.start()
        assert not is_free("a")
        until_renewed(lease, times=1, at_once=True)


@pytest.mark.parametrize("kind", ["database", "redis"])
def test_a_server_that_hangs_grants_nothing_and_its_holder_is_told(deploy, kind):
    server = deploy(kind)
    lease = distributed_lock("a", ttl=1.5).acquire()
    server.freeze()
    with pytest.raises(LockUnavailable):
        take_and_release("b", ttl=1.5)
    until_lost(lease)
    server.thaw()
    assert take_and_release("a") > lease.fence
