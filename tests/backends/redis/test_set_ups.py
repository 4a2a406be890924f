"""The ways in which a project may already have its Redis."""

import asyncio
import subprocess
import sys

import pytest
import valkey
from django.core import checks
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from fakeredis import FakeRedisConnection
from redis.cache import CacheConfig

from django_dlock import LockUnavailable, distributed_lock, held_locks
from django_dlock.core.settings import REDIS
from lab import Redis
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting
from tests.support.marks import as_if_long_in_use, count_stored
from tests.support.stores import make_store, redis_alias

DJANGO_REDIS = "django_redis.cache.RedisCache"
DJANGO = "django.core.cache.backends.redis.RedisCache"
VALKEY = "django_valkey.cache.ValkeyCache"


@pytest.fixture
def use_cache(settings):
    def use_cache(location, backend=DJANGO_REDIS, prefix="", **options):
        cache = {"BACKEND": backend, "LOCATION": location, "OPTIONS": options}
        settings.CACHES = {"default": {**cache, "KEY_PREFIX": prefix}}
        settings.DLOCK = {"default": {"BACKEND": REDIS, "OPTIONS": {"cache": "default"}}}

    return use_cache


@pytest.fixture
def start(stack):
    def start(*arguments, **how):
        server = stack.enter_context(Redis(*arguments, **how))
        as_if_long_in_use(server.client(1))
        return server

    return start


def hand_on(client):
    async def wait():
        async with distributed_lock("a"):
            return count_stored(client)

    with distributed_lock("a"):
        waiter = in_thread(asyncio.run, wait())
        until_waiting("a", 1)
    assert waiter.result(30) == 1


@pytest.mark.parametrize("how", [{"password": "p@ss w/ord"}, {"tls": True}, {"unix_socket": True}])
@pytest.mark.parametrize("backend", [None, DJANGO_REDIS, DJANGO, VALKEY])
def test_it_connects_as_the_cache_would(settings, use_cache, start, how, backend):
    server = start(**how)
    url, options = server.url(1), {"CONNECTION_POOL_KWARGS": {"decode_responses": True}}
    if backend and server.password:
        url, options["PASSWORD"] = f"redis://127.0.0.1:{server.port}/1", server.password
    if backend == DJANGO:
        options = {"password": server.password, "pool_class": "redis.BlockingConnectionPool"}
    if backend in (None, VALKEY):
        url = url.replace("redis://", "valkey://").replace("rediss://", "valkeys://")
    use_cache([url, "redis://127.0.0.1:1"], backend, **options)
    if backend is None:
        settings.DLOCK = {"default": redis_alias(url)}
    hand_on(server.client(1))


@pytest.mark.parametrize("backend", [DJANGO_REDIS, DJANGO, VALKEY])
def test_the_default_cache_may_evict_and_be_cleared(use_cache, start, backend):
    server = start("--maxmemory", "4mb", "--maxmemory-policy", "allkeys-lru")
    url = f"redis://127.0.0.1:{server.port}"
    use_cache(url, backend, db="1") if backend == DJANGO else use_cache(f"{url}/1", backend)
    with distributed_lock("a"):
        for number in range(100):
            caches["default"].set(f"page{number}", b"x" * 100_000)
        assert server.info("stats")["evicted_keys"]
        caches["default"].clear()
        caches["default"].close()
        assert not is_free("a")
        assert count_stored(server.client(1)) == 1


def test_a_prefix_keeps_projects_apart(settings, use_cache, start):
    server = start()
    use_cache(server.url(2), prefix="shop")
    with distributed_lock("a"):
        assert all(key.startswith(b"shop:dlock:") for key in server.client(2).scan_iter())
        settings.DLOCK = {"default": redis_alias(server.url(2), prefix="blog")}
        assert is_free("a")


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_django_valkey_can_name_sentinels_or_a_cluster(use_cache, servers, kind):
    store = make_store(kind, servers)
    store.wipe()
    if kind == "sentinel":
        client = "django_valkey.client.SentinelClient"
        use_cache("valkey://locks/1", VALKEY, CLIENT_CLASS=client, SENTINELS=store.server.addresses)
    else:
        use_cache(store.server.url(), "django_valkey.cluster_cache.cache.ClusterValkeyCache")
    with distributed_lock(list("abcdef")):
        assert store.size() == len(held_locks()) == 6


