"""The servers of a run, and a Django project that has an alias for each."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import django
import pymysql
from django.conf import settings
from django.core.management import call_command

from django_dlock import distributed_lock
from lab import MariaDB, Postgres, Proxy, Redis

DELAY = 0.001
DJANGOS_APPS = [f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions")]


@dataclass
class Stage:
    redis: list[Redis]
    postgres: Postgres
    #: Ends with the run.
    stack: ExitStack


def _cache(url: str) -> dict[str, str]:
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}


def _alias(backend: str, **options: Any) -> dict[str, Any]:
    return {"BACKEND": f"django_dlock.backends.{backend}", "OPTIONS": options}


def _take_a_lock(using: str) -> None:
    distributed_lock("warm", using=using).acquire().release()


@contextmanager
def stage() -> Iterator[Stage]:
    pymysql.install_as_MySQLdb()
    with ExitStack() as stack:
        start = stack.enter_context
        redis = [start(Redis()) for _ in range(3)]
        postgres, mariadb = start(Postgres()), start(MariaDB())
        far_redis, far_postgres = start(Proxy(redis[0].port)), start(Proxy(postgres.port))
        far_redis.delay(DELAY)
        far_postgres.delay(DELAY)
        far_url = f"redis://{redis[0].host}:{far_redis.port}"
        sqlite = f"{start(tempfile.TemporaryDirectory())}/bench.sqlite3"
        databases = {
            "default": postgres.database("bench"),
            "far": {**postgres.database("bench"), "PORT": far_postgres.port},
            "mariadb": mariadb.database("bench"),
            "sqlite": {"ENGINE": "django.db.backends.sqlite3", "NAME": sqlite},
        }
        members = {f"r{i}": _alias("redis.RedisBackend", url=r.url(2)) for i, r in enumerate(redis)}
        settings.configure(
            USE_TZ=True,
            SECRET_KEY="benchmarks",
            INSTALLED_APPS=[*DJANGOS_APPS, "django_dlock", "db_mutex"],
            DATABASES=databases,
            CACHES={
                "default": _cache(redis[0].url(0)),
                "locks": _cache(redis[0].url(1)),
                "far": _cache(f"{far_url}/0"),
            },
            DLOCK={
                "default": _alias("redis.RedisBackend", cache="locks"),
                "far_redis": _alias("redis.RedisBackend", url=f"{far_url}/1"),
                "postgres": _alias("database.DatabaseBackend"),
                "far_postgres": _alias("database.DatabaseBackend", database="far"),
                "mariadb": _alias("database.DatabaseBackend", database="mariadb"),
                "sqlite": _alias("database.DatabaseBackend", database="sqlite"),
                "quorum": _alias("quorum.QuorumBackend", members=list(members)),
                **members,
            },
        )
        django.setup()
        for alias in ("default", "mariadb", "sqlite"):
            call_command("migrate", database=alias, verbosity=0)
        with ThreadPoolExecutor() as threads:  # A new Redis pauses once, which is not to be timed.
            list(threads.map(_take_a_lock, ("default", *members)))
        yield Stage(redis, postgres, stack)
