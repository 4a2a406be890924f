"""Reading where a cache's Redis is, whichever package the cache uses."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.utils.module_loading import import_string

from django_dlock.backends.base import Alias

EXAMPLE = "redis://localhost:6379/1"
ADVICE = f'Write "OPTIONS": {{"cache": "default"}} for a Redis cache, or {{"url": "{EXAMPLE}"}}.'
PLAIN = "django_redis.pool.ConnectionFactory"
SENTINEL = "django_redis.pool.SentinelConnectionFactory"
#: The options that django-valkey has in common with django-redis, and that name no class.
COMMON = ("PASSWORD", "SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT", "SENTINELS", "SENTINEL_KWARGS")


class Source(NamedTuple):
    url: str
    #: As django-redis takes them.
    options: Mapping[str, Any]
    prefix: str = ""
    is_cluster: bool = False


def source_of(alias: Alias) -> Source:
    if ("cache" in alias.options) == ("url" in alias.options):
        raise alias.refuse(f'OPTIONS needs either "cache" or "url". {ADVICE}')
    if "url" in alias.options:
        return Source(_checked_url(alias, alias.options["url"]), {"CONNECTION_FACTORY": PLAIN})
    name = alias.options["cache"]
    if name not in settings.CACHES:
        raise alias.refuse(f"CACHES has no alias {name!r}. {ADVICE}")
    cache: Mapping[str, Any] = settings.CACHES[name]
    options, modules = cache.get("OPTIONS") or {}, _modules(cache.get("BACKEND"))
    if "django.core.cache.backends.redis" in modules:
        options = _from_django(options)
    elif "django_valkey.base" in modules:
        options = _from_valkey(options)
    elif "django_redis.cache" not in modules:
        raise alias.refuse(
            f"the cache {name!r} is not one of django-redis, of django-valkey or Django's "
            f"RedisCache. {ADVICE}"
        )
    url = _checked_url(alias, _first_location(cache.get("LOCATION") or [""]))
    is_cluster = "django_valkey.cluster_cache.cache" in modules
    return Source(url, options, cache.get("KEY_PREFIX", ""), is_cluster)


def bad_url(alias: Alias) -> Exception:
    """It quotes nothing, since the part that is out of place is usually the password."""
    return alias.refuse(
        f"bad Redis URL. Write one like {EXAMPLE!r}, with any / ? # or brackets in its password "
        "percent-encoded."
    )


def _modules(backend: object) -> set[str]:
    try:
        return {cls.__module__ for cls in import_string(str(backend)).__mro__}
    except ImportError:
        return set()


def _from_django(options: Mapping[str, Any]) -> dict[str, Any]:
    pool = options.get("pool_class") or redis.ConnectionPool
    return {
        "CONNECTION_FACTORY": PLAIN,
        "CONNECTION_POOL_CLASS": pool
        if type(pool) is str
        else f"{pool.__module__}.{pool.__name__}",
        "CONNECTION_POOL_KWARGS": _without(options, "pool_class", "serializer"),
    }


def _from_valkey(options: Mapping[str, Any]) -> dict[str, Any]:
    kwargs = _without(options.get("CONNECTION_POOL_KWARGS", {}), "timeout", "queue_class")
    if theirs := kwargs.get("connection_class"):
        kwargs["connection_class"] = getattr(redis, theirs.__name__, theirs)
    return {
        **{name: options[name] for name in COMMON if name in options},
        "CONNECTION_FACTORY": SENTINEL if options.get("SENTINELS") else PLAIN,
        "CONNECTION_POOL_KWARGS": kwargs,
    }


def _without(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _first_location(location: Any) -> str:
    """A cache writes to the first, and the others are replicas. A password may have , or ; too."""
    locations = (
        re.split(r"[,;]\s*(?:$|(?=\w+://))", location) if type(location) is str else location
    )
    return str(locations[0])


def _checked_url(alias: Alias, url: str) -> str:
    url = re.sub(r"^valkey(s?://)", r"redis\1", url.strip())
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url(alias) from None
    # A password that ends the address early would be taken for a port, and be shown in errors.
    if (
        parts.scheme != "unix"
        and "@" in parts.path + parts.query.partition("=")[0] + parts.fragment
    ):
        raise bad_url(alias)
    return url
