"""Ours against the other libraries: free, and fought over."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import pglock
import pottery
import redis.asyncio
import redis_lock
from db_mutex.db_mutex import db_mutex
from django.core.cache import caches
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.test import RequestFactory

from django_dlock import distributed_lock, resume_lease

from .measure import Loop, MakeLock, free, races, with_loop
from .report import Comparison, Fact, Report
from .stage import Stage

CACHE, LOCK, RENEWING = (
    "django-redis `cache.lock`",
    "python-redis-lock",
    "python-redis-lock, renewing",
)
ADVISORY, MUTEX = "django-pglock (advisory)", "django-db-mutex"


def ours(using: str) -> MakeLock:
    return lambda: distributed_lock("stock:1", using=using)


def peers(stage: Stage) -> dict[str, MakeLock]:
    """Each with its defaults, and the same expiry as ours where it has one."""
    client, cache = stage.redis[0].client(), caches["default"]
    return {
        CACHE: lambda: cache.lock("stock:1", timeout=30),
        LOCK: lambda: redis_lock.Lock(client, "stock:1", expire=30),
        RENEWING: lambda: redis_lock.Lock(client, "stock:1", expire=30, auto_renewal=True),
        ADVISORY: lambda: pglock.advisory("stock:1"),
        MUTEX: lambda: db_mutex("stock:1"),
    }


def free_locks(stage: Stage, report: Report, seconds: float) -> None:
    theirs, far_cache = peers(stage), caches["far"]
    masters = {server.client() for server in stage.redis}
    theirs["pottery Redlock"] = lambda: pottery.Redlock(key="stock:1", masters=masters)

    def compare(case: str, lock: MakeLock, targets: dict[str, Any], **others: MakeLock) -> None:
        locks = {"ours": lock} | {name: (theirs | others)[name] for name in targets}
        rates = free({name: with_loop(make) for name, make in locks.items()}, seconds)
        for name, target in targets.items():
            report.add(Comparison(case, rates["ours"], name, rates[name], target))

    compare("Redis, free lock", ours("default"), {CACHE: 2, RENEWING: 4})
    compare("PostgreSQL row, free lock", ours("postgres"), {MUTEX: 5, ADVISORY: None})
    compare("Quorum of three Redis, free lock", ours("quorum"), {"pottery Redlock": 3})
    far = {CACHE: lambda: far_cache.lock("stock:1", timeout=30)}
    compare("Redis 1 ms away, free lock", ours("far_redis"), {CACHE: None}, **far)
    far = {ADVISORY: lambda: pglock.advisory("stock:1", using="far")}
    compare("PostgreSQL row 1 ms away, free lock", ours("far_postgres"), {ADVISORY: None}, **far)
    for alias, label in (("mariadb", "MariaDB"), ("sqlite", "SQLite")):
        row = {"our PostgreSQL row": ours("postgres")}
        compare(f"{label} row, free lock", ours(alias), dict.fromkeys(row), **row)


def async_lock(stage: Stage, report: Report, seconds: float) -> None:
    with asyncio.Runner() as runner:
        client = redis.asyncio.Redis.from_url(stage.redis[0].url())

        async def loop(make: Callable[[], Any], times: int) -> None:
            for _ in range(times):
                async with make():
                    pass

        locks = {"ours": ours("default"), "theirs": partial(client.lock, "stock:1", timeout=30)}
        loops = {
            name: lambda n, make=make: runner.run(loop(make, n)) for name, make in locks.items()
        }
        rates = free(loops, seconds)
        runner.run(client.aclose())
    case = "Redis, `async with`, free lock"
    report.add(Comparison(case, rates["ours"], "`redis.asyncio` lock", rates["theirs"], 1))


def variants(_stage: Stage, report: Report, seconds: float) -> None:
    """Each kind of lock and each way to use one, beside the plain block."""
    request, response = RequestFactory().get("/buy/1/"), HttpResponse()
    for using, label in (("default", "Redis"), ("postgres", "PostgreSQL row")):
        lock = partial(distributed_lock, using=using)

        @lock("stock:{product_id}")
        def view(request: HttpRequest, product_id: int) -> HttpResponse:
            return response

        def hand_over(times: int, lock: Any = lock) -> None:
            for _ in range(times):
                resume_lease(lock("stock:1").acquire().detach(30)).release()

        def in_transaction(times: int, lock: Any = lock) -> None:
            for _ in range(times):
                with transaction.atomic(), lock("stock:1"):
                    pass

        names = (f"order:{number}" for number in itertools.count())
        loops: dict[str, Loop] = {
            "plain": with_loop(ours(using)),
            "a decorated view": lambda n, view=view: [
                view(request, product_id=1) for _ in range(n)
            ],
            "a new name each time": with_loop(lambda lock=lock, names=names: lock(next(names))),
            "a 2,000-character name": with_loop(partial(lock, "x" * 2000)),
            "`limit=3`": with_loop(partial(lock, "stock:1", limit=3)),
            "`shared=True`": with_loop(partial(lock, "stock:1", shared=True)),
            "two keys": with_loop(partial(lock, ["a", "b"])),
            "100 keys": with_loop(partial(lock, [f"k{number}" for number in range(100)])),
            "detach and resume": hand_over,
            "inside a transaction": in_transaction,
            "`atomic=True`": with_loop(partial(lock, "stock:1", atomic=True)),
        }
        rates = free(loops, seconds / 2)
        plain = rates.pop("plain")
        for name, rate in rates.items():
            target = 0.87 if name == "a decorated view" else None  # It may cost 15% more.
            report.add(Comparison(f"{label}, {name}", rate, "our plain block", plain, target))


def contended(stage: Stage, report: Report, seconds: float) -> None:
    theirs = peers(stage)

    def race(case: str, using: str, shape: tuple[Any, ...], targets: dict[str, Any]) -> Any:
        results = races({"ours": ours(using)} | {n: theirs[n] for n in targets}, *shape, seconds)
        for name, target in targets.items():
            report.add(Comparison(case, results["ours"].rate, name, results[name].rate, target))
        return results

    def fairness(case: str, results: Any) -> None:
        index = results.pop("ours").fairness
        others = "; ".join(f"{name} {each.fairness:.3f}" for name, each in results.items())
        report.add(
            Fact(f"{case}: Jain's fairness", f"{index:.3f} ({others})", "0.99", index >= 0.99)
        )

    race("Redis, 8 processes, empty body", "default", (8, 0, 0), {RENEWING: 2, LOCK: 2, CACHE: 1})
    race("Redis, 8 processes, 1 ms held, 5 ms between", "default", (8, 0.001, 0.005), {CACHE: 3})
    case = "Redis, 8 processes, 1 ms held"
    results = race(case, "default", (8, 0.001, 0), {LOCK: None})
    waits = [results[name].worst_wait * 1000 for name in ("ours", LOCK)]
    report.add(Comparison(f"{case}: worst wait", waits[0], LOCK, waits[1], 3, " ms"))
    fairness(case, results)
    case = "PostgreSQL row, 8 processes, 1 ms held"
    fairness(case, race(case, "postgres", (8, 0.001, 0), {ADVISORY: 0.7}))


def crowds(stage: Stage, report: Report, seconds: float) -> None:
    theirs = peers(stage)
    cases = [("Redis", "default", count, LOCK) for count in (32, 128)]
    cases += [("PostgreSQL row", "postgres", count, ADVISORY) for count in (32, 128)]
    cases += [("MariaDB row", "mariadb", 8, ADVISORY), ("SQLite row", "sqlite", 8, ADVISORY)]
    cases += [("Quorum of three Redis", "quorum", 8, LOCK)]
    for label, using, count, peer in cases:
        results = races({"ours": ours(using), peer: theirs[peer]}, count, 0.001, 0, seconds)
        case = f"{label}, {count} processes, 1 ms held"
        report.add(Comparison(case, results["ours"].rate, peer, results[peer].rate))
