"""Each message of a parked or debounced task, delivered by hand in a chosen order."""

import functools
import logging
from datetime import timedelta
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from celery import current_task, signals
from celery.backends.cache import CacheBackend
from celery.exceptions import Reject, SoftTimeLimitExceeded
from celery.worker.request import Request
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from kombu import Producer
from kombu.exceptions import OperationalError

from django_dlock import LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.database.connection import Connection
from django_dlock.backends.rules import Bid
from django_dlock.celery import UniqueTask
from django_dlock.core.holder import describe
from django_dlock.core.settings import get_backend
from django_dlock.core.tables import query
from django_dlock.integrations.tasks import claim, delivery, worker
from django_dlock.integrations.tasks.lookout import Lookout
from django_dlock.parking import rows
from django_dlock.parking.lines import PLACES
from django_dlock.parking.listing import discard, list_parked
from lab import wait_until
from tests.support.children import in_thread
from tests.support.locks import is_free
from tests.support.parking import empty_the_table, parked_behind

pytestmark = pytest.mark.usefixtures("memory_store")


class Brittle:
    decoded = 0

    def __getstate__(self):
        return True

    def __setstate__(self, state):
        Brittle.decoded += 1


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _quick(sqlite, monkeypatch):
    empty_the_table()
    for module in (claim, delivery):
        monkeypatch.setattr(module, "RETRY_PAUSE", 0.001)
    monkeypatch.setattr(delivery, "BRIEF_WAIT", 0)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def make(app, key, runs):
    def make(lock=key, min_hold=0, **options):
        def body(value=None):
            runs.append(value)
            if value == "fails":
                raise ValueError
            if value == "killed once" and len(runs) == 1:
                raise Killed
            return current_task.request.expires

        function = distributed_lock(lock, min_hold=min_hold)(body) if lock else body
        backend = CacheBackend(app, backend="memory")
        return app.task(shared=False, backend=backend, **options)(function)

    return make


@pytest.fixture
def look(app, key):
    """Take a worker's look, and return what has been sent."""

    def look(queue=key, seconds_later=0):
        query(f"UPDATE {rows.TASKS} SET due = due - {seconds_later * 10**6}")
        Lookout(app, set).look()
        return app.sent(queue)

    return look


@pytest.fixture
def busy(app, key):
    """Deliver messages while somebody else has the lock."""

    def busy(*messages, **how):
        lease = distributed_lock(key, wait=0).acquire()
        for message in messages or app.sent():
            app.deliver(message, **how)
        lease.release()

    return busy


def stored():
    return sum(query(f"SELECT count(*) FROM {each}").rows[0][0] for each in (rows.TASKS, PLACES))


