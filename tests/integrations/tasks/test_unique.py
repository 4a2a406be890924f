"""Which calls of a `UniqueTask` reach the queue."""

import asyncio
import pickle
import threading
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery, Task, beat
from celery.exceptions import SoftTimeLimitExceeded
from celery.result import AsyncResult
from celery.signals import before_task_publish
from django.db import transaction
from kombu.exceptions import EncodeError

from django_dlock import distributed_lock, held_locks
from django_dlock.celery import UniqueTask
from django_dlock.integrations.tasks import markers
from lab import wait_until
from tests.support.children import in_thread
from tests.support.tenants import add_scope, tenant


def report(account, period="day", **filters):
    return account


@pytest.fixture
def unique(app):
    return lambda **options: app.task(shared=False, base=UniqueTask, **options)(report)


@pytest.fixture
def publishing():
    """`publishing(f)` calls `f` when the next message is about to be published."""
    pending = []

    def receiver(**_):
        if pending:
            pending.pop()()

    before_task_publish.connect(receiver)
    yield pending.append
    before_task_publish.disconnect(receiver)


def until_no_marker():
    wait_until(lambda: not held_locks(), "the marker to go", 20)


def test_a_duplicate_is_not_sent_and_gets_the_result_of_the_queued_call(app, unique, store):
    task = unique()
    first, duplicate, other = task.delay(1), task.delay(1), task.delay(2)
    assert isinstance(duplicate, AsyncResult)
    assert duplicate.id == first.id
    assert [message.headers["id"] for message in app.sent()] == [first.id, other.id]


def test_a_call_is_unique_within_its_tenant(app, unique, main_store, settings):
    add_scope(settings)
    task, results = unique(), []
    for name in "aab":
        with tenant(name):
            results.append(task.delay(1))
    assert [message.headers["id"] for message in app.sent()] == [each.id for each in results[1:]]
    results[0].revoke()
    wait_until(lambda: [info.scope for info in held_locks()] == ["b"], "the marker to go", 20)


def test_of_many_calls_at_once_one_is_sent(app, unique, main_store):
    task, barrier = unique(), threading.Barrier(8)

    def call():
        barrier.wait()
        return task.delay(1).id

    ids = {thread.result(30) for thread in [in_thread(call) for _ in range(8)]}
    assert [message.headers["id"] for message in app.sent()] == list(ids)


def test_it_can_be_called_from_an_event_loop(unique, main_store):
    async def view():
        return task.delay(1) == task.delay(1)

    task = unique()
    assert asyncio.run(view())


@pytest.mark.parametrize(
    "revoke",
    [
        lambda result: result.revoke(),
        lambda result: result.app.AsyncResult(result.id).revoke(),
        lambda result: result.app.control.revoke([result.id, "another"]),
    ],
    ids=["result", "result by id", "control"],
)
def test_a_revoke_frees_the_marker_with_no_worker_and_no_result_backend(unique, main_store, revoke):
    task = unique()
    revoked, other = task.delay(1), task.delay(2)
    revoke(revoked)
    assert [info.holder.task_id for info in held_locks("default")] == [other.id]
    assert task.delay(1) != revoked


def test_while_the_store_is_down_every_call_is_sent_and_can_be_revoked(app, unique, link, caplog):
    task = unique()
    link.cut()
    task.delay(1)
    task.delay(1).revoke()
    assert len(app.sent()) == 2
    assert "without a check for duplicates" in caplog.text


def test_a_marker_that_could_not_be_freed_goes_when_the_store_is_back(app, unique, link):
    task = unique()
    queued = task.delay(1)
    link.cut()
    assert task.apply([1], task_id=queued.id, headers=app.sent()[0].headers).get() == 1
    link.heal()
    until_no_marker()


def send_and_hang(pipe):
    before_task_publish.connect(lambda **_: (pipe.send("sending"), pipe.recv()), weak=False)
    markers.SENDING_TIME = 0.5
    Celery(broker="memory://").task(base=UniqueTask)(report).delay(1)


def test_a_sender_that_is_killed_before_it_publishes_blocks_nobody(app, unique, redis_store, child):
    sender = child(send_and_hang)
    sender.receive()
    sender.kill()
    result = unique().delay(1)
    assert [message.headers["id"] for message in app.sent()] == [result.id]


