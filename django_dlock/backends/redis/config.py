"""From an alias's OPTIONS to redis-py's connections."""

from collections.abc import Mapping
from typing import Any

import redis
from django_redis.pool import get_connection_factory
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from django_dlock.backends.base import Alias, canonical_host
from django_dlock.backends.redis.caches import bad_url, source_of
from django_dlock.backends.server import TIMEOUT

SENTINEL_TIMEOUT = 0.5
#: redis-py 4 speaks nothing else, and has no such argument.
RESP2 = {"protocol": 2} if redis.VERSION >= (5,) else {}
#: How a cache's arguments begin that would resend commands, or that need RESP3.
UNWANTED = ("retry", "health_check", "protocol", "parser_class", "cache", "maint_", "orig_")


class Config:
    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        options, source = alias.options, source_of(alias)
        self.url = source.url
        prefix = options.get("prefix", source.prefix)
        self.prefix = f"{prefix}:dlock:" if prefix else "dlock:"
        self.allows_unknown_run = bool(options.get("allow_unsafe_storage"))
        self.is_cluster = options.get("cluster", source.is_cluster)
        self.replicas: int | None = _replicas(alias)
        try:
            address = parse_url(self.url)  # type: ignore[no-untyped-call]
        except ValueError:
            raise bad_url(alias) from None
        self.pool = _private_pool(self.url, source.options)
        self.sentinel: Any = getattr(self.pool, "sentinel_manager", None)
        host = address.get("path") or canonical_host(address.get("host", ""))
        sentinels = frozenset(map(tuple, source.options.get("SENTINELS", ())))
        self.server = host, address.get("port", 6379), sentinels
        if self.is_cluster and (self.pool.connection_kwargs.get("db") or self.sentinel):
            raise alias.refuse("a Redis Cluster has only database 0, and no Sentinel.")
        if self.pool.connection_class.__module__.startswith("fakeredis"):
            raise alias.refuse(
                "fakeredis cannot keep locks. In tests, set BACKEND to "
                '"django_dlock.backends.locmem.LocMemBackend".'
            )

    def connection(self, **node: Any) -> Any:
        """`node` is a host and a port, where they are not the URL's."""
        kind, kwargs = self.pool.connection_class, {**self.pool.connection_kwargs, **node}
        if self.sentinel:  # Its own kind of connection would look the primary up again.
            kind = (
                redis.SSLConnection if issubclass(kind, redis.SSLConnection) else redis.Connection
            )
            del kwargs["connection_pool"]
        return kind(**kwargs)

    def withheld(self, error: object) -> Exception:
        return self.alias.refuse(
            f"Redis withholds something that locks need ({error}). Allow it, or use another "
            "server or the database backend."
        )


def _replicas(alias: Alias) -> int | None:
    replicas = alias.options.get("replicas", "auto")
    if replicas == "auto":
        return None
    if not str(replicas).isdecimal():
        raise alias.refuse(f'"replicas" must be "auto" or a number from 0, not {replicas!r}.')
    return int(replicas)


def _private_pool(url: str, options: Mapping[str, Any]) -> redis.ConnectionPool:
    """A pool that only serves as a template: the cache's own is shared, and closed by requests."""
    quick = {"socket_timeout": SENTINEL_TIMEOUT, "socket_connect_timeout": SENTINEL_TIMEOUT}
    once = {"retry": Retry(NoBackoff(), 0)}
    factory = get_connection_factory(
        options={
            **options,
            "SENTINEL_KWARGS": {**quick, **once, **(options.get("SENTINEL_KWARGS") or {}), **RESP2},
            "CONNECTION_POOL_KWARGS": _wanted(options.get("CONNECTION_POOL_KWARGS", {})),
        }
    )
    pool: redis.ConnectionPool = factory.get_connection_pool(factory.make_connection_params(url))
    pool.connection_kwargs = kwargs = _wanted(pool.connection_kwargs)  # The URL has arguments too.
    kwargs["decode_responses"] = False
    if database := int(kwargs.pop("db", 0) or 0):
        kwargs["db"] = str(database)  # As in a `Command`.
    for name in quick:
        kwargs[name] = kwargs.get(name) or TIMEOUT
    return pool


def _wanted(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if not name.startswith(UNWANTED)} | RESP2