class TestParking:
    def test_the_message_keeps_its_options_and_hidden_arguments(self, app, make, busy, look, key):
        options = {"queue": f"{key}.other", "priority": 3, "time_limit": 9, "headers": {"mine": 7}}
        make().apply_async(["secret"], argsrepr="(hidden)", kwargsrepr="{hidden}", **options)
        busy(*(first := app.sent(options["queue"])))
        [second] = look(options["queue"])
        assert second.headers.pop("dlock_parked")
        for message in (*first, second):
            message.headers.pop("parent_id")
        assert (second.headers, second.payload) == (first[0].headers, first[0].payload)
        assert (second.headers["argsrepr"], second.properties["priority"]) == ("(hidden)", 3)

    def test_the_senders_serializer_is_kept(self, app, make, busy, look, runs):
        app.conf.accept_content = ["json", "pickle"]
        make().apply_async([{1: (2,)}], serializer="pickle")
        busy()
        app.deliver(*look())
        assert runs == [{1: (2,)}]

    def test_a_message_that_is_no_longer_accepted_is_not_decoded(self, app, make, busy, look):
        app.conf.accept_content = ["pickle", "json"]
        result = make().apply_async([Brittle()], serializer="pickle")
        busy()
        app.conf.accept_content = ["json"]
        Brittle.decoded = 0
        assert look() == look() == []
        assert (result.state, Brittle.decoded) == ("REVOKED", 0)

    def test_a_message_that_no_longer_decodes_leaves_the_line(self, app, make, busy, look, key):
        app.conf.accept_content = ["pickle", "json"]
        result = make().apply_async([Brittle()], serializer="pickle")
        busy()
        with mock.patch.object(Brittle, "__setstate__", side_effect=ImportError):
            assert [len(look(seconds_later=each)) for each in (0, 6, 0)] == [1, 0, 0]
        assert (result.state, parked_behind(key)) == ("REVOKED", 0)

    def test_protocol_1_keeps_its_retries_and_expiry(self, app, make, busy, look):
        app.conf.task_protocol = 1
        make().apply_async(retries=2, expires=600)
        [sent] = app.sent()
        sent.headers, sent._decoded_cache = sent.payload, ([], {}, {})  # As a worker converts it.
        busy(sent)
        _, retries, *_, expires = look()[0].headers["dlock_parked"]
        assert (retries, expires) == (2, sent.headers["expires"])

    def test_a_task_whose_lock_was_removed_is_not_sent_again_while_it_runs(
        self, app, make, busy, look
    ):
        result = (task := make()).delay()
        busy()
        task.run, task.__trace__ = lambda: len(look(seconds_later=6)), None
        app.deliver(*look())
        assert result.result == 0

    def test_a_discarded_repeat_of_a_dead_holder_says_revoked(self, app, make, look, key):
        result = make(acks_late=True).delay()
        backend, dead = get_backend("default"), Bid(key, "0", 60, describe("task", "", result.id))
        backend.acquire(dead)
        app.deliver(*app.sent(), redelivered=True)
        discard(*list_parked())
        assert (look(), result.state) == ([], "PENDING")
        backend.release(dead)
        assert (look(seconds_later=6), result.state) == ([], "REVOKED")

    def test_no_argument_is_logged(self, app, make, busy, look, caplog):
        caplog.set_level(logging.DEBUG, "django_dlock")
        make().delay("secret")
        busy()
        discard(*list_parked())
        look()
        assert "is parked" in caplog.text
        assert "secret" not in caplog.text

    def test_a_newcomer_goes_behind_although_the_lock_is_free(self, app, make, busy, look, runs):
        task = make()
        task.delay("first")
        busy()
        task.delay("newcomer")
        for _ in range(3):  # Each that ends sends the next, with no look.
            app.deliver(*app.sent())
        assert (runs, app.sent()) == (["first", "newcomer"], [])

    def test_a_caller_gets_the_lock_while_a_task_is_on_its_way(self, app, make, busy, look, runs):
        task = make()
        task.delay(1)
        task.delay(2)
        busy()
        busy(*look())
        app.deliver(*look())
        assert runs == [1]

    def test_a_free_lock_costs_no_sql_once_the_line_is_gone(self, app, make, busy, look, runs):
        task = make()
        task.delay(1)
        busy()
        app.deliver(*look())
        task.delay(2)
        with mock.patch.object(Connection, "query") as statements:
            app.deliver(*app.sent())
        assert (runs, statements.call_count) == ([1, 2], 0)

    def test_the_receipt_goes_by_itself(self, app, make, busy, look):
        make().delay()
        busy()
        app.deliver(*look())
        assert (look(seconds_later=7000), stored()) == ([], 1)
        assert (look(seconds_later=201), stored()) == ([], 0)

    def test_a_task_knows_when_it_expires(self, app, make, busy, look):
        result = make().apply_async(expires=600)
        busy(*(first := app.sent()))
        app.deliver(*look())
        assert result.result == first[0].headers["expires"]

    def test_a_discarded_task_that_is_on_its_way_does_not_run(self, app, make, busy, look, runs):
        result = make(base=UniqueTask).delay()
        busy()
        [message] = look()
        discard(*list_parked())
        app.deliver(message)
        look()
        assert (runs, result.state, held_locks()) == ([], "REVOKED", [])

    @pytest.mark.parametrize("error", [ValueError, Reject(requeue=False)])
    def test_a_task_that_fails_before_its_lock_leaves_the_line(self, app, make, busy, look, error):
        (task := make()).delay()
        busy()
        task.run = functools.wraps(task.run)(mock.Mock(side_effect=error))
        task.__trace__ = None
        app.deliver(*look())
        assert list_parked() == []

    @pytest.mark.parametrize("twin", [{}, {"dlock_twin": True}])
    def test_a_message_that_the_first_release_sent_again_runs(self, app, make, busy, look, twin):
        result = make().apply_async(countdown=0.2, headers={"dlock_attempts": 3, **twin})
        busy()
        app.deliver(*look())
        assert result.state == "SUCCESS"

    def test_another_apps_tasks_are_left_to_it(self, app, make, busy, look):
        make().delay()
        busy()
        app.main = "another"
        assert look() == []