def test_a_connection_class_of_valkey_keeps_its_meaning(use_cache, start):
    server = start(tls=True)
    kwargs = {"connection_class": valkey.SSLConnection, "ssl_ca_certs": server.certificate}
    use_cache(f"valkey://127.0.0.1:{server.port}/1", VALKEY, CONNECTION_POOL_KWARGS=kwargs)
    hand_on(server.client(1))


@pytest.mark.parametrize("place", ["url", "options", "parser"])
def test_a_cache_may_speak_resp3(use_cache, start, place):
    server = start()
    options = {
        "options": {"CONNECTION_POOL_KWARGS": {"protocol": 3, "cache_config": CacheConfig()}},
        "parser": {"PARSER_CLASS": "redis._parsers._RESP3Parser"},
    }
    use_cache(server.url(1) + "?protocol=3" * (place == "url"), **options.get(place, {}))
    hand_on(server.client(1))


@pytest.mark.parametrize("password", ["semi;colon", "com,ma", "a@b"])
def test_a_password_may_be_written_as_it_is(use_cache, start, password):
    server = start(password=password)
    use_cache(f"redis://:{password}@127.0.0.1:{server.port}/1, redis://127.0.0.1:1")
    hand_on(server.client(1))


@pytest.mark.parametrize("password", ["hunter/2", "7531/hunter", "hunter#2", "7531?x", "[hunter]"])
def test_a_password_that_breaks_its_url_is_explained_and_not_shown(use_cache, password):
    use_cache(f"redis://:{password}@127.0.0.1:1/1")
    [error] = checks.run_checks(tags=["dlock"])
    assert "percent-encoded" in error.msg
    assert "hunter" not in error.msg
    assert "7531" not in error.msg


def test_a_wrong_password_is_unavailable_and_is_not_repeated(use_cache, start):
    use_cache(f"redis://:mistaken@127.0.0.1:{start(password='right').port}/1")
    with pytest.raises(LockUnavailable, match="Authentication") as error:
        is_free("a")
    assert "mistaken" not in str(error.value)


def test_a_cache_that_is_not_redis_is_refused(use_cache):
    use_cache("", "django.core.cache.backends.locmem.LocMemCache")
    with pytest.raises(ImproperlyConfigured, match="is not one of django-redis"):
        is_free("a")


def test_fakeredis_is_pointed_to_the_memory_backend(use_cache):
    kwargs = {"connection_class": FakeRedisConnection}
    use_cache("redis://127.0.0.1:1", CONNECTION_POOL_KWARGS=kwargs)
    with pytest.raises(ImproperlyConfigured, match="LocMemBackend"):
        is_free("a")


ON_EVENTLET = """
import eventlet
eventlet.monkey_patch()
import sys, django, redis
from django.conf import settings
settings.configure(DLOCK={"default": {"BACKEND": sys.argv[1], "OPTIONS": {"url": sys.argv[2]}}})
django.setup()
from django_dlock import distributed_lock
total = 0
def add(number):
    global total
    with distributed_lock("a", wait=30):
        seen = total
        if number == 0:
            redis.from_url(sys.argv[2]).flushdb()
        eventlet.sleep(0.01 if number else 3)
        total = seen + 1
list(eventlet.GreenPool().imap(add, range(20)))
print(total)
"""


def test_it_works_on_eventlet(start):
    command = [sys.executable, "-c", ON_EVENTLET, REDIS, start().url(1)]
    assert subprocess.run(command, stdout=subprocess.PIPE, timeout=60, check=True).stdout == b"20\n"
