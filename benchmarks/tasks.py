"""Celery tasks. The workers, their tasks and their servers are started as the tests do it."""

import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from celery.app.trace import build_tracer
from django.db import connection

from django_dlock import distributed_lock
from django_dlock.backends.database.connection import Connection
from django_dlock.celery import UniqueTask
from lab import wait_until
from tests.integrations.tasks import batches, journal
from tests.integrations.tasks.app import app, task
from tests.integrations.tasks.workers import POOLS, Worker, site
from tests.support.servers import Servers

from .report import Fact, Report
from .stage import Stage

BACKENDS = {"redis": "Redis", "postgres": "PostgreSQL row"}
PLACES = 8
_servers: list[Servers] = []


def _backends(stage: Stage) -> Iterator[str]:
    """Each lock backend in turn, with an empty broker."""
    if not _servers:  # The app keeps its connections, so all groups share them.
        directory = Path(stage.stack.enter_context(tempfile.TemporaryDirectory()))
        _servers.append(stage.stack.enter_context(Servers(directory, durable=True)))
    for kind, label in BACKENDS.items():
        with site(_servers[0], kind):
            connection.cursor().execute("VACUUM")  # Or each group would pay for the last one.
            yield label


def _median_times(calls: dict[str, Callable[[int], object]]) -> dict[str, float]:
    """In microseconds. The calls take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(1000):
        for name, call in calls.items():
            started = time.perf_counter()
            call(number)
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def _until_done(batch: batches.Batch) -> None:
    wait_until(lambda: journal.client().llen(batch.name) >= len(batch.ids), "the drain", 600)
    if batch.numbers() != list(range(len(batch.ids))) or batch.overlaps():
        raise SystemExit("A task was lost, ran twice or overlapped another.")


def _of_least_time(batch: batches.Batch) -> float:
    spans = batch.by_key()
    taken = max(end for each in spans for _, end in each) - batch.started
    return taken / max(sum(end - begin for begin, end in each) for each in spans)


def added_to_a_task(stage: Stage, report: Report, seconds: float) -> None:
    def body(number: int) -> None: ...

    def make(function: Any = body, **options: Any) -> Any:
        return task(name=uuid.uuid4().hex, ignore_result=True, **options)(function)

    def runner(each: Any) -> Callable[[int], object]:
        trace = build_tracer(each.name, each, app=app)
        return lambda number: trace("id", [number], {}, {"id": "id", "task": each.name})

    for label in _backends(stage):
        plain, unique, debounced = make(), make(base=UniqueTask), make(base=UniqueTask, debounce=60)
        locked = runner(make(distributed_lock("{number}")(body)))
        run = _median_times({"plain": runner(plain), "locked": locked})
        added = f"{run['locked'] - run['plain']:.0f} µs"
        report.add(Fact(f"{label}, added to a task by a free lock", added))
        if label == "Redis":
            with mock.patch.object(Connection, "_send", autospec=True) as statements:
                locked(0)
            count = statements.call_count
            report.add(Fact("Redis, statements of SQL for that task", str(count), "0", not count))
        calls = {"new": unique.delay, "duplicate": unique.delay}
        calls |= {"debounced": debounced.delay, "replacing": debounced.delay}
        sent = _median_times({"plain": plain.delay, **calls})
        times = ", ".join(f"{name} {each:.0f} µs" for name, each in sent.items())
        report.add(Fact(f"{label}, `delay()` of a plain task and of a `UniqueTask`", times))


def one_long_line(stage: Stage, report: Report, seconds: float) -> None:
    def latency() -> float:
        started = time.monotonic()
        other = batches.send(1, seconds=0)
        return journal.until(other.name)[0][2] - started

    for label in _backends(stage):
        with Worker("prefork", PLACES):
            alone = statistics.median(latency() for _ in range(21))
            batch = batches.send(5000, seconds=0.02)
            journal.until(f"retried:{batch.ids[-1]}")
            beside = statistics.median(latency() for _ in range(21))
            _until_done(batch)
        case, ratio = f"{label}, 5,000 tasks of 20 ms on one key", _of_least_time(batch)
        each = batch.deliveries() / len(batch.ids)
        report.add(Fact(case, f"{ratio:.2f}x the least possible time", "1.5x", ratio <= 1.5))
        report.add(Fact(case, f"{each:.3f} deliveries each", "2.1", each <= 2.1))
        waits = f"{beside * 1000:.1f} ms, and {alone * 1000:.1f} ms on an idle worker"
        report.add(Fact(f"{label}, until a task on another key starts meanwhile", waits))


def several_lines(stage: Stage, report: Report, seconds: float) -> None:
    for label in _backends(stage):
        ratios = []
        for pool in POOLS:
            with Worker(pool, PLACES, worker_prefetch_multiplier=0):
                _until_done(batch := batches.send(500, keys=5, seconds=0.05))
            ratios.append(f"{pool} {_of_least_time(batch):.2f}x")
        case = f"{label}, 500 tasks of 50 ms over 5 keys, of the least possible time"
        report.add(Fact(case, ", ".join(ratios)))


def parking(stage: Stage, report: Report, seconds: float) -> None:
    def time_for_each(count: int) -> float:
        """The broker is full before the worker starts, so the sender takes none of its time."""
        with distributed_lock(f"{count}:0", on_lost="log"):
            batch = batches.send(count, name=str(count))
            with Worker("prefork", PLACES):
                began, last = time.monotonic(), f"retried:{batch.ids[-1]}"
                wait_until(lambda: journal.read(last), "the last to be parked", 900)
                return (time.monotonic() - began) / count

    times: dict[str, list[float]] = {}
    for count in (5000, 50_000):
        for label in _backends(stage):
            times.setdefault(label, []).append(time_for_each(count) * 1000)
    for label, (few, many) in times.items():
        result = f"{many:.2f} ms each, and {few:.2f} ms for 5,000"
        case, is_level = f"{label}, parking 50,000 tasks", many <= few * 1.05
        report.add(Fact(case, result, "no more, within 5%", is_level))


def worker_kills(stage: Stage, report: Report, seconds: float) -> None:
    count = 1000
    early, late = range(0, count, 2), range(1, count, 2)
    for label in _backends(stage):
        with Worker("prefork", 2) as worker:
            started, finished = batches.kill_repeatedly(worker, 100, count)
        case = f"{label}, 100 worker kills, 500 parked tasks"
        lost = sum(not finished[number] for number in late)
        report.add(Fact(f"{case} with `acks_late`", f"{lost} never finished", "0", not lost))
        lost = sum(not started[number] for number in early)
        twice = sum(started[number] > 1 for number in early)
        result = f"{lost} never began, {twice} began twice"
        report.add(Fact(f"{case} without it", result, "0 and 0", not lost + twice))
