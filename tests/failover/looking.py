"""Looking at one server behind the lock's back."""

from django_dlock import distributed_lock
from django_dlock.policy.conf import QUORUM
from example_project.lab import wait_until
from tests.faults.topologies import key_of


def quorum_of(*members):
    return {"BACKEND": QUORUM, "OPTIONS": {"members": list(members)}}


def holders(server, name, db=0):
    """The tokens that a Redis has as holders of a name."""
    with server.client(db, decode_responses=True) as client:
        lines = (client.hget(key_of(name), name) or "").splitlines()[1:]
    return [line.split()[0] for line in lines if line.split()[1] == "H"]


def token(lease):
    return lease.holds[0].bid.token


def until_renewed(*leases, times=2):
    """The first renewal may have been under way already. The second was sent after this call."""
    for _ in range(times):
        for lease, before in [(lease, lease.holds[0].deadline) for lease in leases]:
            wait_until(
                lambda lease=lease, before=before: lease.lost or lease.holds[0].deadline > before,
                f"{lease} to be renewed",
                30,
            )
            lease.check()


def take_and_release(name, **terms):
    """Return the fence."""
    with distributed_lock(name, **terms) as lease:
        return lease.fence
