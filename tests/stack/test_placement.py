"""A lock above a decorator that registers the function is refused. Below it, it is taken."""

from importlib import import_module
from uuid import uuid4

import dramatiq
import pytest
from django.tasks import task
from dramatiq.brokers.stub import StubBroker
from huey import MemoryHuey, crontab
from ninja import Router

from django_dlock import current_lease, distributed_lock

REGISTRARS = {
    "django": lambda: task,
    "dramatiq": lambda: dramatiq.actor(broker=StubBroker()),
    "huey": lambda: MemoryHuey().task(),
    "huey periodic": lambda: MemoryHuey().periodic_task(crontab()),
    "huey on commit": lambda: import_module("huey.contrib.djhuey").on_commit_task(name=uuid4().hex),
    "ninja": lambda: Router().post("/"),
}


def new_function():
    def work(request):
        return current_lease().name

    work.__qualname__ = "work"  # Django's tasks have to be at the top of a module.
    return work


@pytest.mark.parametrize("registrar", REGISTRARS)
@pytest.mark.parametrize("lock", [distributed_lock("job"), distributed_lock("job", atomic=True)])
def test_above_it_is_refused(registrar, lock):
    with pytest.raises(TypeError, match=r"must stand below .* would run unlocked"):
        lock(REGISTRARS[registrar]()(new_function()))


@pytest.mark.parametrize("registrar", REGISTRARS)
def test_a_bare_decorator_above_it_is_refused(registrar):
    with pytest.raises(TypeError, match="must stand below"):

        @distributed_lock
        @(lambda _: REGISTRARS[registrar]()(new_function()))
        def work(): ...


def test_below_a_dramatiq_actor_it_is_taken(stack):
    broker, names = StubBroker(), []
    locked = distributed_lock("job")(lambda: names.append(current_lease().name))
    dramatiq.actor(locked, actor_name="work", broker=broker).send()
    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    stack.callback(worker.stop)
    broker.join("default", timeout=20_000)
    assert names == ["job"]
