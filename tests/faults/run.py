"""One run on one topology. The seed fixes the series of faults; their timing is the machine's."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import lab
from tests.faults import client
from tests.faults.checker import TTL, free_after
from tests.faults.clients import Client
from tests.faults.history import Fault, History, read_journal
from tests.support.servers import migrated

CLIENTS = 4
#: Servers fail one at a time, and this long after the last was repaired.
RECOVERY = TTL


@dataclass
class Plan:
    seed: int
    #: It ends once it has both, or after `seconds`.
    acquisitions: int
    faults: int
    seconds: float
    #: How long the store has to empty itself at the end.
    sweeping: float = 25


def run(topology_class, plan):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dlock-faults-")))
        ledger = stack.enter_context(lab.Postgres(durable=False))
        entry = migrated(ledger.database("ledger"))
        tallies = stack.enter_context(ledger.connect("ledger"))
        tallies.execute("CREATE TABLE tally (name text PRIMARY KEY, commits int, total int)")
        for name in client.NAMES:
            tallies.execute("INSERT INTO tally VALUES (%s, 0, 0)", [name])
        topology = stack.enter_context(topology_class())
        topology.start()
        prober, *clients = [Client(n, topology, entry, directory) for n in range(CLIENTS + 1)]
        for each in (prober, *clients):
            stack.callback(each.kill)

        history = History()
        _Schedule(plan, topology, clients, history.faults).follow()
        for each in clients:
            each.kill()
        deaths = [Fault("end", monotonic(), monotonic(), each.number) for each in clients]
        history.leftovers = _probe(prober, topology, plan)
        for path in directory.iterdir():
            read_journal(path, history)
        _end_with_their_clients(history.attempts, history.faults + deaths)
        for name, commits, total in tallies.execute("SELECT * FROM tally"):
            history.tallies[name] = commits, total
        return history


class _Schedule:
    def __init__(self, plan, topology, clients, faults):
        self._plan = plan
        self._topology = topology
        self._clients = clients
        self._faults = faults
        self._deadline = 0

    def follow(self):
        for each in self._clients:
            each.start(f"{self._plan.seed} {each.number}")
        lab.wait_until(lambda: all(each.grants.value for each in self._clients), "the clients")
        self._deadline = monotonic() + self._plan.seconds
        with ThreadPoolExecutor(2) as threads:
            try:
                jobs = [threads.submit(self._harm_servers), threads.submit(self._harm_clients)]
                lab.wait_until(lambda: any(j.done() for j in jobs), "the end", float("inf"))
            finally:
                self._deadline = 0
        for job in jobs:
            job.result()

    def _goes_on(self):
        grants = sum(each.grants.value for each in self._clients)
        done = grants >= self._plan.acquisitions and len(self._faults) >= self._plan.faults
        return not done and monotonic() < self._deadline

    def _harm_servers(self):
        chance, deck = random.Random(f"{self._plan.seed} servers"), []
        while self._goes_on():
            self._inflict(self._topology.faults(chance), deck, chance, None)
            time.sleep(RECOVERY + chance.uniform(0, 2 * TTL))

    def _harm_clients(self):
        chance, deck = random.Random(f"{self._plan.seed} clients"), []
        while self._goes_on():
            victim = chance.choice(self._clients)
            self._inflict(victim.faults(chance), deck, chance, victim.number)
            time.sleep(chance.uniform(0, 2 * TTL))

    def _inflict(self, faults, deck, chance, victim):
        """Every kind comes once before any comes again. Some end within a ttl, some outlast it."""
        deck += [] if deck else chance.sample(sorted(faults), len(faults))
        kind, began = deck.pop(), monotonic()
        for _ in faults[kind]:
            time.sleep(chance.uniform(0.05, TTL * chance.choice((0.5, 0.5, 1.5, 2.5))))
        self._faults.append(Fault(kind, began, monotonic(), victim))


def _probe(prober, topology, plan):
    """With every client dead, the names have to come free and the store to empty itself."""
    time.sleep(max(map(free_after, client.NAMES)) + 0.1)
    prober.start(plan.seed, client.probe)
    prober.process.receive()
    with suppress(TimeoutError):
        lab.wait_until(lambda: not topology.stored(), "the sweep", plan.sweeping)
        return 0
    return topology.stored()


def _end_with_their_clients(attempts, faults):
    kills = [fault for fault in faults if fault.kind in ("client killed", "end")]
    for attempt in attempts:
        if attempt.outcome == "killed":
            ends = [
                k.ended for k in kills if k.client == attempt.client and k.ended > attempt.asked
            ]
            attempt.ended = min(ends, default=attempt.asked)
