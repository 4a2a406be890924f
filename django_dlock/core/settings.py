"""From the DLOCK setting to this process's backends."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_dlock.backends.base import Alias, Backend
from django_dlock.backends.locmem import LocMemBackend
from django_dlock.core.grant import drop_remainders
from django_dlock.core.off_limits import is_off_limits
from django_dlock.core.options import SHORTEST_TTL, seconds, waiting_time
from django_dlock.core.renewer import renewer
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import per_process

DATABASE = "django_dlock.backends.database.DatabaseBackend"
REDIS = "django_dlock.backends.redis.RedisBackend"
QUORUM = "django_dlock.backends.quorum.QuorumBackend"
MEMORY = "django_dlock.backends.locmem.LocMemBackend"
EXAMPLE = f'DLOCK = {{"default": {{"BACKEND": "{DATABASE}"}}}}'
DEFAULT_TTL, DEFAULT_WAIT = 30.0, 10.0
DEFAULT_HISTORY = 7 * 86400.0
BACKEND_SETTINGS = ("DLOCK", "CACHES", "DATABASES", "DATABASE_ROUTERS")

_backends: Callable[[], dict[str, Backend]] = per_process(dict)
_stand_ins: Callable[[], dict[str, Backend]] = per_process(dict)
_mutex = per_process(lambda: Mutex(reentrant=True))


def get_backend(alias: str) -> Backend:
    """This process's backend for an alias, in the renewer's care."""
    backend = _backends().get(alias) or _first_use(alias)
    for database in backend.databases:
        if is_off_limits(database):
            return _stand_ins().get(alias) or _stand_in(backend.alias)
    return backend


def _stand_in(alias: Alias) -> Backend:
    """Memory, for a test that may not use the alias's database."""
    with _mutex():
        backend = _stand_ins().setdefault(alias.name, LocMemBackend(alias))
        renewer().watch([backend])
        return backend


def _first_use(alias: str) -> Backend:
    with _mutex():
        backends = _backends()
        built = dict(backends)
        build(alias, built)
        renewer().watch(built.values())
        backends.update(built)
        return built[alias]


def configured() -> Mapping[str, Any]:
    aliases = getattr(settings, "DLOCK", None)
    if aliases is None or aliases == {}:
        return {"default": {"BACKEND": DATABASE}}
    if not isinstance(aliases, Mapping) or "BACKEND" in aliases:
        raise ImproperlyConfigured(f"DLOCK must map aliases to their settings. Write {EXAMPLE}.")
    return aliases


def build(name: str, built: dict[str, Backend], within: tuple[str, ...] = ()) -> Backend:
    """Check an alias and add its backend to `built`, with no I/O and no thread."""
    if name in within:
        raise ImproperlyConfigured(f"DLOCK[{name!r}]: a quorum cannot be its own member.")
    if name not in built:
        entry = _entry(name)
        try:
            ttl = seconds("TTL", entry.get("TTL", DEFAULT_TTL), SHORTEST_TTL)
            wait = waiting_time("WAIT", entry.get("WAIT", DEFAULT_WAIT))
            history = seconds("HISTORY", entry.get("HISTORY", DEFAULT_HISTORY))
            scope = _scope(entry.get("SCOPE"))
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DLOCK[{name!r}]: {error}") from None
        options = entry.get("OPTIONS") or {}
        sibling = partial(build, built=built, within=(*within, name))
        alias = Alias(name, options, ttl, wait, sibling, scope, history)
        backend_class = _backend_class(alias, entry.get("BACKEND"))
        _check_options(alias, backend_class.option_types)
        built[name] = backend_class(alias)
    return built[name]


def _entry(name: str) -> Mapping[str, Any]:
    aliases = configured()
    if name not in aliases:
        raise ImproperlyConfigured(f"DLOCK has no alias {name!r}. {_choices(name, aliases)}")
    entry = aliases[name]
    if not isinstance(entry, Mapping):
        raise ImproperlyConfigured(f"DLOCK[{name!r}] must be a dict. Write {EXAMPLE}.")
    known = ("BACKEND", "HISTORY", "OPTIONS", "SCOPE", "TTL", "WAIT")
    for key in entry:
        if key not in known:
            raise ImproperlyConfigured(
                f"DLOCK[{name!r}] has no key {key!r}. {_choices(key, known)}"
            )
    return entry


def _scope(setting: Any) -> Callable[[], object] | None:
    try:
        scope = import_string(setting) if isinstance(setting, str) else setting
    except ImportError as error:
        raise ValueError(f"SCOPE cannot be imported: {error}.") from error
    if scope is not None and (not callable(scope) or iscoroutinefunction(scope)):
        raise TypeError(f"SCOPE must be a plain function or its dotted path, not {scope!r}.")
    return scope  # type: ignore[no-any-return]


def _backend_class(alias: Alias, path: object) -> type[Backend]:
    try:
        found = import_string(path) if isinstance(path, str) else None
    except ImportError as error:
        if error.name in ("redis", "hiredis", "django_redis"):
            raise alias.refuse(
                f'{error}. Install django_dlock with its "redis" extra, or run '
                '"pip install django-redis hiredis".'
            ) from error
        found = None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        choices = _choices(path, (DATABASE, REDIS, QUORUM, MEMORY))
        raise alias.refuse(f"BACKEND {path!r} is not a lock backend. {choices}")
    return found


def _check_options(alias: Alias, types: Mapping[str, tuple[type, ...]]) -> None:
    if not isinstance(alias.options, Mapping):
        raise alias.refuse(f"OPTIONS must be a dict, not {type(alias.options).__name__}.")
    for key, value in alias.options.items():
        if key not in types:
            raise alias.refuse(f"this backend has no option {key!r}. {_choices(key, types)}")
        if not isinstance(value, types[key]):
            wanted = " or ".join(kind.__name__ for kind in types[key])
            raise alias.refuse(f"the option {key!r} must be {wanted}, not {type(value).__name__}.")


def _choices(wrong: object, known: Any) -> str:
    by_case = {str(each).lower(): each for each in known}
    for near in get_close_matches(str(wrong).lower(), by_case, n=1):
        return f"Did you mean {by_case[near]!r}?"
    return f"Write one of {', '.join(map(repr, known))}." if known else "It takes none."


@receiver(setting_changed)
def _forget_backends(setting: str, **_: Any) -> None:
    """Leases that are held go on with the backend that granted them."""
    if setting in BACKEND_SETTINGS:
        drop_remainders()
        with _mutex():
            _stand_ins().clear()
            while _backends():
                _backends().popitem()[1].close()
