"""A process that increments tallies under locks until it is killed."""

import asyncio
import itertools
import logging
import os
import random
import socket
import threading
import time
import traceback
from contextlib import contextmanager, nullcontext
from time import monotonic

from django.db import InterfaceError, OperationalError, connection, transaction

from django_dlock import LockBusy, LockLost, LockUnavailable, distributed_lock
from django_dlock.runtime.process import now
from tests.faults.checker import STYLES, style_of, ttl_of
from tests.faults.history import Journal

#: Held for a moment, so that faults meet grants, hand-offs and releases.
BRIEF = [f"brief:{style}" for style in STYLES]
#: Held for up to more than a ttl, so that faults meet holders and renewals.
LONG = [f"long:{style}" for style in STYLES]
#: With a ttl that outlasts a grace period, so that holders come back to a store that forgets.
LASTING = [f"lasting:{style}" for style in STYLES]
NAMES = BRIEF + LONG + LASTING


def work(pipe, number, seed, directory, routes, grants, guarding):
    """Messages are offsets for this process's wall clock."""
    _prepare(routes)
    for names in (BRIEF, LONG, LASTING):
        worker = Worker(number, directory / f"{os.getpid()}-{names[0]}", grants, guarding)
        chance = random.Random(f"{seed} {names}")
        threading.Thread(target=worker.run, args=(names, chance), daemon=True).start()
    true_time, true_time_ns = time.time, time.time_ns
    while True:
        offset = pipe.recv()
        time.time = lambda offset=offset: true_time() + offset
        time.time_ns = lambda offset=offset: true_time_ns() + offset * 10**9


def probe(pipe, number, seed, directory, routes, grants, guarding):
    """Try each name once, and then use the store as any project would, which sweeps it."""
    _prepare(routes)
    worker = Worker(number, directory / "probe", grants, guarding)
    for name in NAMES:
        worker.increment(name, wait=0, pause=0)
    pipe.send("probed")
    while not pipe.poll(0.5):
        worker.increment("probe", wait=0, pause=0)


def _prepare(routes):
    logging.disable(logging.WARNING)
    # Sentinels and Cluster nodes name their own ports, which still have to lead to our proxies.
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda host, port, *a, **k: resolve(host, routes.get(port, port), *a, **k)


class Worker:
    def __init__(self, number, path, grants, guarding):
        self._number = number
        self._journal = Journal(path)
        self._grants = grants
        self._guarding = guarding

    def run(self, names, chance):
        failed_at = dict.fromkeys(names, 0)
        for count in itertools.count():
            # Otherwise every client would soon be waiting for the one name that a fault holds up.
            name = chance.choice([n for n in names if failed_at[n] < monotonic() - 1] or names)
            if chance.random() < 0.05:  # Only a sweep removes what a dead holder leaves here.
                name = f"once:{os.getpid()}:{count}:{name}"
            pause = 0 if names is BRIEF else chance.uniform(0, 2.25 if names is LONG else 5)
            wait = chance.choice((0, 0.1, 0.2, 0.3) if names is BRIEF else (0, 1, 5))
            if not self.increment(name, wait, pause, on_loop=chance.random() < 0.05):
                failed_at[name] = monotonic() if wait else 0
                time.sleep(0.01)

    def increment(self, name, wait, pause, on_loop=False):
        note = self._journal.note
        note(client=self._number, name=name, asked=monotonic())
        outcome = "held"
        try:
            with self._locked(name, wait, on_loop) as lease, self._watching(lease) as watch:
                self._grants.value += 1
                _read_and_write(name, pause, watch)
        except LockBusy:
            outcome = "busy"
        except LockUnavailable:
            outcome = "unavailable"
        except LockLost:
            outcome = "lost"
        except OperationalError, InterfaceError:
            outcome = "database error"
        except Exception:
            note(crash=traceback.format_exc())
        if connection.errors_occurred:  # As at the end of a request.
            connection.close()
        note(outcome=outcome, ended=monotonic())
        return outcome == "held"

    @contextmanager
    def _locked(self, name, wait, on_loop):
        if style_of(name) == "atomic" and self._guarding:
            with distributed_lock(name, ttl=ttl_of(name), wait=wait, atomic=True) as lease:
                yield lease
        else:
            lock = distributed_lock(name, ttl=ttl_of(name), wait=wait)
            around = nullcontext() if style_of(name) == "autocommit" else transaction.atomic()
            with asyncio.run(lock.aacquire()) if on_loop else lock as lease, around:
                yield lease

    @contextmanager
    def _watching(self, lease):
        """Note for how long the lease would let its holder write. A lapse in between counts too."""
        [grant], promised = lease.grants, 0

        def watch():
            nonlocal promised
            # The clock is read before the lease, so a freeze in between never overstates it.
            began, left = monotonic(), grant.sure_until - now()
            if left > 0 and not lease.lost:
                promised = began + left
            self._journal.note(valid_until=promised)

        self._journal.note(fence=lease.fence, valid_from=monotonic())
        watch()
        try:
            yield watch
        finally:
            watch()
            self._journal.note(valid_until=min(monotonic(), promised))


def _read_and_write(name, pause, watch):
    with connection.cursor() as cursor:
        cursor.execute("SELECT total FROM tally WHERE name = %s", [name])
        [total] = cursor.fetchone() or [0]
        until = monotonic() + pause
        while (left := until - monotonic()) > 0:
            time.sleep(min(left, 0.2))
            watch()
        cursor.execute(
            "UPDATE tally SET total = %s, commits = commits + 1 WHERE name = %s", [total + 1, name]
        )
