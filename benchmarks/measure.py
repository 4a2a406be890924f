"""Timing locks in turns, so that noise falls on all of them alike."""

import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from django.db import connections

#: Makes a lock, as a user would write it in a `with` statement.
MakeLock = Callable[[], AbstractContextManager[Any]]
#: Takes and releases a lock so many times.
Loop = Callable[[int], object]

SLICE = 0.02
_fork = multiprocessing.get_context("fork")


def with_loop(make: MakeLock) -> Loop:
    def loop(times: int) -> None:
        for _ in range(times):
            with make():
                pass

    return loop


def free(loops: Mapping[str, Loop], seconds: float) -> dict[str, float]:
    """Median rates a second, over short slices taken in turns."""

    def rate(loop: Loop, times: int) -> float:
        started = time.perf_counter()
        loop(times)
        return times / (time.perf_counter() - started)

    for loop in loops.values():
        loop(3)
    sizes = {name: max(1, int(rate(loop, 3) * SLICE)) for name, loop in loops.items()}
    rates: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(max(3, int(seconds / SLICE))):
        for name, loop in loops.items():
            rates[name].append(rate(loop, sizes[name]))
    return {name: statistics.median(each) for name, each in rates.items()}


@dataclass
class Race:
    rate: float
    worst_wait: float
    #: Jain's index of the processes' shares: 1 is equal, 1/n is one taking all.
    fairness: float


def races(
    locks: Mapping[str, MakeLock], processes: int, held: float, pause: float, seconds: float
) -> dict[str, Race]:
    """Medians of three rounds, taken in turns."""
    rounds = [
        {name: _race(make, processes, held, pause, seconds) for name, make in locks.items()}
        for _ in range(3)
    ]
    return {
        name: Race(
            *map(statistics.median, zip(*(vars(r[name]).values() for r in rounds), strict=True))
        )
        for name in locks
    }


def _race(make: MakeLock, processes: int, held: float, pause: float, seconds: float) -> Race:
    start = _fork.Barrier(processes)
    inside = _fork.RawValue("i", 0)
    window = _fork.RawValue("d", 0)

    def contend(number: int) -> tuple[int, float]:
        pauses = random.Random(number)
        with make():
            pass
        if start.wait() == 0:
            window.value = time.monotonic() + 0.2
        start.wait()
        count, worst, opens = 0, 0.0, window.value
        while (asked := time.monotonic()) < opens + seconds:
            with make():
                granted = time.monotonic()
                inside.value = number
                if held:
                    time.sleep(held)
                if inside.value != number:
                    raise AssertionError("Two processes held the lock.")
            count += opens <= granted < opens + seconds
            if granted >= opens:
                worst = max(worst, granted - asked)
            if pause:
                time.sleep(pauses.expovariate(1 / pause))
        return count, worst

    counts, waits = zip(*in_processes(contend, processes), strict=True)
    fairness = sum(counts) ** 2 / (processes * sum(count**2 for count in counts) or 1)
    return Race(sum(counts) / seconds, max(waits), fairness)


def in_processes[T](function: Callable[[int], T], count: int = 1) -> list[T]:
    connections.close_all()
    results = _fork.Queue()

    def main(number: int) -> None:
        try:
            results.put(function(number))
        except Exception as error:
            results.put(RuntimeError(repr(error)))

    children = [_fork.Process(target=main, args=(number,)) for number in range(count)]
    try:
        for child in children:
            child.start()
        answers = []
        for _ in children:
            answers.append(results.get(timeout=300))
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()