class TestLossesAndRepeats:
    def test_a_lost_message_is_sent_again_ever_less_often(self, make, busy, look):
        make().delay()
        busy()
        assert [len(look(seconds_later=each)) for each in (0, 0, 6, 6, 6)] == [1, 0, 1, 0, 1]

    def test_a_message_that_waits_in_a_worker_is_not_sent_again(self, app, make, busy, look):
        make().delay()
        busy()
        signals.task_received.send(None, request=(waiting := Request(*look(), app=app)))
        assert look(seconds_later=6) == []
        waiting.acknowledged = True
        assert len(look(seconds_later=6)) == 1

    def test_a_child_keeps_a_task_that_only_its_own_memory_could_park(self, app, make, key, caplog):
        result = make().delay()
        with (
            mock.patch.object(delivery, "is_in_memory"),
            mock.patch.object(delivery, "current_process"),
        ):
            with distributed_lock(key):
                working = in_thread(app.deliver, *app.sent())
                wait_until(lambda: "in memory" in caplog.text, "the error")
            working.result(30)
        assert result.state == "SUCCESS"

    def test_a_message_that_the_broker_refused_is_sent_again_soon(self, make, busy, look):
        make().delay()
        busy()
        with mock.patch.object(Producer, "publish", side_effect=OperationalError):
            assert look() == []
        assert len(look(seconds_later=1)) == 1

    @pytest.mark.parametrize("acks_late", [False, True])
    def test_a_double_neither_runs_nor_stores(self, app, make, busy, look, runs, acks_late):
        result = make(track_started=True, acks_late=acks_late).delay("fails")
        busy()
        copies = look() + look(seconds_later=6)
        for message in copies * 2:
            app.deliver(message, redelivered=True)
        assert (len(copies), runs, result.state) == (2, ["fails"], "FAILURE")

    def test_a_double_that_is_overtaken_gives_back_min_hold(self, app, make, busy, look, key, runs):
        make(min_hold=60).delay()
        busy()
        with mock.patch.object(rows, "start", return_value=False):
            app.deliver(*look())
        assert (runs, is_free(key)) == ([], True)

    @pytest.mark.parametrize("has_run", [False, True])
    def test_a_repeat_of_the_message_that_was_parked_is_dropped(
        self, app, make, busy, look, runs, has_run
    ):
        make(acks_late=True).delay()
        busy(*(first := app.sent()))
        if has_run:
            app.deliver(*look())
        app.deliver(*first, redelivered=True)
        for message in look():
            app.deliver(message)
        assert (len(runs), app.sent(), list_parked()) == (1, [], [])

    def test_another_message_with_the_same_id_is_not_dropped(self, app, make, busy, key):
        task = make()
        for _ in range(2):
            task.apply_async(task_id=key)
            [message] = app.sent()
            del message.properties["delivery_tag"]  # As on RabbitMQ.
            busy(message, redelivered=True)
        assert parked_behind(key) == 2

    @pytest.mark.parametrize(("acks_late", "times"), [(False, 1), (True, 2)])
    def test_only_acks_late_repeats_a_killed_run(
        self, app, make, busy, look, runs, acks_late, times
    ):
        make(acks_late=acks_late).delay("killed once")
        busy()
        [message] = look()
        with pytest.raises(Killed):
            app.deliver(message)
        busy(message, redelivered=True)
        for again in look():
            app.deliver(again)
        app.deliver(message, redelivered=True)
        assert len(runs) == times

    @pytest.mark.parametrize("failure", [LockUnavailable, SoftTimeLimitExceeded])
    @pytest.mark.parametrize("landed", [False, True])
    @pytest.mark.parametrize("moment", range(13))
    def test_whichever_statement_fails_the_task_runs_once(
        self, app, make, busy, look, runs, failure, landed, moment
    ):
        def failing(*args, **kwargs):
            seen.append(None)
            fails = len(seen) == moment + 1
            result = None if fails and not landed else original(*args, **kwargs)
            if fails:
                raise failure
            return result

        seen, original, task = [], Connection.query, make()
        task.delay()
        with mock.patch.object(Connection, "query", failing):
            busy()
        messages = look() + look(seconds_later=6)
        with mock.patch.object(Connection, "query", failing):
            for message in messages:
                app.deliver(message)
        for message in look(seconds_later=600):
            app.deliver(message)
        assert (runs, list_parked()) == ([None], [])

    def test_without_its_table_a_task_waits_in_the_worker(self, app, make, key, runs, caplog):
        make().delay()
        missing = ImproperlyConfigured("Run migrate.")
        with mock.patch("django_dlock.parking.rows.connected", side_effect=missing):
            with distributed_lock(key):
                working = in_thread(app.deliver, *app.sent())
                wait_until(lambda: "Run migrate." in caplog.text, "the error")
                assert runs == []
            working.result(30)
        assert runs == [None]


