"""What a task on a real worker does about a lock that is taken."""

from fractions import Fraction

import pytest
from celery import chain, chord
from celery.exceptions import TaskRevokedError

from django_dlock import LockBusy, distributed_lock, held_locks
from django_dlock.core.tables import query
from django_dlock.parking.rows import TASKS
from lab import wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import Worker, site
from tests.support.children import in_thread
from tests.support.locks import is_free, until_waiting
from tests.support.parking import parked_behind


@pytest.fixture(scope="module", autouse=True)
def worker(servers):
    with site(servers, "redis"), Worker("prefork") as worker:
        yield worker


def until_retried(result):
    journal.until(f"retried:{result.id}")


def test_a_busy_task_comes_back_under_its_id_although_it_has_no_retries(key):
    with distributed_lock(key):
        result = jobs.locked.delay(key)
        until_retried(result)
        assert result.state == "RETRY"
        assert (type(result.result), result.result.name) == (LockBusy, key)
        assert journal.read(key) == []
    assert outcome(result) == 1
    assert journal.read(key) == [result.id]


def test_a_task_sent_by_name_is_locked_too(key):
    with distributed_lock(key):
        result = app.send_task(jobs.locked.name, [key])
        until_retried(result)
    assert outcome(result) == 1


def test_a_task_sent_with_another_serializer_than_its_own_comes_back(key):
    with distributed_lock(key):
        result = jobs.locked.apply_async([key], {"extra": Fraction(1, 3)}, serializer="pickle")
        until_retried(result)
    assert outcome(result) == 1


def test_a_task_sent_to_ignore_its_result_stores_nothing_while_it_comes_back(key):
    with distributed_lock(key):
        result = jobs.locked.apply_async([key], ignore_result=True)
        until_retried(result)
        assert app.AsyncResult(result.id).state == "PENDING"
    journal.until(key)


def test_a_refusal_leaves_an_automatic_retry_for_a_real_failure(key):
    with distributed_lock(key):
        result = jobs.failing_once.delay(key)
        until_retried(result)
    assert outcome(result) == {"retries": 1, "headers": {}}


def test_a_task_keeps_its_own_headers_while_it_comes_back(key):
    with distributed_lock(key):
        result = jobs.failing_once.apply_async([key], headers={"tenant": 7})
        until_retried(result)
    assert outcome(result)["headers"] == {"tenant": 7}


def test_a_task_that_expires_while_it_is_refused_never_runs(key):
    with distributed_lock(key):
        assert isinstance(outcome(jobs.locked.apply_async([key], expires=0.5)), TaskRevokedError)
    assert journal.read(key) == []


def test_a_task_that_is_revoked_while_it_is_refused_stops_coming_back(key):
    with distributed_lock(key):
        result = jobs.locked.delay(key)
        until_retried(result)
        result.revoke()
        journal.until(f"discarded:{result.id}")
    assert journal.read(key) == []


def test_a_chain_goes_on_after_a_link_that_had_to_come_back(key):
    with distributed_lock(key):
        result = chain(jobs.plain.s([0]), jobs.append.s(key), jobs.append.s(f"{key}2")).delay()
        until_retried(result.parent)
    assert outcome(result) == [0, key, f"{key}2"]


def test_a_chord_keeps_its_order_when_a_member_had_to_come_back(key):
    with distributed_lock(key):
        result = chord([jobs.append.s([], key), jobs.plain.s("last")], jobs.plain.s()).delay()
        until_retried(result.parent.results[0])
    assert outcome(result) == [[key], "last"]


def test_three_triggers_during_a_run_give_three_more_runs(key):
    first = jobs.locked.delay(key, pause=True)
    journal.until(key)
    later = [jobs.locked.delay(key) for _ in range(3)]
    for result in later:
        until_retried(result)
    journal.let_through(key)
    assert sorted(map(outcome, [first, *later])) == [1, 2, 3, 4]


