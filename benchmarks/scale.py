"""Many locks in one process, many coroutines waiting, and many turns at one name."""

import asyncio
import gc
import threading
import time
import tracemalloc
from functools import partial
from timeit import timeit

from django_dlock import distributed_lock

from .measure import in_processes, with_loop
from .report import Fact, Report
from .stage import Stage

STORES = {"default": "Redis", "postgres": "PostgreSQL row"}


def many_locks(_stage: Stage, report: Report, seconds: float) -> None:
    for using, label in STORES.items():
        for count in (1000, 10_000):
            [(lost, renewers, load, size)] = in_processes(
                partial(_hold_many, using, count, seconds)
            )
            result = (
                f"{lost} lost, {renewers} renewer, {load:.1%} of a core, {size:,.0f} bytes each"
            )
            met = lost == 0 and renewers == 1 and load < 0.05 and size < 2048
            target = "none lost, 1 renewer, under 5%, under 2 KB"
            report.add(Fact(f"{label}, {count:,} locks held", result, target, met))


def _hold_many(using: str, count: int, seconds: float, _: int) -> tuple[int, int, float, float]:
    distributed_lock("warm", using=using).acquire().release()
    gc.collect()
    tracemalloc.start()
    leases = [distributed_lock(f"order:{number}", using=using).acquire() for number in range(count)]
    size = tracemalloc.get_traced_memory()[0] / count
    tracemalloc.stop()
    period = 10 * max(1, round(seconds))  # Whole rounds of renewal.
    started = time.process_time()
    time.sleep(period)
    load = (time.process_time() - started) / period
    renewers = sum(thread.name == "dlock-renewer" for thread in threading.enumerate())
    lost = sum(lease.lost for lease in leases)
    for lease in leases:
        lease.release()
    return lost, renewers, load, size


def many_waiters(stage: Stage, report: Report, _seconds: float) -> None:
    for using, label in STORES.items():
        for count, names in ((100, 1), (1000, 1), (100, 100), (1000, 1000)):
            work = partial(_wait_in_crowd, stage, using, count, names)
            [(served, elapsed, threads, sockets, lag)] = in_processes(work)
            result = (
                f"{served:,} served in {elapsed:.2f} s, {threads} threads, {sockets} connections, "
                f"longest stall of the loop {lag * 1000:.0f} ms"
            )
            met = served == count and threads <= 32 and sockets <= 64
            case = f"{label}, {count:,} coroutines waiting on {names:,} name{'s' * (names > 1)}"
            report.add(Fact(case, result, "all served, 32 threads, 64 connections", met))


def _wait_in_crowd(
    stage: Stage, using: str, count: int, names: int, _: int
) -> tuple[int, float, int, int, float]:
    served, peaks = 0, {"threads": 0, "sockets": 0, "lag": 0.0}
    with stage.redis[0].client() as client, stage.postgres.connect() as database:

        def sockets() -> int:
            if using == "default":
                return client.info("clients")["connected_clients"]
            return database.execute("SELECT count(*) FROM pg_stat_activity").fetchone()[0]

        before = sockets()

        async def wait(number: int) -> None:
            nonlocal served
            async with distributed_lock(f"seat:{number % names}", using=using, wait=60):
                served += 1

        async def watch() -> None:
            while True:
                asleep = time.perf_counter()
                await asyncio.sleep(0.02)
                peaks["lag"] = max(peaks["lag"], time.perf_counter() - asleep - 0.02)
                peaks["threads"] = max(peaks["threads"], threading.active_count())
                peaks["sockets"] = max(peaks["sockets"], sockets() - before)

        async def main() -> float:
            held = [
                await distributed_lock(f"seat:{n}", using=using).aacquire() for n in range(names)
            ]
            watcher = asyncio.create_task(watch())
            waiters = [asyncio.create_task(wait(number)) for number in range(count)]
            await asyncio.sleep(3)
            started = time.perf_counter()
            await asyncio.gather(*(lease.arelease() for lease in held), *waiters)
            watcher.cancel()
            return time.perf_counter() - started

        elapsed = asyncio.run(main())
    return served, elapsed, int(peaks["threads"]), int(peaks["sockets"]), peaks["lag"]


def old_snapshot(stage: Stage, report: Report, _seconds: float) -> None:
    """PostgreSQL keeps every dead row that an open snapshot in its database might see."""
    for database, where in (("bench", "its"), ("postgres", "another")):
        loop = with_loop(partial(distributed_lock, f"hot:{database}", using="postgres"))
        with stage.postgres.connect(database) as dump:
            dump.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            seconds = [timeit(partial(loop, times), number=1) for times in (200, 12_000, 200)]
        first, last = (seconds[index] / 200 * 1000 for index in (0, 2))
        case = f"PostgreSQL row, one name, with an old snapshot open in {where} database"
        report.add(Fact(case, f"{first:.1f} ms a lock at first, and {last:.1f} ms after 12,000"))
