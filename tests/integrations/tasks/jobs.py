"""The tasks that real workers run. Each reports to the journal under the key that it is given."""

import functools
import os
import signal
import time

from celery import current_task, signals
from django.db import connection

from django_dlock import current_lease, distributed_lock
from django_dlock.celery import UniqueTask
from tests.integrations.tasks import journal
from tests.integrations.tasks.app import app, task

SHORT_TTL = 1.0
#: Celery stores RETRY after sending a task's own retry, which must not have finished by then.
RETRY_DELAY = 0.5


# Receivers run in order, so by the time of a report UniqueTask has done its part.
@signals.worker_ready.connect
def _report_ready(sender, **_):
    if sender.app is app:
        journal.note(f"ready:{sender.hostname}")


@signals.task_retry.connect
def _report_retry(sender, request, **_):
    if sender.app is app:
        journal.note(f"retried:{request.id}")


@signals.task_received.connect
def _report_delivery(request, **_):
    if request.app is app:
        journal.note(f"delivered:{request.id}", request.argsrepr)


@signals.task_revoked.connect
def _report_discard(sender, request, **_):
    if sender.app is app:
        journal.note(f"discarded:{request.id}")


@signals.task_postrun.connect
def _report_attempt(task_id, task, state, **_):
    if task.app is app and not task.ignore_result:
        journal.note(f"ended:{task_id}", state)


def work(key, pause=False):
    """Note the run, and with `pause` wait for the test. Return which run of the key it is."""
    count = journal.note(key, current_task.request.id)
    if pause:
        journal.wait_at(key)
    return count


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pausing_first(function):
    """Hold the first delivery before it reaches the lock."""

    @functools.wraps(function)
    def wrapper(key):
        if journal.note(f"arrived:{key}") == 1:
            journal.wait_at(key)
        return function(key)

    return wrapper


@task()
def plain(value):
    return value


@task(max_retries=0)
@distributed_lock("{key}")
def locked(key, pause=False, extra=None):
    return work(key, pause)


@task()
@distributed_lock("{key}")
def append(previous, key):
    return [*previous, key]


@task()
@distributed_lock("{key}", limit=2)
def one_of_two(key):
    return work(key, pause=True)


@task()
@distributed_lock("{key}", shared=True)
def reading(key):
    return work(key, pause=True)


@task()
@distributed_lock(lambda key, names: names)
def with_names(key, names):
    return work(key)


@task()
@distributed_lock("{key}", on_busy=lambda *args, **kwargs: "busy")
def answering(key, pause=False):
    return work(key, pause)


@task(autoretry_for=(OSError,), max_retries=1, default_retry_delay=RETRY_DELAY)
@distributed_lock("{key}", on_busy="skip", min_hold=1.5)
def periodic_and_failing_once(key):
    if work(key) == 1:
        raise OSError
    return "done"


@task()
@distributed_lock("{key}", on_busy="skip")
def skipping(key, pause=False):
    return work(key, pause)


@task()
@distributed_lock("{key}", on_busy="raise")
def raising(key, pause=False):
    return work(key, pause)


@task()
@distributed_lock("{key}", on_busy="skip", min_hold=60)
def periodic(key):
    return work(key)


@task(autoretry_for=(Exception,), max_retries=1, default_retry_delay=RETRY_DELAY)
@distributed_lock("{key}")
def failing_once(key):
    if work(key) == 1:
        raise ConnectionError
    return {"retries": current_task.request.retries, "headers": current_task.request.headers}


@task(bind=True, max_retries=0)
@distributed_lock("{key}:outer")
@distributed_lock("{key}:inner")
def stacked(self, key):
    work(key)
    return self.request.retries


@distributed_lock("{key}", wait=0)
def helper(key):
    return "helped"


@task()
def calling_a_helper(key):
    work(key)
    return helper(key)


@task()
def calling_a_task(key):
    work(key)
    return locked(key)


