"""Many tasks over a few keys."""

import itertools
import random
import time
import uuid
from collections import Counter
from dataclasses import dataclass

from django_dlock import distributed_lock, held_locks
from lab import wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.workers import restore_unacknowledged
from tests.support.parking import parked_behind, until_parked


@dataclass
class Batch:
    name: str
    started: float
    ids: list

    def runs(self):
        """Key, number, beginning and end of each run."""
        return journal.read(self.name)

    def deliveries(self):
        return sum(journal.client().llen(f"delivered:{each}") for each in self.ids)

    def numbers(self):
        return sorted(number for _key, number, _begun, _ended in self.runs())

    def by_key(self):
        runs = self.runs()
        return [sorted(run[2:] for run in runs if run[0] == key) for key in {k for k, *_ in runs}]

    def overlaps(self):
        pairs = (pair for spans in self.by_key() for pair in itertools.pairwise(spans))
        return [(first, second) for first, second in pairs if second[0] < first[1]]


def send(count, keys=1, seconds=0.002, dying=(), name=None):
    """Those numbered in `dying` kill their process once."""
    name, started = name or uuid.uuid4().hex, time.monotonic()
    choose = random.Random(0).randrange
    ids = [jobs.turn.delay(name, choose(keys), n, seconds, n in dying).id for n in range(count)]
    return Batch(name, started, ids)


def drain(count=300, keys=5, dying=()):
    batch = send(count, keys, dying=dying)
    journal.until(batch.name, count)
    return batch


def kill_repeatedly(worker, kills, count):
    """Park the tasks, and kill the worker while they run. Even numbers are acknowledged early.

    Return how often each started and how often it finished, once none is left.
    """
    key, pause = uuid.uuid4().hex, random.Random(0).uniform
    started = f"started:{key}"
    with distributed_lock(key):
        for number in range(count):
            (jobs.acked_late if number % 2 else jobs.acked_early).delay(key, number)
        until_parked(key, count)
    for _ in range(kills):
        journal.until(started, len(journal.read(started)) + 1)
        time.sleep(pause(0, 0.05))
        worker.kill()
        restore_unacknowledged()
        worker.start()

    def is_over():
        with app.connection() as connection:
            queued = connection.default_channel.client.exists("celery", "unacked")
        return not (queued or parked_behind(key) or held_locks())

    wait_until(is_over, "the last task", 120)
    return Counter(journal.read(started)), Counter(journal.read(f"finished:{key}"))
