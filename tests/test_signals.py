import asyncio
import functools
import gc
import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

from django_dlock import LockBusy, distributed_lock, held_locks, signals
from django_dlock.testing import held_by_other, lose_lock
from lab import wait_until
from tests.support.docs import samples
from tests.support.locks import is_free, recording, take_away

ALL = [getattr(signals, name) for name in signals.__all__]


@pytest.fixture(scope="module", autouse=True)
def _no_leftovers():
    """A lease that an earlier test dropped in a cycle would signal its end to these receivers."""
    gc.collect()


@pytest.fixture
def connect(stack):
    def connect(receiver):
        for signal in ALL:
            signal.connect(receiver, weak=False)
            stack.callback(signal.disconnect, receiver)

    return connect


@pytest.fixture
def run_sample(stack):
    def run_sample(heading):
        namespace = {}
        exec(samples("docs/operating.md", heading)[0], namespace)
        for value in filter(callable, namespace.values()):
            for signal in ALL:
                stack.callback(signal.disconnect, value)
        return namespace

    return run_sample


def meet_every_outcome():
    """One lock is taken, lost and let go, and then found busy."""
    with distributed_lock("stock:1", on_lost="log") as lease:
        lose_lock(lease)
    with held_by_other("stock:2"), pytest.raises(LockBusy):
        distributed_lock("stock:2", wait=0.05).acquire()
    return lease


def test_each_outcome_is_signalled_once_with_its_times(main_store, connect):
    sent = []
    connect(lambda signal, sender, **details: sent.append((signal, details)))
    lease = meet_every_outcome()
    order = [signals.lock_acquired, signals.lock_lost, signals.lock_released, signals.lock_busy]
    assert [signal for signal, _ in sent] == order
    acquired, lost, released, busy = [details for _, details in sent]
    grant = {"name": "stock:1", "fence": lease.fence}
    assert acquired.pop("waited") > 0
    assert released.pop("held") > lost.pop("held") > 0
    assert acquired == lost == released == {**grant, "using": "default"}
    assert busy.pop("waited") >= 0.05
    assert busy == {"name": "stock:2", "using": "default"}


def test_a_loss_is_signalled_and_logged_while_the_holder_is_busy(memory_store, take, caplog):
    with recording(signals.lock_lost) as losses:
        take("job", ttl=2)
        take_away("job")
        wait_until(lambda: losses, "the signal", 20)
    warning = ("django_dlock", logging.WARNING)
    assert (*warning, "Force-releasing the lock 'job' on 'default'.") in caplog.record_tuples
    assert (*warning, "The lock 'job' on 'default' was lost.") in caplog.record_tuples


def broken(**details):
    raise ZeroDivisionError


@pytest.mark.parametrize("receiver", [broken, functools.partial(broken)])
def test_a_receivers_error_is_logged_and_disturbs_nothing(memory_store, connect, caplog, receiver):
    connect(receiver)
    meet_every_outcome()
    assert caplog.text.count("\nZeroDivisionError") == len(ALL)
    assert held_locks() == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_receiver_does_not_disturb_a_coroutine(memory_store, connect):
    async def receiver(**details):
        pass

    async def main():
        async with distributed_lock("job"):
            return is_free("job")

    connect(receiver)
    assert asyncio.run(main()) is False
    assert is_free("job")


def test_the_prometheus_sample_measures_every_outcome(memory_store, run_sample, stack):
    sample = run_sample("Prometheus")
    for metric in ("WAITED", "HELD", "LOST"):
        stack.callback(REGISTRY.unregister, sample[metric])
    meet_every_outcome()

    def value(metric, **labels):
        return REGISTRY.get_sample_value(metric, {"lock": "stock", **labels})

    assert value("dlock_wait_seconds_count", outcome="acquired") == 1
    assert value("dlock_wait_seconds_sum", outcome="busy") >= 0.05
    assert value("dlock_hold_seconds_count") == value("dlock_lost_total") == 1


def test_the_opentelemetry_sample_adds_spans_to_the_trace(memory_store, run_sample, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    run_sample("OpenTelemetry")
    with provider.get_tracer("test").start_as_current_span("request"):
        meet_every_outcome()
    wait, hold, busy, request = exporter.get_finished_spans()
    assert [wait.name, hold.name, busy.name] == ["dlock.wait", "dlock.hold", "dlock.busy"]
    assert wait.parent == hold.parent == busy.parent == request.context
    assert busy.attributes["dlock.name"] == "stock:2"
    assert busy.end_time - busy.start_time >= 0.05e9


def test_the_revoking_sample_revokes_what_is_held_long(memory_store, take, run_sample, monkeypatch):
    monkeypatch.setattr("django_dlock.core.listing.LONG_HOLD", 0.001)
    take("stuck", ttl=30)
    take("young", ttl=10**6)
    wait_until(lambda: held_locks()[0].long_held, "the lock to age")
    run_sample("Revoke or force release")
    assert [info.revoked for info in held_locks()] == [True, False]
