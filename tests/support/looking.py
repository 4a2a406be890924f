"""Looking at one server behind the lock's back."""

from django_dlock import distributed_lock
from django_dlock.core.grant import registry
from django_dlock.core.settings import QUORUM, get_backend
from django_dlock.runtime.process import now
from lab import wait_until
from tests.faults.topologies import key_of
from tests.support.locks import until_waiting


def quorum_of(*members):
    return {"BACKEND": QUORUM, "OPTIONS": {"members": list(members)}}


def holders(server, name, db=0):
    """The tokens that a Redis has as holders of a name."""
    with server.client(db, decode_responses=True) as client:
        lines = (client.hget(key_of(name), name) or "").splitlines()[1:]
    return [line.split()[0] for line in lines if line.split()[1] == "H"]


def token(lease):
    return lease.grants[0].bid.token


def until_settled():
    """A quorum answers before its slowest member has. Any other backend is settled already."""
    members = getattr(get_backend("default"), "_members", ())
    wait_until(lambda: not any(member.backlog for member in members), "the members to answer")


def until_refused(name, count):
    """The store lists a waiter before it has heard so, and until then an outage fails it."""
    until_waiting(name, count)
    grants = [g for g in registry().grants.copy().values() if g.name == name and not g.bid.fence]
    wait_until(lambda: all(grant.bid.since for grant in grants), "the waiters to be told")


def renew_in(seconds, lease):
    """Bring the next renewal forward, so that a test need not race with a short ttl."""
    [grant] = lease.grants
    grant.due = now() + seconds
    registry().changed.set()


def until_renewed(*leases, times=2, at_once=False):
    """The first renewal may have been under way already. The second was sent after this call."""
    for _ in range(times):
        for lease, before in [(lease, lease.grants[0].deadline) for lease in leases]:
            if at_once:
                renew_in(0, lease)
            wait_until(
                lambda lease=lease, before=before: lease.lost or lease.grants[0].deadline > before,
                f"{lease} to be renewed",
                30,
            )
            lease.check()


def until_unsure(lease):
    wait_until(lambda: lease.grants[0].sure_until < now(), "the store's last word to be old")


def take_and_release(name, **terms):
    """Return the fence."""
    with distributed_lock(name, **terms) as lease:
        return lease.fence
