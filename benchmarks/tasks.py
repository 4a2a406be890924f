"""What a lock costs a Celery task: `python -m benchmarks.tasks`.

The time added to one task is measured in this process, through Celery's own tracer, so that the
broker's noise does not drown it. The drain is measured on real workers.
"""

# mypy: allow-untyped-calls

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import django

KINDS = ["redis", "postgres"]
POOLS = ["prefork", "threads", "gevent"]
TASKS, KEYS, CONCURRENCY = 500, 5, 8


def median_times(calls: dict[str, Callable[[int], object]], rounds: int = 1000) -> dict[str, float]:
    """In microseconds. The calls take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call(number)
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def added_times(kind: str) -> Iterator[tuple[str, float, float]]:
    """For running and for sending: what is measured, its time without us, and with us."""
    from celery.app.trace import build_tracer

    from django_dlock import distributed_lock
    from django_dlock.celery import UniqueTask
    from tests.integrations.tasks.app import task

    def body(number: int) -> None: ...

    def runner(each: Any) -> Callable[[int], object]:
        trace = build_tracer(each.name, each, app=each.app)
        return lambda number: trace("id", [number], {}, {"id": "id", "task": each.name})

    plain = task(name=f"plain on {kind}", ignore_result=True)(body)
    locked = task(name=f"locked on {kind}", ignore_result=True)(distributed_lock("{number}")(body))
    unique = task(name=f"unique on {kind}", ignore_result=True, base=UniqueTask)(body)
    run = median_times({"plain": runner(plain), "locked": runner(locked)})
    yield "run, with a lock", run["plain"], run["locked"]
    sent = median_times({"plain": plain.delay, "unique": unique.delay, "again": unique.delay})
    yield "delay(), unique", sent["plain"], sent["unique"]
    yield "delay(), duplicate", sent["plain"], sent["again"]


def drain_time(pool: str, seconds: float) -> tuple[float, float, float]:
    """The time taken, the least possible (the busiest key's runs end to end), and come-backs."""
    from tests.integrations.tasks.batches import drain
    from tests.integrations.tasks.workers import Worker

    with Worker(pool, CONCURRENCY, worker_prefetch_multiplier=0):
        batch = drain(TASKS, KEYS, seconds)
    if batch.numbers() != list(range(TASKS)) or batch.overlaps():
        raise SystemExit("A task was lost, ran twice or overlapped another.")
    spans = batch.by_key()
    taken = max(end for each in spans for _, end in each) - batch.started
    least = max(sum(end - begin for begin, end in each) for each in spans)
    return taken, least, batch.come_backs() / TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--pools", nargs="*", choices=POOLS, default=POOLS)
    parser.add_argument("--seconds", type=float, default=0.05, help="how long each task works")
    options = parser.parse_args()
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.integrations.tasks.workers import site
    from tests.support.servers import Servers

    with tempfile.TemporaryDirectory() as directory, Servers(Path(directory)) as servers:
        print(f"{'median, us':<30}{'plain':>8}{'ours':>8}{'added':>8}")
        for kind in options.stores:
            with site(servers, kind):
                for what, plain, ours in added_times(kind):
                    print(f"{kind:<10}{what:<20}{plain:8.0f}{ours:8.0f}{ours - plain:8.0f}")
        print(f"\n{TASKS} tasks of {options.seconds} s over {KEYS} keys, {CONCURRENCY} at a time")
        print(f"{'':<20}{'taken':>8}{'least':>8}{'ratio':>8}  come-backs a task")
        for kind in options.stores:
            for pool in options.pools:
                with site(servers, kind):
                    taken, least, again = drain_time(pool, options.seconds)
                times = f"{taken:8.2f}{least:8.2f}{taken / least:8.2f}{again:8.1f}"
                print(f"{kind:<10}{pool:<10}{times}", flush=True)


if __name__ == "__main__":
    main()