def test_a_skipped_task_says_so_and_its_chain_goes_on(key):
    with distributed_lock(key):
        result = chain(jobs.skipping.s(key), jobs.plain.s()).delay()
        assert outcome(result) == {"skipped": True, "reason": "busy", "lock": key}
    assert journal.read(key) == []


def test_a_task_that_is_told_to_raise_fails_with_the_name_of_the_lock(key):
    with distributed_lock(key):
        error = outcome(jobs.raising.delay(key))
    assert (type(error), error.name) == (LockBusy, key)


def test_min_hold_lets_a_short_job_run_once_for_two_schedulers(key):
    assert outcome(jobs.periodic.delay(key)) == 1
    assert outcome(jobs.periodic.delay(key))["skipped"]


def test_a_task_gives_back_its_outer_lock_while_the_inner_one_is_busy(key):
    with distributed_lock(f"{key}:inner"):
        result = jobs.stacked.delay(key)
        until_retried(result)
        with distributed_lock(f"{key}:outer"):
            assert parked_behind(f"{key}:outer") == parked_behind(f"{key}:inner") == 1
    assert outcome(result) == 0
    assert journal.read(key) == [result.id]


@pytest.mark.parametrize("caller", [jobs.calling_a_helper, jobs.calling_a_task])
def test_something_locked_that_a_task_calls_raises_and_does_not_repeat_the_task(key, caller):
    with distributed_lock(key):
        assert isinstance(outcome(caller.delay(key)), LockBusy)
    assert len(journal.read(key)) == 1


@pytest.mark.parametrize(("busy", "depths"), [(1, [2]), (0, [2, 1])])
def test_a_recursive_call_raises_and_does_not_repeat_the_outer_one(key, busy, depths):
    with distributed_lock(f"{key}:{busy}"):
        assert isinstance(outcome(jobs.recursive.delay(key, 2)), LockBusy)
    assert journal.read(key) == depths


def test_a_recursive_call_can_retry(key):
    assert outcome(jobs.recursive.delay(key, 2, retry=True)) == 0
    assert journal.read(key) == [2, 1, 0, 0]


@pytest.mark.parametrize("task", [jobs.locked, jobs.skipping, jobs.raising, jobs.answering])
def test_a_second_delivery_stores_nothing_and_runs_after_the_first(key, task):
    result = task.delay(key, pause=True)
    journal.until(key)
    # It pauses too, since the first frees the lock before it stores its result.
    task.apply_async([key], {"pause": True}, task_id=result.id)
    journal.until(f"ended:{result.id}")
    assert result.state == "PENDING"
    assert len(journal.read(key)) == 1
    journal.let_through(key)
    assert outcome(result) == 1
    journal.let_through(key)
    journal.until(key, 2)


def test_a_second_delivery_is_not_skipped_when_it_meets_a_third_party(key):
    result = jobs.skipping.delay(key, pause=True)
    journal.until(key)
    jobs.skipping.apply_async([key], task_id=result.id)
    journal.until(f"ended:{result.id}")
    third = in_thread(distributed_lock(key, wait=30).acquire)
    until_waiting(key, 1)
    journal.let_through(key)
    with third.result():
        journal.until_succeeded(result)
        query(f"UPDATE {TASKS} SET due = 0 WHERE state = 'P'")  # It is sent although it is busy.
        assert journal.until(f"ended:{result.id}", 3) == ["IGNORED", "SUCCESS", "IGNORED"]
    journal.until(key, 2)


def test_a_tasks_own_retry_is_not_skipped_for_its_min_hold(key):
    assert outcome(jobs.periodic_and_failing_once.delay(key)) == "done"


def test_a_held_lock_names_the_task_and_its_id(key):
    result = jobs.locked.delay(key, pause=True)
    [info] = wait_until(lambda: held_locks("default", key), "the task to have its lock")
    journal.let_through(key)
    assert (info.holder.kind, info.holder.source) == ("task", jobs.locked.name)
    assert info.holder.task_id == result.id
    outcome(result)
    assert is_free(key)