@task(bind=True, max_retries=1)
@distributed_lock("{key}:{depth}", wait=0)
def recursive(self, key, depth, retry=False):
    journal.note(key, depth)
    if depth == 0 and retry and not self.request.retries:
        raise self.retry(countdown=RETRY_DELAY)
    return depth and recursive(key, depth - 1, retry)


@task(autoretry_for=(Exception,), max_retries=0)
@pausing_first
@distributed_lock("{key}")
def late_at_the_lock(key):
    return work(key)


@task()
@distributed_lock("{key}", wait=30)
def waiting(key):
    return work(key)


@task()
@distributed_lock("{key}", ttl=SHORT_TTL)
def stubborn(key):
    """Only SIGKILL ends it, so nothing of it releases the lock."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    work(key)
    time.sleep(journal.PATIENCE)


@task(acks_late=True)
@distributed_lock("{key}", ttl=SHORT_TTL)
def acking_late(key, pause=False):
    return work(key, pause)


@task()
@distributed_lock("{key}", ttl=0.3)
def hogging(key, query):
    """Keep the CPU for two leases, and with it gevent's hub."""
    end = time.monotonic() + 0.6
    while time.monotonic() < end:
        pass
    if query:
        connection.cursor().execute("SELECT 1")
        work(key)


@task()
@distributed_lock("{key}", ttl=2)
def outlasting_its_ttl(key):
    time.sleep(2.1)
    return current_lease().lost


@task(max_retries=0, ignore_result=True, acks_late=True, reject_on_worker_lost=True)
@distributed_lock("{batch}:{key}", ttl=2)
def turn(batch, key, number, seconds, dies=False):
    begun = time.monotonic()
    if dies and journal.note(f"deaths:{batch}:{number}") == 1:
        die()
    time.sleep(seconds)
    journal.note(batch, [key, number, begun, time.monotonic()])


def _count_run(key, number):
    journal.note(f"started:{key}", number)
    time.sleep(0.02)
    journal.note(f"finished:{key}", number)


_counted = distributed_lock("{key}", ttl=SHORT_TTL)(_count_run)
acked_early = task(name="acked_early", ignore_result=True)(_counted)
acked_late = task(name="acked_late", ignore_result=True, acks_late=True)(_counted)


@task(base=UniqueTask)
def unique(key, pause=False):
    return work(key, pause)


@task(base=UniqueTask, unique_key="{key}", unique_until="finish")
def unique_to_the_end(key, pause=False):
    return work(key, pause)


@task(base=UniqueTask, unique_key="{key}", autoretry_for=(Exception,))
@distributed_lock("{key}")
def unique_and_locked(key, pause=False):
    return work(key, pause)


@task(base=UniqueTask)
@distributed_lock("{key}")
def unique_by_arguments(key, extra):
    return work(key)


@task(base=UniqueTask)
@distributed_lock("{key}", on_busy="skip")
def unique_and_skipping(key):
    return work(key)


@task(base=UniqueTask, bind=True, unique_until="finish")
def scheduling_itself(self, key):
    return work(key) == 1 and [self.apply_async([key], countdown=1).id for _ in range(2)]


@task(base=UniqueTask, unique_key="{key}", debounce=0.1)
def debounced(key, value):
    journal.note(key, value)
    return value


@task(base=UniqueTask, unique_key="{key}", debounce=0.1, debounce_max=0.3, ignore_result=True)
@distributed_lock("{key}")
def debounced_at_most(key, value):
    journal.note(key, value)


def _retry_once(self, key, then=None):
    if work(key, pause=True) == 1 and not self.request.retries:
        raise self.retry(args=then and [then], countdown=RETRY_DELAY)
    return self.request.retries


unique_retrying = task(base=UniqueTask, bind=True, name="retrying", unique_key="{key}")(_retry_once)
unique_retrying_to_the_end = task(
    base=UniqueTask, bind=True, name="retrying_to_end", unique_key="{key}", unique_until="finish"
)(_retry_once)
