"""The client processes as the run sees them, and what can befall one."""

import time

from django.conf import settings

from lab import Proxy
from lab.proxy import COMMIT
from tests.faults import client
from tests.faults.checker import TTL
from tests.support.children import Child, Value


class Client:
    """One place in the run. A process that is killed has a successor with the same proxies."""

    def __init__(self, number, topology, ledger, directory):
        self.number = number
        self.grants = Value("q", 0, lock=False)  # A killed process would never free a mutex.
        self._links = {}
        topology.connect(self._links)
        routes = {port: proxy.port for port, proxy in self._links.items()}
        self._to_ledger = topology.enter_context(Proxy(ledger["PORT"]))
        databases = {"default": {**ledger, "PORT": self._to_ledger.port}}
        if topology.rows:
            databases["locks"] = {**topology.rows, "PORT": routes[topology.rows["PORT"]]}
        self._arguments = directory, routes, self.grants, topology.guarding
        self._settings = {
            "DLOCK": topology.dlock,
            "DATABASES": databases,
            "CACHES": {**settings.CACHES, **topology.caches},
        }
        self.process = None

    def start(self, seed, role=client.work):
        self.process = Child(role, self.number, seed, *self._arguments, **self._settings)

    def kill(self):
        if self.process:
            self.process.kill()

    def faults(self, chance):
        links = list(self._links.values())
        links = chance.sample(links, chance.choice((1, len(links))))
        seed, delay = chance.random(), chance.uniform(0.005, 0.3)
        offset = chance.choice((-1, 1)) * chance.choice((10, 600, 200_000))
        return {
            "client killed": self._crash(seed),
            "client frozen": self._freeze(),
            "clock skewed": self._skew(offset),
            "connection cut": _harm(links, "cut"),
            "connection silent": _harm(links, "blackhole"),
            "connection delayed": _harm(links, "delay", delay),
            "replies dropped": _harm(links, "drop_replies"),
            "database cut": _harm([self._to_ledger], "cut"),
            "database silent": _harm([self._to_ledger], "blackhole"),
            "host silent at a write": self._lose_network(b"UPDATE"),
            "host silent at a commit": self._lose_network(COMMIT),
        }

    def _crash(self, seed):
        self.kill()
        yield
        self.start(seed)

    def _freeze(self):
        self.process.freeze()
        yield
        self.process.thaw()

    def _lose_network(self, request):
        """Every link goes silent with that request on its way, for long enough to lose a lease."""
        self._to_ledger.blackhole_at(request).wait(2 * TTL)
        for _ in _harm([self._to_ledger, *self._links.values()], "blackhole"):
            time.sleep(TTL)
            yield

    def _skew(self, offset):
        self.process.send(offset)  # It stays until the next skew or kill.
        yield


def _harm(links, how, *args):
    for link in links:
        getattr(link, how)(*args)
    yield
    for link in links:
        link.heal()
