"""What a site does with locks. It uses only names that release 0.1.0 documents."""

import random
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import django
from celery import Celery
from django.core.management import call_command

import django_dlock
from django_dlock import LockBusy, LockUnavailable, distributed_lock, resume_lease
from django_dlock.celery import UniqueTask

MODES = {"exclusive": {}, "reader": {"shared": True}, "one of two": {"limit": 2}}

leases = {}


def migrate():
    call_command("migrate", "django_dlock", database="locks", verbosity=0)


def take(name, **terms):
    """Return the fence, or the name of the error."""
    try:
        leases[name] = distributed_lock(name, **terms).acquire()
    except (LockBusy, LockUnavailable) as error:
        return type(error).__name__
    return leases[name].fence


def is_renewed(name):
    """Wait for a renewal that was sent after this call."""
    lease = leases[name]
    for _ in range(2):
        before = lease.remaining
        while not lease.lost and (remaining := lease.remaining) <= before:
            before = remaining
            time.sleep(0.01)
    return not lease.lost


def release(name):
    leases.pop(name).release()


def detach(name):
    return leases.pop(name).detach(60)


def resume(ticket):
    lease = resume_lease(ticket)
    leases[lease.name] = lease
    return lease.fence


def report():
    pass


def send_unique_task():
    with Celery(broker="memory://", set_as_current=False) as app:
        return app.task(name="report", base=UniqueTask, shared=False)(report).delay().id


def race(modes, turns, seed):
    """Return each turn's mode, fence, start and end. All processes share the monotonic clock."""
    choices, history = random.Random(seed), []
    while len(history) < turns:
        mode = choices.choice(modes)
        # Release 0.1.0 cannot read a row that newer processes share, and says so.
        with suppress(LockUnavailable), distributed_lock("hot", wait=60, **MODES[mode]) as lease:
            start = time.monotonic()
            time.sleep(0.002)
            history.append((mode, lease.fence, start, time.monotonic()))
        time.sleep(choices.random() / 100)
    return history


if __name__ == "__main__":
    django.setup()
    pipe = Connection(int(sys.argv[1]))
    pipe.send(django_dlock.__file__)
    while True:
        step, args, kwargs = pipe.recv()
        pipe.send(globals()[step](*args, **kwargs))
