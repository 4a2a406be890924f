"""From an alias's OPTIONS to redis-py's connections, refusing a database that a cache can flush."""

import socket
from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from django_redis.pool import get_connection_factory
from redis import ConnectionPool
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, parse_url
from redis.retry import Retry

from django_dlock.backends.base import Alias, canonical_host
from django_dlock.backends.server import TIMEOUT

SENTINEL_TIMEOUT = 0.5
SEPARATE_DATABASE = (
    'Add an alias on a Redis database of its own, such as CACHES["locks"] = {"BACKEND": '
    '"django_redis.cache.RedisCache", "LOCATION": "redis://localhost:6379/1"}, and write '
    '"OPTIONS": {"cache": "locks"}.'
)


class Config:
    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        options = alias.options
        if ("cache" in options) == ("url" in options):
            raise alias.refuse(f'OPTIONS needs either "cache" or "url". {SEPARATE_DATABASE}')
        cache = _cache_settings(alias) if "cache" in options else _url_settings(options["url"])
        self.url = _first_location(cache)
        prefix = options.get("prefix", cache.get("KEY_PREFIX", ""))
        self.prefix = f"{prefix}:dlock:" if prefix else "dlock:"
        self.checks_storage = not options.get("allow_unsafe_storage")
        self.replicas: int | None = _replicas(alias)
        try:
            self.pool = _private_pool(self.url, cache.get("OPTIONS", {}))
        except ValueError as error:
            example = "redis://localhost:6379/1"
            raise alias.refuse(f"bad Redis URL ({error}). Write one like {example!r}.") from None
        self.sentinel: Any = getattr(self.pool, "sentinel_manager", None)
        #: Whether the server has to be asked about its replicas and its eviction policy.
        self.needs_info = bool(self.replicas is None or self.checks_storage or self.sentinel)
        host, port, database = _address(self.url)
        sentinels = cache.get("OPTIONS", {}).get("SENTINELS", ())
        self.server = host, port, frozenset(map(tuple, sentinels))
        if options.get("cluster") and (database or self.sentinel):
            raise alias.refuse("a Redis Cluster has only database 0, and no Sentinel.")
        if self.checks_storage:
            self._refuse_caches_on(host, port, database)

    def connection(self, **overrides: Any) -> AbstractConnection:
        connection: AbstractConnection = self.pool.connection_class(
            **{**self.pool.connection_kwargs, **overrides}
        )
        return connection

    def _refuse_caches_on(self, host: str, port: int, database: int) -> None:
        for name in _caches_in_use():
            cache = settings.CACHES[name]
            if "redis" not in str(cache.get("BACKEND")).lower():
                continue
            for location in _locations(cache):
                try:
                    its_host, *place = _address(location)
                except ValueError:
                    continue
                if place == [port, database] and _same_host(host, its_host):
                    raise self.alias.refuse(
                        f"the cache {name!r} uses the same Redis database, and cache.clear() "
                        f"would free every lock. {SEPARATE_DATABASE} To accept the risk, set "
                        '"allow_unsafe_storage": True.'
                    )


def _url_settings(url: str) -> Mapping[str, Any]:
    return {
        "LOCATION": url,
        "OPTIONS": {"CONNECTION_FACTORY": "django_redis.pool.ConnectionFactory"},
    }


def _cache_settings(alias: Alias) -> Mapping[str, Any]:
    name = alias.options["cache"]
    if name not in settings.CACHES:
        raise alias.refuse(f"CACHES has no alias {name!r}. {SEPARATE_DATABASE}")
    cache = settings.CACHES[name]
    try:
        is_django_redis = issubclass(import_string(str(cache.get("BACKEND"))), RedisCache)
    except ImportError:
        is_django_redis = False
    if not is_django_redis:
        raise alias.refuse(f"the cache {name!r} is not a django-redis cache. {SEPARATE_DATABASE}")
    return cache


def _replicas(alias: Alias) -> int | None:
    replicas = alias.options.get("replicas", "auto")
    if replicas == "auto":
        return None
    if not str(replicas).isdecimal():
        raise alias.refuse(f'"replicas" must be "auto" or a number from 0, not {replicas!r}.')
    return int(replicas)


def _private_pool(url: str, options: Mapping[str, Any]) -> ConnectionPool:
    """A pool that only serves as a template: the cache's own is shared, and closed by requests."""
    quick = {"socket_timeout": SENTINEL_TIMEOUT, "socket_connect_timeout": SENTINEL_TIMEOUT}
    once = {"retry": Retry(NoBackoff(), 0)}
    factory = get_connection_factory(
        options={
            **options,
            "SENTINEL_KWARGS": {**quick, **once, **(options.get("SENTINEL_KWARGS") or {})},
            "CONNECTION_POOL_KWARGS": {**options.get("CONNECTION_POOL_KWARGS", {}), "protocol": 2},
        }
    )
    pool: ConnectionPool = factory.get_connection_pool(factory.make_connection_params(url))
    kwargs = pool.connection_kwargs
    for name in list(kwargs):
        if name.startswith(("retry", "maint_", "orig_", "health_check")):
            del kwargs[name]
    kwargs.update(protocol=2, decode_responses=False)
    if kwargs.get("db"):
        kwargs["db"] = str(kwargs["db"])  # As in a `Command`.
    for name in quick:
        kwargs[name] = kwargs.get(name) or TIMEOUT
    return pool


def _caches_in_use() -> list[str]:
    """Every cache alias, but for those that exist only to describe a lock store."""
    entries: list[Any] = [entry for entry in settings.DLOCK.values() if isinstance(entry, Mapping)]
    for_locks = {(entry.get("OPTIONS") or {}).get("cache") for entry in entries}
    for_locks -= {"default", settings.CACHE_MIDDLEWARE_ALIAS, settings.SESSION_CACHE_ALIAS}
    return [name for name in settings.CACHES if name not in for_locks]


def _locations(cache: Mapping[str, Any]) -> list[str]:
    location = cache.get("LOCATION") or ""
    locations = location.replace(";", ",").split(",") if isinstance(location, str) else location
    return [str(each).strip() for each in locations]


def _first_location(cache: Mapping[str, Any]) -> str:
    """django-redis writes to the first location; the others are replicas."""
    return _locations(cache)[0]


def _address(url: str) -> tuple[str, int, int]:
    parts = parse_url(url)  # type: ignore[no-untyped-call]
    host = parts.get("path") or canonical_host(parts.get("host", ""))
    return host, parts.get("port", 6379), parts.get("db", 0)


def _same_host(one: str, other: str) -> bool:
    try:
        return one == other or socket.gethostbyname(one) == socket.gethostbyname(other)
    except (OSError, UnicodeError):
        return False
