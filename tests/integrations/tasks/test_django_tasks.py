"""Below Django's own `@task`."""

import pytest
from django.tasks import TaskResultStatus, task

from django_dlock import LockBusy, distributed_lock, held_locks
from tests.integrations.tasks.samples import load

pytestmark = pytest.mark.usefixtures("memory_store")


@task
@distributed_lock("{key}", wait=0)
def plain(key):
    return [info.name for info in held_locks()]


@task(takes_context=True)
@distributed_lock("{key}", wait=0)
def with_context(context, key):
    return [info.name for info in held_locks()] if context.attempt == 1 else None


@task
@distributed_lock("{key}", wait=0)
async def asynchronous(key):
    return [info.name for info in held_locks()]


@pytest.mark.parametrize("each", [plain, with_context, asynchronous], ids=lambda each: each.name)
class TestEachKindOfTask:
    def test_it_runs_inside_its_lock(self, each, key):
        assert each.enqueue(key).return_value == [key]
        assert held_locks() == []

    def test_it_fails_when_its_lock_is_busy(self, each, key):
        lease = distributed_lock(key).acquire()
        result = each.enqueue(key)
        lease.release()
        assert result.status == TaskResultStatus.FAILED
        assert result.errors[0].exception_class is LockBusy


def test_a_lock_above_the_task_is_refused():
    with pytest.raises(TypeError, match="must stand below"):
        distributed_lock("{key}")(plain)
    with pytest.raises((TypeError, ValueError)):
        distributed_lock(plain)


def test_the_sample_in_the_docs_runs(tmp_path, monkeypatch):
    sample = load("Django's tasks", tmp_path, monkeypatch)
    assert sample.send_digest.enqueue(7).status == TaskResultStatus.SUCCESSFUL