@pytest.mark.usefixtures("memory_store")
class TestSending:
    def test_a_failed_publish_leaves_no_marker(self, unique):
        with pytest.raises(EncodeError):
            unique(unique_key="{account}").delay(1, object())
        assert held_locks() == []

    def test_a_duplicate_of_a_call_that_fails_to_publish_is_sent(self, app, unique, publishing):
        task, rivals = unique(unique_key="{account}"), []

        def start_a_rival():
            rivals.append(in_thread(task.delay, 1))
            with pytest.raises(TimeoutError):
                rivals[0].result(0.2)

        publishing(start_a_rival)
        with pytest.raises(EncodeError):
            task.delay(1, object())
        result = rivals[0].result(30)
        assert [message.headers["id"] for message in app.sent()] == [result.id]

    def test_a_duplicate_does_not_wait_for_ever_for_senders(self, app, unique, monkeypatch):
        task = unique(unique_key="stuck")
        stuck = distributed_lock(f"unique:{task.name}:stuck").acquire()
        monkeypatch.setattr(markers, "SENDING_TIME", 0.05)
        task.delay(1)
        stuck.release()
        assert len(app.sent()) == 1

    def test_a_rolled_back_call_leaves_no_marker(self, app, unique, sqlite):
        task = unique()
        with transaction.atomic():
            task.delay_on_commit(1)
            transaction.set_rollback(True)
        assert (held_locks(), app.sent()) == ([], [])
        with transaction.atomic():
            task.delay_on_commit(1)
            task.delay_on_commit(1)
        assert len(app.sent()) == 1

    @pytest.mark.parametrize("form", ["seconds", "datetime", "text", "option", "unique_for"])
    def test_a_marker_expires_with_its_task(self, unique, form):
        soon = datetime.now(UTC) + timedelta(seconds=0.1)
        sent = {"seconds": 0.1, "datetime": soon, "text": soon.isoformat()}.get(form)
        declared = {
            "option": {"expires": 0.1},
            "unique_for": {"unique_for": timedelta(seconds=0.1)},
        }
        unique(**declared.get(form, {})).apply_async([1], **({"expires": sent} if sent else {}))
        until_no_marker()

    @pytest.mark.parametrize("form", ["countdown", "eta"])
    def test_a_marker_outlasts_a_countdown_beyond_unique_for(self, unique, form):
        later = {"countdown": 600, "eta": datetime.now(UTC) + timedelta(seconds=600)}
        unique(unique_for=1).apply_async([1], **{form: later[form]})
        assert 590 < held_locks()[0].remaining <= 601

    def test_queued_sends_nothing_and_finds_what_a_call_would_join(self, app, unique):
        task = unique()
        assert (task.queued(1), app.sent(), held_locks()) == (None, [], [])
        result = task.delay(1)
        assert (task.queued(account=1), task.queued(2)) == (result, None)
        with pytest.raises(TypeError, match="account"):
            task.queued()

    def test_revoke_takes_a_uuid(self, app, unique):
        app.control.revoke(uuid.UUID(unique().delay(1).id))
        assert held_locks() == []

    def test_it_has_the_task_class_of_its_app(self):
        class Own(Task):
            def apply_async(self, args, *more, **options):
                sent.append(args)
                return super().apply_async(args, *more, **options)

        sent, app = [], Celery(broker="memory://", task_cls=Own, set_as_current=False)
        task = app.task(shared=False, base=UniqueTask)(report)
        assert (task.delay(1), sent) == (task.delay(1), [(1,)])

    def test_a_call_that_others_wait_for_is_always_sent(self, app, unique):
        task = unique()
        task.delay(1)
        assert task.apply_async([1], task_id="mine").id == "mine"
        task.apply_async([1], link=task.s())
        task.apply_async([1], None, None, None, None, task.s())
        assert len(app.sent()) == 4

    def test_beat_does_not_queue_a_task_that_is_still_queued(self, app, unique):
        entry = beat.ScheduleEntry("report", unique().name, schedule=60, args=[1], app=app)
        scheduler = beat.Scheduler(app, lazy=True)
        assert scheduler.apply_async(entry) == scheduler.apply_async(entry)
        assert len(app.sent()) == 1

    def test_results_can_be_pickled(self, unique):
        task = unique()
        results = [task.delay(1), task.delay(1)]
        assert pickle.loads(pickle.dumps(results)) == results

    def test_the_duplicate_of_a_task_without_results_has_none_to_wait_for(self, unique):
        task = unique(ignore_result=True)
        assert [task.delay(1).get(), task.delay(1).get()] == [None, None]

    def test_a_soft_limit_is_not_taken_for_a_failing_result_backend(self, unique, monkeypatch):
        def ready(_result):
            raise SoftTimeLimitExceeded

        task = unique()
        task.delay(1)
        monkeypatch.setattr(AsyncResult, "ready", ready)
        with pytest.raises(SoftTimeLimitExceeded):
            task.delay(1)

    def test_eager_calls_all_run_and_leave_no_marker(self, app, unique):
        app.conf.task_always_eager = True
        task = unique(unique_until="finish")
        first, second = task.delay(1), task.delay(1)
        assert (first.get(), second.get(), first == second) == (1, 1, False)
        assert held_locks() == []

    def test_a_task_that_was_given_the_headers_of_another_leaves_its_marker(self, app, unique):
        task = unique()
        queued = task.delay(1)
        task.apply([2], headers=app.sent()[0].headers)
        assert task.delay(1) == queued
