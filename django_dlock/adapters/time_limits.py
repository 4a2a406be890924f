"""A soft time limit is raised from a signal handler, so it can land inside our own clean-up.

The worker's process lives on, and would renew such a lock for ever.
"""

import functools
from typing import Any
from weakref import ref

from django_dlock.policy.hold import Hold
from django_dlock.policy.holder import Holder
from django_dlock.policy.keeper import keeper
from django_dlock.policy.ownership import entered, entered_leases
from django_dlock.runtime.flows import run


@functools.cache
def watch() -> None:
    from celery.exceptions import Retry, SoftTimeLimitExceeded
    from celery.signals import task_postrun

    def after_task(task_id: str, retval: Any, **_: Any) -> None:
        if isinstance(retval.exc if isinstance(retval, Retry) else retval, SoftTimeLimitExceeded):
            _free_locks_of(task_id)

    task_postrun.connect(after_task, weak=False)


def _free_locks_of(task_id: str) -> None:
    def is_its(hold: Hold) -> bool:
        return Holder.parse(hold.bid.holder).task_id == task_id

    entered.set(tuple(ref(each) for each in entered_leases() if not any(map(is_its, each.holds))))
    for reference in keeper().holds.copy().values():
        if (hold := reference()) and is_its(hold):
            run(hold.release())
            hold.refused = True  # The task may have handed a lease to someone who relies on it.
