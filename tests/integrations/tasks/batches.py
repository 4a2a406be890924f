"""Many tasks over a few keys."""

import itertools
import random
import time
import uuid
from dataclasses import dataclass

from tests.integrations.tasks import jobs, journal


@dataclass
class Batch:
    name: str
    started: float
    ids: list

    def runs(self):
        """Key, number, beginning and end of each run."""
        return journal.read(self.name)

    def come_backs(self):
        return sum(journal.client().llen(f"retried:{each}") for each in self.ids)

    def numbers(self):
        return sorted(number for _key, number, _begun, _ended in self.runs())

    def by_key(self):
        runs = self.runs()
        return [sorted(run[2:] for run in runs if run[0] == key) for key in {k for k, *_ in runs}]

    def overlaps(self):
        pairs = (pair for spans in self.by_key() for pair in itertools.pairwise(spans))
        return [(first, second) for first, second in pairs if second[0] < first[1]]


def drain(count=500, keys=5, seconds=0.002, dying=()):
    """Send the tasks and wait for them. Those numbered in `dying` kill their process once."""
    name, started = uuid.uuid4().hex, time.monotonic()
    choose = random.Random(0).randrange
    ids = [jobs.turn.delay(name, choose(keys), n, seconds, n in dying).id for n in range(count)]
    journal.until(name, count)
    return Batch(name, started, ids)
