"""A soft time limit at the worst moments."""

import sys
from contextvars import copy_context
from itertools import count
from pathlib import Path

import pytest
from celery.exceptions import SoftTimeLimitExceeded

import django_dlock
from django_dlock import current_lease, distributed_lock, held_locks
from lab import wait_until
from tests.support.locks import is_free

PACKAGE = str(Path(django_dlock.__file__).parent)


def interrupted(function, moment):
    """Raise a soft limit at one of the points in our code where Python runs signal handlers."""
    points = count()

    def profiler(frame, event, _argument):
        ours = frame.f_code.co_filename.startswith(PACKAGE)
        if ours and event in ("call", "c_return") and next(points) == moment:
            raise SoftTimeLimitExceeded

    sys.setprofile(profiler)
    try:
        result = function()
    finally:
        sys.setprofile(None)
    return result, next(points) > moment, current_lease()


# Python drops what is raised while it closes a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("autoretry_for", [(), (Exception,)])
def test_wherever_a_soft_limit_lands_the_lock_does_not_stay(app, redis_store, autoretry_for):
    @app.task(shared=False, autoretry_for=autoretry_for)
    @distributed_lock("{key}", ttl=1)
    def task(key): ...

    task.apply(["connect"])
    kept = []  # As a worker's process keeps its context, and a log its tracebacks.
    for moment in count():
        context = copy_context()
        result, landed, lease = context.run(interrupted, lambda: task.apply([moment]), moment)  # noqa: B023
        kept.append((context, result))
        assert lease is None
        if not landed:
            break
    assert moment > 20
    wait_until(lambda: not held_locks(), "every lock to be free", 10)


def test_a_lease_that_a_timed_out_task_gave_away_is_freed_and_says_so(app, key, memory_store):
    leases = []

    @app.task(shared=False)
    def task():
        leases.append(distributed_lock(key).acquire())
        raise SoftTimeLimitExceeded

    with distributed_lock("the caller's") as outer:
        task.apply()
        assert current_lease() is outer
    assert leases[0].lost
    assert is_free(key)
