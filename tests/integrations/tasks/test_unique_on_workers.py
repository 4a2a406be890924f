"""`UniqueTask` from the call to the end of the run."""

import time

import celery
import pytest
from celery import chain, chord, group
from celery.exceptions import TaskRevokedError

from django_dlock import distributed_lock, held_locks
from lab import wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import Worker, site
from tests.support.children import in_thread


@pytest.fixture(
    scope="module",
    params=[("prefork", "postgres"), ("threads", "redis"), ("gevent", "redis")],
    ids="-".join,
    autouse=True,
)
def worker(request, servers):
    pool, kind = request.param
    with site(servers, kind), Worker(pool, worker_prefetch_multiplier=0) as worker:
        yield worker


def markers(key):
    """The ids of the tasks that have a marker for the key."""
    found = [info for info in held_locks() if info.name.startswith("unique:") and key in info.name]
    return [info.holder.task_id for info in found]


def until_ended(result):
    def ended():
        return set(journal.read(f"ended:{result.id}")) - {"RETRY"}

    wait_until(ended, f"{result.id} to end", journal.PATIENCE)


def test_a_hundred_triggers_during_a_run_give_exactly_one_more_run(key):
    first = jobs.unique_and_locked.delay(key, pause=True)
    journal.until(key)
    second = jobs.unique_and_locked.delay(key)

    def trigger(times):
        return {jobs.unique_and_locked.delay(key).id for _ in range(times)}

    # The first round races with the queued task, which finds the lock busy and is parked.
    for times_parked in range(2):
        journal.until(f"retried:{second.id}", times_parked)
        threads = [in_thread(trigger, 17) for _ in range(3)]
        assert [thread.result(30) for thread in threads] == [{second.id}] * 3
    journal.let_through(key)
    until_ended(second)
    assert journal.read(key) == [first.id, second.id]
    assert markers(key) == []


def test_a_call_during_a_run_is_queued(key):
    first = jobs.unique.delay(key, pause=True)
    journal.until(key)
    second = jobs.unique.delay(key, pause=True)
    assert journal.until(key, 2) == [first.id, second.id]
    journal.let_through(key, 2)


def test_until_finish_a_call_during_a_run_shares_its_result(key):
    first = jobs.unique_to_the_end.delay(key, pause=True)
    journal.until(key)
    duplicate = jobs.unique_to_the_end.delay(key)
    journal.let_through(key)
    assert (duplicate.id, outcome(duplicate)) == (first.id, 1)
    last = jobs.unique_to_the_end.delay(key)
    until_ended(last)
    assert (outcome(last), markers(key)) == (2, [])


def test_until_finish_the_marker_lasts_through_a_retry(key):
    task = jobs.unique_retrying_to_the_end
    result = task.delay(key)
    journal.let_through(key)
    journal.until(f"ended:{result.id}")
    assert task.delay(key).id == result.id
    journal.let_through(key)
    until_ended(result)
    assert (outcome(result), markers(key)) == (1, [])


def test_a_retry_with_other_arguments_moves_the_marker(key):
    other = key[::-1]
    result = jobs.unique_retrying_to_the_end.delay(key, then=other)
    journal.let_through(key)
    journal.until(f"ended:{result.id}")
    assert (markers(key), markers(other)) == ([], [result.id])
    journal.let_through(other)
    until_ended(result)
    assert markers(other) == []


def test_a_retry_is_sent_although_a_later_call_has_the_marker(key):
    first = jobs.unique_retrying.delay(key)
    journal.until(key)
    later = jobs.unique_retrying.apply_async([key], countdown=600)
    journal.let_through(key, 2)
    until_ended(first)
    assert (outcome(first), markers(key)) == (1, [later.id])


def test_arguments_that_the_broker_changes_keep_their_marker_while_the_task_comes_back(key):
    arguments = {"key": key, "extra": {1: "becomes the key '1'"}}
    with distributed_lock(key):
        result = jobs.unique_by_arguments.delay(**arguments)
        journal.until(f"retried:{result.id}")
        assert jobs.unique_by_arguments.delay(**arguments).id == result.id
    until_ended(result)
    assert markers(key) == []


def test_a_skipped_task_leaves_no_marker(key):
    with distributed_lock(key):
        result = jobs.unique_and_skipping.delay(key)
        until_ended(result)
    assert outcome(result)["skipped"]
    assert markers(key) == []


def test_chains_groups_and_chords_run_in_full_beside_a_queued_call(key):
    queued = jobs.unique.apply_async([key], countdown=600)
    step = jobs.unique.si(key)
    assert outcome(chain(step.clone(), step.clone(), step.clone()).delay()) == 3
    assert sorted(map(outcome, group(step.clone(), step.clone()).delay())) == [4, 5]
    assert outcome(chord([step.clone(), step.clone()], step.clone()).delay()) == 8
    assert markers(key) == [queued.id]


def test_a_task_sent_by_name_is_not_checked_and_frees_no_marker(key):
    queued = jobs.unique.apply_async([key], countdown=600)
    until_ended(app.send_task(jobs.unique.name, [key]))
    assert markers(key) == [queued.id]


def test_after_a_revoke_the_next_call_runs(key):
    jobs.unique.apply_async([key], countdown=600).revoke()
    assert outcome(jobs.unique.delay(key)) == 1


def test_after_a_revoke_from_the_command_line_the_next_call_runs(key):
    queued = jobs.unique.apply_async([key], countdown=600)
    app.control.broadcast("revoke", {"task_id": queued.id}, reply=True, limit=1, timeout=30)
    if celery.version_info < (5, 6):  # It stores the state only when the task is due.
        app.backend.mark_as_revoked(queued.id)
    assert isinstance(outcome(queued), TaskRevokedError)
    assert outcome(jobs.unique.delay(key)) == 1


def test_a_worker_that_discards_a_revoked_task_frees_its_marker(key):
    app.control.broadcast("revoke", {"task_id": key}, reply=True, limit=1, timeout=30)
    jobs.unique.apply_async([key], task_id=key)
    journal.until(f"discarded:{key}")
    assert markers(key) == []


def test_a_task_that_expires_while_it_is_refused_leaves_no_marker(key):
    with distributed_lock(key):
        result = jobs.unique_and_locked.apply_async([key], expires=0.3)
        journal.until(f"discarded:{result.id}")
    assert markers(key) == []


def test_until_finish_a_task_can_schedule_its_own_next_run_once(key):
    first, again = outcome(jobs.scheduling_itself.delay(key))
    assert [first, again] == journal.until(key, 2)[1:] * 2


def test_a_burst_of_debounced_calls_runs_once_with_the_last_arguments(key):
    results = [jobs.debounced.apply_async([key, n], countdown=600) for n in range(20)]
    assert jobs.debounced.queued(key, None) == results[0]
    results.append(jobs.debounced.delay(key, "last"))
    assert {result.id for result in results} == {results[0].id}
    assert (outcome(results[0]), journal.read(key)) == ("last", ["last"])
    assert jobs.debounced.queued(key, None) is None


def test_calls_that_never_stop_are_run_by_debounce_max_and_the_last_is_not_lost(key):
    number, give_up = 0, time.monotonic() + journal.PATIENCE
    while len(journal.read(key)) < 2 and time.monotonic() < give_up:
        jobs.debounced_at_most.apply_async([key, number := number + 1], countdown=600)
    assert len(journal.read(key)) >= 2
    wait_until(lambda: number in journal.read(key), "the last call to run")
