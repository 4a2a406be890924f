"""Parked tasks on real workers, on both backends."""

import pytest
from celery import chord
from celery.exceptions import ChordError, NotRegistered, TaskRevokedError

from django_dlock import distributed_lock
from django_dlock.core.tables import query
from django_dlock.integrations.tasks.messages import Message
from django_dlock.parking import rows
from django_dlock.parking.listing import discard, list_parked
from lab import wait_until
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.batches import kill_repeatedly
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.workers import BROKER, Worker, site
from tests.support.children import in_thread
from tests.support.locks import until_waiting
from tests.support.parking import parked_behind, until_parked
from tests.support.stores import MAIN


@pytest.fixture(scope="module", params=MAIN, autouse=True)
def worker(request, servers):
    with site(servers, request.param) as store, Worker("prefork", 3, resend=2) as worker:
        worker.store = store
        yield worker


def park(key, *signatures):
    """One after another, behind a lock that the caller holds."""
    results = []
    for signature in signatures:
        results.append(signature.delay())
        journal.until(f"retried:{results[-1].id}")
    until_parked(key, len(results))
    return results


def ids(results):
    return [result.id for result in results]


def test_they_take_no_place_and_run_in_order_after_two_deliveries(key, servers):
    with distributed_lock(key):
        results = park(key, *[jobs.locked.s(key)] * 20)
        broker = servers.redis.client(BROKER)
        wait_until(lambda: not broker.exists("celery", "unacked"), "the broker to be empty")
        assert outcome(jobs.locked.delay(f"{key}2")) == 1
    newcomers = [jobs.locked.delay(key) for _ in range(10)]
    assert journal.until(key, 30)[:20] == ids(results)
    assert {len(journal.read(f"delivered:{each}")) for each in ids(results)} == {2}
    assert max(map(outcome, newcomers)) == 30


def test_a_caller_that_waits_goes_first(key):
    def call():
        with distributed_lock(key):
            journal.note(key, "caller")

    with distributed_lock(key):
        [result] = park(key, jobs.locked.s(key))
        caller = in_thread(call)
        until_waiting(key, 1)
    caller.result(30)
    assert journal.until(key, 2) == ["caller", result.id]


def test_a_semaphore_is_kept_full(key):
    with distributed_lock(key):
        results = park(key, *[jobs.one_of_two.s(key)] * 4)
    assert set(journal.until(key, 2)) == set(ids(results[:2]))
    assert parked_behind(key) == 2
    journal.let_through(key)
    assert journal.until(key, 3)[2:] == [results[2].id]
    journal.let_through(key, 3)
    outcome(results[3])


def test_readers_run_together_but_not_past_a_writer(key):
    reader = jobs.reading.s(key)
    with distributed_lock(key):
        *readers, writer, last = park(key, reader, reader, jobs.locked.s(key), reader)
    assert set(journal.until(key, 2)) == set(ids(readers))
    journal.let_through(key, 3)
    assert journal.until(key, 4)[2:] == [writer.id, last.id]


def test_a_task_with_two_keys_is_not_passed_on_the_one_that_is_free(key):
    other = f"{key}2"
    with distributed_lock(key):
        [both] = park(key, jobs.with_names.s(key, [key, other]))
        journal.until(f"ended:{both.id}")
        one = jobs.with_names.delay(key, [other])
        until_parked(other, 2)
    assert journal.until(key, 2) == [both.id, one.id]


def test_a_revoke_from_the_command_line_outlasts_the_worker(key, worker):
    with distributed_lock(key):
        revoked, kept = park(key, jobs.locked.s(key), jobs.locked.s(key))
        app.control.broadcast("revoke", {"task_id": revoked.id}, reply=True, limit=1, timeout=30)
        journal.until(f"discarded:{revoked.id}")
        worker.kill()
    worker.start()
    assert (outcome(kept), revoked.state) == (1, "REVOKED")


def test_a_discarded_task_is_revoked_and_its_chord_fails(key):
    with distributed_lock(key):
        result = chord([jobs.locked.s(key), jobs.plain.s(1)], jobs.plain.s()).delay()
        until_parked(key)
        discard(*[info for info in list_parked() if info.name == key])
        assert isinstance(outcome(result.parent.results[0]), TaskRevokedError)
        assert isinstance(outcome(result), ChordError | TaskRevokedError)
    assert journal.read(key) == []


def test_a_task_that_no_worker_knows_any_more_does_not_block_its_line(key, worker):
    with distributed_lock(key):
        gone, kept = park(key, jobs.locked.s(key), jobs.locked.s(key))
        rename(gone.id, "deleted in a deploy")
    assert (type(outcome(gone)), outcome(kept)) == (NotRegistered, 1)


def rename(task_id, name):
    where = f"WHERE id = {rows.by_task_id(task_id)[0].id}"
    message = Message.unpack(bytes(query(f"SELECT message FROM {rows.TASKS} {where}").rows[0][0]))
    message.headers["task"] = name
    query(f"UPDATE {rows.TASKS} SET message = %(new)s {where}", new=message.new_row(app).message)


def test_they_outlast_a_flush_of_the_broker_and_of_the_lock_store(key, worker, servers):
    broker = servers.redis.client(BROKER)
    with distributed_lock(key):
        results = park(key, *[jobs.locked.s(key)] * 3)
        app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    # Celery may still take one message after that, as it is waiting for one.
    wait_until(lambda: broker.llen("celery") or len(journal.read(key)) == 3, "a message")
    worker.kill()
    broker.flushdb()
    worker.store.wipe()
    worker.start()
    assert journal.until(key, 3) == ids(results)


def test_killed_workers_lose_no_late_acknowledged_task_and_repeat_no_other(worker):
    kills, count = 3, 80
    started, finished = kill_repeatedly(worker, kills, count)
    assert all(finished[number] for number in range(1, count, 2))
    assert max(started[number] for number in range(0, count, 2)) == 1
    assert count - kills <= started.total() <= count + kills
