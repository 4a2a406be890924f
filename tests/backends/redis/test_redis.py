"""What is particular to Redis."""

import asyncio
from itertools import takewhile

import pytest
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured

from django_dlock import LockUnavailable, distributed_lock, held_locks, resume_lease
from django_dlock.backends.redis.primary import CONNECTIONS
from django_dlock.core.settings import REDIS
from lab import Redis, wait_until
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting
from tests.support.stores import redis_alias


def cache(url, **more):
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url, **more}


def from_cache(name, **options):
    return {"default": {"BACKEND": REDIS, "OPTIONS": {"cache": name, **options}}}


@pytest.mark.parametrize("how", [{"password": "p@ss w/ord"}, {"tls": True}, {"unix_socket": True}])
@pytest.mark.parametrize("source", ["url", "cache"])
def test_it_connects_as_django_redis_would(settings, stack, how, source):
    server = stack.enter_context(Redis(**how))
    url, options = server.url(1), {"CONNECTION_POOL_KWARGS": {"decode_responses": True}}
    if source == "cache" and server.password:
        url, options["PASSWORD"] = f"redis://127.0.0.1:{server.port}/1", server.password
    settings.DLOCK = {"default": redis_alias(url)}
    if source == "cache":
        locks = cache([url, "redis://127.0.0.1:1"], OPTIONS=options)
        settings.CACHES, settings.DLOCK = {**settings.CACHES, "locks": locks}, from_cache("locks")

    async def wait():
        async with distributed_lock("a"):
            return server.client(1).dbsize()

    with distributed_lock("a"):
        waiter = in_thread(asyncio.run, wait())
        until_waiting("a", 1)
    assert waiter.result(30) == 1


def test_a_wrong_password_is_unavailable_and_is_not_repeated(settings, stack):
    server = stack.enter_context(Redis(password="right"))
    settings.DLOCK = {"default": redis_alias(f"redis://:mistaken@127.0.0.1:{server.port}/1")}
    with pytest.raises(LockUnavailable, match="Authentication") as error:
        is_free("a")
    assert "mistaken" not in str(error.value)


def test_the_cache_and_the_locks_do_not_touch_each_other(settings, servers):
    settings.CACHES = {
        "default": cache(servers.redis.url(0)),
        "locks": cache(servers.redis.url(3), KEY_PREFIX="shop", OPTIONS={"CLOSE_CONNECTION": True}),
    }
    settings.DLOCK = from_cache("locks")
    caches["default"].set("a", {"cached": True})
    with distributed_lock("a"):
        assert caches["default"].get("a") == {"cached": True}
        caches["default"].clear()
        caches["locks"].close()
        assert not is_free("a")
        [key] = servers.redis.client(3).scan_iter()
        assert key.startswith(b"shop:dlock:")
        settings.DLOCK = from_cache("locks", prefix="blog")
        assert is_free("a")


@pytest.mark.parametrize(
    ("aliases", "option"),
    [
        ({"default": "redis://localhost:{port}/1"}, {"cache": "default"}),
        ({"default": "redis://localhost:{port}/1"}, {"url": "redis://127.0.0.1:{port}?db=1"}),
        ({"default": "redis://127.0.0.1:{port}"}, {"url": "redis://LOCALHOST:{port}/0"}),
        (
            {"pages": "redis://localhost:{port}/1", "x": "redis://localhost:{port}/1"},
            {"cache": "x"},
        ),
        ({"sessions": "redis://localhost:{port}/1"}, {"cache": "sessions"}),
    ],
)
def test_a_database_that_a_cache_uses_is_refused(settings, stack, aliases, option):
    port = stack.enter_context(Redis()).port
    settings.SESSION_CACHE_ALIAS = "sessions"
    settings.CACHES = settings.CACHES | {
        n: cache(url.format(port=port)) for n, url in aliases.items()
    }
    options = {name: value.format(port=port) for name, value in option.items()}
    settings.DLOCK = {"default": {"BACKEND": REDIS, "OPTIONS": options}}
    with pytest.raises(ImproperlyConfigured, match=r"cache.clear\(\).*of its own"):
        is_free("a")
    settings.DLOCK = {
        "default": {"BACKEND": REDIS, "OPTIONS": options | {"allow_unsafe_storage": True}}
    }
    assert is_free("a")


def test_a_cache_that_is_not_redis_is_refused_even_if_unsafe_storage_is_allowed(settings):
    settings.DLOCK = from_cache("default", allow_unsafe_storage=True)
    with pytest.raises(ImproperlyConfigured, match="not a django-redis cache"):
        is_free("a")


def test_a_server_that_may_evict_locks_is_refused(settings, stack):
    server = stack.enter_context(Redis("--maxmemory-policy", "allkeys-lru"))
    settings.DLOCK = {"default": redis_alias(server.url())}
    with pytest.raises(ImproperlyConfigured, match=r"allkeys-lru.*noeviction"):
        is_free("a")
    settings.DLOCK = {"default": redis_alias(server.url(), allow_unsafe_storage=True)}
    assert is_free("a")


def test_a_full_server_keeps_renews_and_hands_back_its_locks(settings, stack):
    server = stack.enter_context(Redis("--maxmemory-policy", "volatile-lru"))
    settings.DLOCK = {"default": redis_alias(server.url())}
    with distributed_lock("a", ttl=2) as lease:
        server.client().config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="OutOfMemory"):
            is_free("b")
        first = lease.grants[0].deadline
        wait_until(lambda: lease.lost or lease.grants[0].deadline > first, "a renewal")
    assert server.client().dbsize() == 0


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
    assert client.dbsize() == 0


def test_the_script_touches_only_the_key_that_it_declares(settings, stack):
    server = stack.enter_context(Redis())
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
