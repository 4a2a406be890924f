"""Looking at locks from outside."""

from contextlib import contextmanager, suppress

from django_dlock import LockBusy, LockUnavailable, distributed_lock, force_release, held_locks
from lab import wait_until
from tests.support.children import in_thread


def is_free(name, **terms):
    """Whether a stranger can have the name right now."""

    def attempt():
        try:
            distributed_lock(name, wait=0, **terms).acquire().release()
        except LockBusy:
            return False
        return True

    return in_thread(attempt).result(30)


def until_free(name, timeout=20):
    wait_until(lambda: is_free(name), f"{name!r} to be free", timeout)


def until_it_answers():
    def answers():
        with suppress(LockUnavailable):
            return held_locks("default") is not None

    wait_until(answers, "the store to answer")


def until_waiting(name, count):
    def queued():
        return any(info.waiters == count for info in held_locks("default", name))

    wait_until(queued, f"{count} waiters for {name!r}", 20)


def until_lost(lease):
    wait_until(lambda: lease.lost, f"{lease} to be lost", 20)


def take_away(name):
    for info in held_locks("default", name):
        assert force_release(info)


@contextmanager
def recording(signal):
    received = []

    def receiver(sender, signal, **details):
        received.append(details)

    signal.connect(receiver)
    try:
        yield received
    finally:
        signal.disconnect(receiver)


def hold(pipe, name, terms):
    """For a child: take a lock, say so, and let go when told. Return whether it was lost."""
    with distributed_lock(name, on_lost="log", **terms) as lease:
        pipe.send(lease.fence)
        pipe.recv()
        return lease.lost
