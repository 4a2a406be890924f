"""Distributed locks for Django views, Celery tasks and plain code."""

from django_dlock.core.lease import Lease, current_lease
from django_dlock.core.listing import LockInfo, force_release, held_locks, revoke
from django_dlock.db.patches import install
from django_dlock.errors import LockBusy, LockError, LockLost, LockUnavailable
from django_dlock.lock import DistributedLock, aresume_lease, distributed_lock, resume_lease

__all__ = [
    "DistributedLock",
    "Lease",
    "LockBusy",
    "LockError",
    "LockInfo",
    "LockLost",
    "LockUnavailable",
    "aresume_lease",
    "current_lease",
    "distributed_lock",
    "force_release",
    "held_locks",
    "resume_lease",
    "revoke",
]

install()