class TestDebounce:
    @pytest.fixture(params=["locked", "unlocked"])
    @staticmethod
    def task(request, make, key):
        lock = key if request.param == "locked" else None
        return make(lock, base=UniqueTask, unique_key="all", debounce=60, debounce_max=150)

    def test_each_call_puts_the_run_off_and_the_last_arguments_win(self, app, task, look, runs):
        first = task.delay(1)
        assert look(seconds_later=50) == []
        assert task.delay(2) == first == task.queued(3)
        assert look(seconds_later=50) == []
        app.deliver(*look(seconds_later=11))
        assert (runs, first.state, task.queued()) == ([2], "SUCCESS", None)
        assert task.delay(3) != first

    def test_debounce_max_counts_from_the_first_call(self, task, look):
        task.delay(1)
        query(f"UPDATE {rows.TASKS} SET latest = latest - 140 * 1000000")
        task.delay(2)
        assert (len(look(seconds_later=5)), len(look(seconds_later=6))) == (0, 1)

    def test_a_call_while_the_message_is_on_its_way_is_not_lost(self, app, task, look, runs):
        first = task.delay(1)
        [stale] = look(seconds_later=61)
        assert task.delay(2) == first
        app.deliver(stale)
        [fresh] = look()
        assert task.delay(3) != first  # Or calls that never stop would keep it from running.
        app.deliver(fresh)
        app.deliver(fresh)
        app.deliver(*look(seconds_later=61))
        assert runs == [2, 3]

    def test_calls_during_a_long_run_give_one_more(self, app, make, busy, look, runs):
        task = make(base=UniqueTask, unique_key="all", debounce=timedelta(minutes=1))
        first = task.delay(1)
        busy(*look(seconds_later=61))
        assert {task.delay(number).id for number in (2, 3)} == {first.id}
        app.deliver(*look())
        assert (runs, look(seconds_later=61)) == ([3], [])

    def test_of_many_first_calls_at_once_one_is_kept(self, task):
        calls = [in_thread(task.delay, number) for number in range(8)]
        assert (len({call.result(30).id for call in calls}), stored()) == (1, 1)

    @pytest.mark.parametrize("end", ["revoke", "expire"])
    def test_after_a_revoke_or_its_expiry_the_next_call_runs(self, app, task, look, runs, end):
        first = task.apply_async([1], expires=0 if end == "expire" else None)
        if end == "revoke":
            first.revoke()
        task.delay(2)
        app.deliver(*look(seconds_later=61))
        assert (first.state, runs) == ("REVOKED", [2])

    def test_a_call_with_its_own_connection_is_debounced(self, app, task):
        with app.connection() as connection:
            task.apply_async([1], connection=connection)
        assert (app.sent(), stored()) == ([], 1)

    def test_calls_that_their_class_sends_at_the_commit_are_kept(self, app, make, look, runs):
        class AtCommit(UniqueTask.__base__):
            def apply_async(self, *args, **options):
                transaction.on_commit(functools.partial(super().apply_async, *args, **options))

        task = make(base=type("Both", (UniqueTask, AtCommit), {}), unique_key="all", debounce=1)
        with transaction.atomic():
            task.delay(1)
            task.delay(2)
        for message in look(seconds_later=6):
            app.deliver(message)
        assert runs[-1] == 2

    def test_an_async_body_starts_once(self, app, key, look, runs):
        @distributed_lock(key)
        async def body():
            runs.append(None)

        @functools.wraps(body)
        def run():
            async_to_sync(body)()

        app.task(shared=False, base=UniqueTask, debounce=0, typing=False)(run).delay()
        for message in look() + look(seconds_later=6):
            app.deliver(message)
        assert len(runs) == 1

    def test_a_call_that_others_wait_for_is_sent_at_once(self, app, task):
        task.apply_async([1], link=task.s())
        assert (len(app.sent()), stored()) == (1, 0)

    def test_while_the_database_is_down_a_call_is_sent_at_once(self, app, task, caplog):
        with mock.patch.object(Connection, "query", side_effect=LockUnavailable):
            task.delay(1)
        assert (len(app.sent()), "without debouncing" in caplog.text) == (1, True)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"debounce": "5"}, "number of seconds"),
            ({"debounce": -1}, "from 0 seconds"),
            ({"debounce_max": 5}, "needs debounce"),
            ({"debounce": 9, "debounce_max": 5}, "longer than debounce_max"),
            ({"debounce": 5, "unique_until": "finish"}, "cannot go with"),
            ({"debounce_maximum": 5}, "no option debounce_maximum"),
        ],
    )
    def test_a_wrong_option_is_refused_at_import(self, make, options, words):
        with pytest.raises((TypeError, ValueError), match=words):
            make(base=UniqueTask, **options)


def test_an_old_celery_is_refused_by_a_worker_that_has_locked_tasks(app, make, monkeypatch):
    make()
    monkeypatch.setattr("celery.version_info", (5, 4, 0))
    with pytest.raises(ImproperlyConfigured, match=r"Celery 5\.5 or later"):
        worker.LookoutStep(None).include_if(mock.Mock(app=app))
