"""A soft time limit is raised from a signal handler, so it can land inside our own clean-up.

The worker may keep the traceback, and with it the lease, which would then be renewed for ever.
"""

from celery.exceptions import Retry, SoftTimeLimitExceeded

from django_dlock.core.grant import registry
from django_dlock.core.holder import Holder
from django_dlock.core.lease import Lease
from django_dlock.runtime.flows import run


def free_locks_if_timed_out(task_id: str, outcome: object) -> None:
    if isinstance(outcome.exc if isinstance(outcome, Retry) else outcome, SoftTimeLimitExceeded):
        _free_locks_of(task_id)


def _free_locks_of(task_id: str) -> None:
    for grant in registry().grants.copy().values():
        if Holder.parse(grant.bid.holder).task_id == task_id:
            for user in grant.users():
                if isinstance(user, Lease):
                    user.end()
            run(grant.release())
            grant.report_loss()  # The task may have handed a lease to someone who relies on it.
