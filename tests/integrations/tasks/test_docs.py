"""The samples of docs/celery.md do what the page says."""

import pytest
from celery import beat
from django.core.management import CommandError, call_command

from django_dlock import distributed_lock
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import app
from tests.integrations.tasks.journal import outcome
from tests.integrations.tasks.samples import load, samples
from tests.integrations.tasks.workers import Worker, site

CELERY_SAMPLES = ["Lock a task", "Scheduled jobs", "Keep duplicates out of the queue", "Debounce"]


@pytest.fixture(scope="module")
def modules(servers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    with pytest.MonkeyPatch.context() as monkeypatch, site(servers, "redis"):
        modules = {title: load(title, directory, monkeypatch) for title in CELERY_SAMPLES}
        include = ",".join(module.__name__ for module in [jobs, *modules.values()])
        with Worker("threads", include=include):
            yield modules


def test_the_page_has_no_sample_that_these_tests_do_not_know():
    assert list(samples()) == [*CELERY_SAMPLES, "Django's tasks", "Management commands"]


def test_the_locked_task_comes_back(modules):
    with distributed_lock("sync:7"):
        result = app.tasks[modules["Lock a task"].sync_account.name].delay(7)
        journal.until(f"retried:{result.id}")
    assert outcome(result) is None


def test_the_scheduled_job_runs_once_for_two_schedulers(modules):
    [entry] = modules["Scheduled jobs"].CELERY_BEAT_SCHEDULE.values()
    schedulers = [beat.Scheduler(app, lazy=True) for _ in range(2)]
    sent = [each.apply_async(beat.ScheduleEntry("job", **entry, app=app)) for each in schedulers]
    skipped, ran = sorted(map(outcome, sent), key=lambda result: result is None)
    assert (skipped["skipped"], ran) == (True, None)


def test_the_unique_task_is_queued_once(modules):
    reindex = app.tasks[modules["Keep duplicates out of the queue"].reindex.name]
    with distributed_lock("index:7"):
        result = reindex.delay(7, "price")
        assert reindex.delay(7, "stock") == result
    assert outcome(result) is None


def test_the_debounced_task_is_queued_once(modules):
    rebuild = app.tasks[modules["Debounce"].rebuild_feed.name]
    result = rebuild.delay(7, "post")
    assert rebuild.delay(7, "like") == rebuild.queued(7) == result
    result.revoke()
    assert rebuild.queued(7) is None


def test_the_command_is_locked_by_its_argument(tmp_path, monkeypatch, memory_store):
    command = load("Management commands", tmp_path, monkeypatch).Command
    lease = distributed_lock("import:north").acquire()
    call_command(command(), "south")
    with pytest.raises(CommandError) as raised:
        call_command(command(), "north")
    lease.release()
    assert raised.value.returncode == 75
