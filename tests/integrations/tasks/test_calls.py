"""Locked tasks without a worker: how they are declared, called and run eagerly."""

import json
import pickle
import subprocess
import sys

import pytest
from celery import Celery, Task, shared_task
from django.core.management import BaseCommand, CommandError, call_command

from django_dlock import (
    LockBusy,
    LockError,
    LockLost,
    LockUnavailable,
    distributed_lock,
    held_locks,
)
from tests.support.locks import is_free

pytestmark = pytest.mark.usefixtures("memory_store")


@pytest.fixture
def taken(key):
    """The key, held by a stranger."""
    lease = distributed_lock(key).acquire()
    yield key
    lease.release()


def sync(key, full=False):
    return not is_free(key)


def test_a_lock_leaves_the_name_of_a_task_unchanged(app):
    assert app.task(shared=False)(distributed_lock("{key}")(sync)).name == f"{__name__}.sync"


@pytest.mark.parametrize("arguments", [(), (1, 2, 3)])
def test_delay_still_checks_its_arguments(app, arguments):
    task = app.task(shared=False)(distributed_lock("{key}")(sync))
    with pytest.raises(TypeError, match=r"sync\(\) (missing|takes)"):
        task.delay(*arguments)
    assert app.sent() == []


def test_a_bound_task_gets_itself_and_so_does_its_key(app):
    @app.task(shared=False, bind=True, name="bound")
    @distributed_lock("{self.name}:{number}")
    def bound(self, number):
        return self.request.id, [info.name for info in held_locks()]

    assert bound.apply([7], task_id="first").get() == ("first", ["bound:7"])
    with pytest.raises(TypeError, match="missing"):
        bound.delay()


def test_the_run_method_of_a_task_class_is_a_task_body(app, taken):
    class Sync(Task):
        @distributed_lock("{key}", on_busy="skip")
        def run(self, key): ...

    assert app.register_task(Sync).apply([taken]).get()["skipped"]


@pytest.mark.parametrize("lock", [distributed_lock, distributed_lock("{key}")], ids=["bare", "key"])
def test_a_lock_above_a_task_is_refused(app, lock):
    with pytest.raises(TypeError, match="must stand below"):

        @lock
        @app.task(shared=False)
        def late(key): ...


def test_a_lock_above_a_lazy_task_is_refused_without_finalising_the_app():
    def lazy_task(key): ...

    with Celery(set_as_current=False) as app:
        for lazy in (app.task(shared=False), shared_task):
            with pytest.raises(TypeError, match="must stand below"):
                distributed_lock("{key}")(lazy(lazy_task))
        assert not app.finalized


@pytest.mark.parametrize("propagates", [False, True])
def test_a_busy_eager_task_fails_without_being_run_again(app, taken, propagates):
    app.conf.update(task_always_eager=True, task_eager_propagates=propagates)
    attempts = []

    @app.task(shared=False)
    @distributed_lock(lambda key: attempts.append(key) or key)
    def eager(key): ...

    with pytest.raises(LockBusy):
        eager.delay(taken).get()
    assert attempts == [taken]


def test_an_eager_retry_takes_the_lock_again(app, key):
    @app.task(shared=False, bind=True)
    @distributed_lock("{key}")
    def retrying(self, key):
        if not self.request.retries:
            raise self.retry()
        return sync(key)

    assert retrying.apply([key]).get() is True
    assert is_free(key)


def test_a_task_that_is_called_directly_is_locked(app, key):
    assert app.task(shared=False)(distributed_lock("{key}")(sync))(key) is True


def test_a_busy_task_that_is_called_directly_raises_and_sends_nothing(app, taken):
    with pytest.raises(LockBusy):
        app.task(shared=False)(distributed_lock("{key}")(sync))(taken)
    assert app.sent() == []


def test_a_function_for_on_busy_gives_the_result_of_the_task(app, taken):
    lock = distributed_lock("{key}", on_busy=lambda error, key: [type(error), key])
    assert app.task(shared=False)(lock(sync)).apply([taken]).get() == [LockBusy, taken]


def test_a_block_inside_a_task_names_the_task(app, key):
    @app.task(shared=False, name="with_a_block")
    def with_a_block():
        with distributed_lock(key):
            return held_locks()[0].holder

    holder = with_a_block.apply(task_id="first").get()
    assert (holder.source, holder.task_id) == ("with_a_block", "first")
    assert with_a_block().kind == "function"


@pytest.mark.parametrize("kind", [LockError, LockBusy, LockUnavailable, LockLost])
def test_errors_survive_pickle_and_json_results(kind):
    error = kind("What happened.", "name")
    with Celery(backend="cache+memory://", set_as_current=False) as app:
        stored = json.dumps(app.backend.prepare_exception(error, "json"))
        copies = [app.backend.exception_to_python(json.loads(stored))]
    for copy in [*copies, pickle.loads(pickle.dumps(error))]:
        assert (type(copy), str(copy), copy.name) == (kind, "What happened.", "name")


def test_a_busy_management_command_fails_with_a_command_error(taken):
    class Command(BaseCommand):
        @distributed_lock(taken, wait=0)
        def handle(self, **options): ...

    with pytest.raises(CommandError, match="is busy") as raised:
        call_command(Command())
    assert raised.value.returncode == 75


def test_locking_does_not_import_celery():
    script = (
        "import sys, django; django.setup(); from django_dlock import distributed_lock;"
        "distributed_lock('name')(lambda: None)(); assert 'celery' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
