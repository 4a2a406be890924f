"""What is particular to Redis."""

import asyncio
from itertools import takewhile

import pytest

from django_dlock import LockUnavailable, distributed_lock, held_locks, resume_lease
from django_dlock.backends.redis.primary import CONNECTIONS
from lab import Redis, wait_until
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting
from tests.support.marks import as_if_long_in_use, count_stored
from tests.support.stores import redis_alias


def test_a_full_server_keeps_renews_and_hands_back_its_locks(settings, stack):
    server = stack.enter_context(Redis("--maxmemory-policy", "volatile-lru"))
    as_if_long_in_use(server.client())
    settings.DLOCK = {"default": redis_alias(server.url())}
    with distributed_lock("a", ttl=2) as lease:
        server.client().config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="OutOfMemory"):
            is_free("b")
        first = lease.grants[0].deadline
        wait_until(lambda: lease.lost or lease.grants[0].deadline > first, "a renewal")
    assert count_stored(server.client()) == 0


def test_a_server_that_has_forgotten_the_script_is_given_it_again(redis_store):
    with distributed_lock("a"):
        redis_store.server.client().script_flush()
    assert redis_store.size() == 0


def test_a_crowd_on_many_names_shares_few_connections(settings, stack):
    server = stack.enter_context(Redis())  # On the shared one, earlier tests' sweeps connect too.
    settings.DLOCK, client = {"default": redis_alias(server.url())}, server.client()
    before, count = client.info("clients")["connected_clients"], 3 * CONNECTIONS

    async def main():
        held = [await distributed_lock(f"n{n}").aacquire() for n in range(count)]
        waiters = asyncio.gather(
            *(distributed_lock(f"n{n}", wait=60).aacquire() for n in range(count))
        )
        await asyncio.to_thread(
            wait_until, lambda: sum(info.waiters for info in held_locks()) == count, "the crowd"
        )
        opened = client.info("clients")["connected_clients"] - before
        for lease in held:
            await lease.arelease()
        for lease in await waiters:
            await lease.arelease()
        return opened

    assert asyncio.run(main()) <= CONNECTIONS + 1
    assert count_stored(client) == 0


def test_the_script_touches_only_the_key_that_it_declares(settings, stack):
    server = stack.enter_context(Redis())
    as_if_long_in_use(server.client())
    settings.DLOCK = {"default": redis_alias(server.url())}
    with server.client().monitor() as monitor:
        with distributed_lock("a"):
            waiter = in_thread(distributed_lock("a").acquire)
            until_waiting("a", 1)
        resume_lease(waiter.result(30).detach(30)).release()
        server.client().echo("end")
        seen = list(takewhile(lambda each: each["command"] != "ECHO end", monitor.listen()))
    in_scripts = set()
    for line in seen:
        command, *arguments = line["command"].split()
        if command == "EVALSHA":
            declared = arguments[2]
        elif line["client_type"] == "lua":
            in_scripts.add(command)
            assert command in ("TIME", "PUBLISH") or arguments[0] == declared
    assert {"HSET", "PUBLISH"} <= in_scripts
