"""The message that a refused task sends, and a soft time limit at the worst moments."""

import sys
from contextvars import copy_context
from datetime import UTC, datetime
from itertools import count, pairwise
from pathlib import Path

import pytest
from celery.app.trace import build_tracer
from celery.backends.cache import CacheBackend
from celery.exceptions import Retry, SoftTimeLimitExceeded
from celery.signals import after_task_publish
from kombu import Producer
from kombu.exceptions import EncodeError, OperationalError

import django_dlock
from django_dlock import current_lease, distributed_lock, held_locks
from django_dlock.integrations import tasks
from lab import wait_until
from tests.support.locks import is_free

PACKAGE = str(Path(django_dlock.__file__).parent)


@pytest.fixture
def refuse(app, key, memory_store):
    """Run a task whose lock is busy as a worker would, and return what it raises."""

    @app.task(shared=False)
    @distributed_lock(key)
    def task(*args): ...

    def refuse(*args, **request):
        task.push_request(id="id", called_directly=False, **request)
        try:
            with pytest.raises((Retry, EncodeError)) as raised:
                task(*args)
        finally:
            task.pop_request()
        return raised.value

    lease = distributed_lock(key).acquire()
    yield refuse
    lease.release()


def delays(app, refuse, attempts):
    """The countdowns of a task that is refused again and again."""
    headers = {}
    for _ in range(attempts):
        delay, before = refuse(headers=headers).when, datetime.now(UTC)
        [message] = app.sent()
        assert (datetime.fromisoformat(message.headers["eta"]) - before).total_seconds() < delay + 1
        headers = {tasks.ATTEMPTS_HEADER: message.headers[tasks.ATTEMPTS_HEADER]}
        yield delay


def test_the_delay_grows_to_half_a_minute_and_keeps_its_jitter(app, refuse):
    found = list(delays(app, refuse, 60))
    assert found[0] <= 0.2
    assert all(earlier < later for earlier, later in pairwise(found[:41:10]))
    assert 15 <= min(found[-10:]) < max(found[-10:]) <= 30


def test_the_delay_stays_below_a_short_visibility_timeout(app, refuse):
    app.conf.broker_transport_options = {"visibility_timeout": 4}
    assert 1 <= max(delays(app, refuse, 40)) <= 2


def test_a_task_comes_back_to_the_queue_that_it_came_from_with_its_priority(app, refuse, key):
    refuse(delivery_info={"exchange": "", "routing_key": f"{key}.other", "priority": 3})
    [message] = app.sent(f"{key}.other")
    assert (message.headers["id"], message.properties["priority"]) == ("id", 3)


@pytest.mark.parametrize("failure", [OperationalError, SoftTimeLimitExceeded])
def test_sending_is_repeated_until_it_works(app, refuse, monkeypatch, failure):
    failures, publish = [failure()] * 3, Producer.publish

    def failing(*args, **kwargs):
        if failures:
            raise failures.pop()
        return publish(*args, **kwargs)

    monkeypatch.setattr(Producer, "publish", failing)
    monkeypatch.setattr(tasks, "PUBLISH_PAUSE", 0)
    assert isinstance(refuse(), Retry)
    assert (failures, len(app.sent())) == ([], 1)


def test_a_task_that_no_accepted_serializer_can_encode_fails_and_is_not_pickled(app, refuse):
    assert isinstance(refuse(object()), EncodeError)
    assert app.sent() == []


def test_the_retry_state_does_not_replace_the_outcome_of_a_quicker_copy(app, key, memory_store):
    @app.task(shared=False, backend=CacheBackend(app, backend="memory"))
    @distributed_lock(key)
    def task(): ...

    def copy_ends(**_):
        states.append(task.AsyncResult(key).state)
        task.backend.mark_as_failure(key, ValueError())

    states, lease = [], distributed_lock(key).acquire()
    after_task_publish.connect(copy_ends, sender=task.name)
    build_tracer(task.name, task, app=app)(key, [], {}, {"id": key})
    lease.release()
    assert [*states, task.AsyncResult(key).state] == ["RETRY", "FAILURE"]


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
