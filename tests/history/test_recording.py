"""What becomes an incident, on every store."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.db import transaction

from django_dlock import (
    LockBusy,
    LockUnavailable,
    distributed_lock,
    force_release,
    held_locks,
    revoke,
)
from django_dlock.backends.rules import Bid
from django_dlock.core import grant
from django_dlock.core.holder import Holder, describe
from django_dlock.core.settings import get_backend
from django_dlock.history.recorder import recorder
from django_dlock.runtime.process import new_token
from lab import wait_until
from tests.support import children
from tests.support.children import in_thread
from tests.support.history import forget_incidents, incidents
from tests.support.locks import until_waiting
from tests.support.looking import until_settled


def refused(name):
    with pytest.raises(LockBusy):
        in_thread(distributed_lock(name, wait=0).acquire).result(30)


def dead_holder(name, kind="task", **terms):
    holder = describe(kind, "shop.tasks.restock", "7")
    get_backend("default").acquire(Bid(name, new_token(), 0.05, holder, **terms))
    until_settled()
    # Reading a record may already drop its dead.
    with distributed_lock("a while", min_hold=0.06):
        pass
    distributed_lock("a while").acquire().release()


def test_locks_that_meet_no_trouble_leave_nothing(store):
    with distributed_lock(["a", "b"]), distributed_lock("a"), distributed_lock("c", limit=2):
        pass
    for kind in ("finished", "ticket"):
        dead_holder(kind, kind)
        distributed_lock(kind).acquire().release()
    assert [each for each in incidents() if each.kind != "contention"] == []
    assert {each.name for each in incidents()} <= {"a while"}


@pytest.mark.parametrize("terms", [{}, {"limit": 2}], ids=["exclusive", "semaphore"])
@pytest.mark.parametrize("found_by", ["the next holder", "a sweep"])
def test_a_dead_holder_is_recorded_once_with_who_it_was(store, found_by, terms):
    dead_holder("job", **terms)
    backend = get_backend("default")
    if found_by == "a sweep":
        for part in (backend, *backend.parts):
            part.sweep()
    else:
        distributed_lock("job", **terms).acquire().release()
        until_settled()
    [died] = incidents(kind="died")
    assert (died.name, died.using, died.events) == ("job", "default", 1)
    assert Holder.parse(died.who).source == "shop.tasks.restock"


def test_refusals_and_long_waits_are_summed_with_who_was_in_the_way(store, take, monkeypatch):
    monkeypatch.setattr("django_dlock.history.incident.MINUTE", 10**10)
    monkeypatch.setattr("django_dlock.history.table.MINUTE", 10**10)
    for long_wait in (60, 0):
        monkeypatch.setattr(grant, "LONG_WAIT", long_wait)
        lease = take("job")
        refused("job")
        waiter = in_thread(lambda: distributed_lock("job", wait=30).acquire().release())
        until_waiting("job", 1)
        lease.release()
        waiter.result(30)
        until_settled()
        incidents()
    [contention] = incidents(kind="contention")
    assert (contention.events, contention.refusals, contention.waited > 0) == (3, 2, True)
    assert Holder.parse(contention.who).source.endswith(".take")


@pytest.mark.parametrize(("end", "kind"), [(revoke, "revoked"), (force_release, "released")])
def test_an_intervention_says_who_did_it_and_its_holder_loses_the_lease(
    main_store, take, end, kind
):
    lease = take("job", ttl=0.6)
    end(*held_locks())
    wait_until(lambda: incidents(kind="lost"), "the loss")
    [lost, ended] = incidents()
    assert (ended.kind, lost.name, lease.lost) == (kind, "job", True)
    assert f":{os.getpid()} " in ended.detail


def test_anything_can_stand_for_who_did_it(memory_store, take):
    take("job")
    revoke(*held_locks(), by=User(username="alice"))
    assert [each.detail for each in incidents()] == ["alice"]


def be_refused(pipe):
    with suppress(LockBusy):
        distributed_lock("job", wait=0).acquire()


def test_the_incidents_of_a_multiprocessing_child_outlast_it(redis_store, take, child):
    take("job")
    child(be_refused).receive()
    wait_until(incidents, "the refusal", 20)


def test_an_outage_is_recorded_without_a_password(aliases, dead_alias):
    aliases(default=dead_alias)
    with pytest.raises(LockUnavailable):
        distributed_lock("job").acquire()
    outage = incidents()[-1]
    assert (outage.kind, outage.name) == ("outage", "")
    assert "unavailable" in outage.detail
    assert "hunter2" not in outage.detail


def test_a_grace_period_is_recorded(redis_store):
    redis_store.clients[0].flushdb()
    distributed_lock("job").acquire().release()
    assert {each.kind for each in incidents()} == {"grace"}


def test_it_is_written_in_the_background_whatever_becomes_of_the_transaction(
    use_database, aliases, take
):
    use_database("postgres")
    aliases()
    take("job")
    with transaction.atomic(), suppress(LockBusy):
        transaction.set_rollback(True)
        distributed_lock("job", wait=0).acquire()
    wait_until(lambda: not recorder()._pending, "the recorder")
    assert [each.refusals for each in incidents(kind="contention")] == [1]


def test_history_0_records_nothing(aliases, memory, take):
    aliases(default={**memory, "HISTORY": 0})
    take("job")
    refused("job")
    assert not recorder()._pending


def test_a_history_that_was_meant_as_days_is_pointed_out(aliases, memory):
    aliases(default={**memory, "HISTORY": 7}, other={**memory, "HISTORY": "7 days"})
    found = {each.id: each for each in checks.run_checks(tags=["dlock"])}
    assert "timedelta(days=7)" in found["django_dlock.W010"].hint
    assert "HISTORY must be" in found["django_dlock.E001"].msg


def test_a_short_commands_incidents_outlast_it(redis_store, take):
    take("job")
    for arguments in (["run", "--wait=0", "job", "--", "true"], ["revoke", "job"]):
        command = [sys.executable, "-m", "django", "dlock", *arguments]
        subprocess.run(command, env=os.environ | children.environment(), check=False)
    assert [each.kind for each in incidents()] == ["revoked", "contention"]


def test_a_blocked_table_does_not_hold_up_a_lock(use_database, aliases, take):
    async def take_async():
        async with distributed_lock("other"):
            pass

    database = use_database("postgres")
    aliases()
    take("job")
    forget_incidents()
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with transaction.atomic(), database.cursor() as cursor:
        cursor.execute("LOCK TABLE django_dlock_incident")
        with pytest.raises(LockBusy):
            distributed_lock("job", wait=0).acquire()
        wait_until(lambda: cursor.execute(waiting).fetchone()[0], "the recorder to be stuck")
        in_thread(lambda: distributed_lock("other").acquire().release()).result(30)
        asyncio.run(take_async())
        assert cursor.execute(waiting).fetchone()[0] == 1
    assert [each.refusals for each in incidents(kind="contention")] == [1]
