"""A holder that is frozen or cut off while the store forgets writes nothing."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest
from django.db import connection, transaction

from django_dlock import LockLost, LockUnavailable, distributed_lock
from django_dlock.backends import grace
from django_dlock.core.settings import get_backend
from django_dlock.db import guard
from django_dlock.db.vendor import Vendor
from django_dlock.management.supervisor import supervise
from django_dlock.runtime.process import now
from lab import Proxy, wait_until
from lab.proxy import COMMIT
from tests.app.models import Account
from tests.backends.grace.sites import Flush, Restart, Standby
from tests.support.children import in_thread
from tests.support.locks import until_it_answers
from tests.support.looking import take_and_release, until_unsure


def add_one(pipe):
    try:
        with distributed_lock("a", ttl=120):
            balance = Account.objects.get().balance
            pipe.send("read")
            pipe.recv()
            Account.objects.update(balance=balance + 1)
    except LockLost:
        return "lost"
    return "written"


def add_ten():
    with distributed_lock("a", wait=0):
        Account.objects.update(balance=Account.objects.get().balance + 10)


@pytest.fixture
def account(use_database):
    use_database("postgres")
    return Account.objects.create()


@pytest.mark.parametrize(
    ("kind", "absence", "times"),
    [
        *((kind, "frozen", 1) for kind in (Flush, Standby)),
        *((kind, "cut off", 1) for kind in (Flush, Restart, Standby)),
        # The second grace period would take it back, though it has missed the first.
        (Flush, "frozen", 2),
        (Restart, "frozen", 2),
        (Flush, "cut off", 2),
    ],
)
def test_a_holder_that_misses_the_grace_period_writes_nothing(account, site, child, absence, times):
    site.fall_behind()
    holder = child(add_one, **site.far())
    holder.receive()
    holder.freeze() if absence == "frozen" else site.far_link.cut()
    site.forget()
    until_it_answers()
    add_ten()
    if times == 2:
        site.forget()
    holder.send("write")
    holder.thaw()
    site.far_link.heal()
    assert holder.receive() == "lost"
    assert Account.objects.get().balance == 10


@pytest.mark.parametrize("kind", [Flush])
@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_commit_that_is_held_up_past_the_grace_period_does_not_land(
    site, child, use_database, stack, vendor
):
    database = use_database(vendor).settings_dict
    Account.objects.create()
    link = stack.enter_context(Proxy(database["PORT"]))
    holder = child(add_one, **site.far(), DATABASES={"default": {**database, "PORT": link.port}})
    holder.receive()
    sent = link.blackhole_at(COMMIT)
    holder.send("write")
    assert sent.wait(30)
    site.far_link.cut()
    site.forget()
    with distributed_lock("a", wait=0):
        link.heal()
        assert holder.receive() == "lost"
        assert Account.objects.get().balance == 0


@pytest.mark.parametrize("kind", [Flush])
def test_a_statement_waits_for_a_silent_store_and_goes_on_if_nothing_was_forgotten(account, site):
    def heal_once_asked(lease):
        wait_until(lambda: lease.grants[0].sure_until < now() - 1.5, "a timer to have run out")
        assert Account.objects.get().balance == 0
        site.link.heal()

    with distributed_lock("a") as lease:
        site.link.cut()
        healing = in_thread(heal_once_asked, lease)
        with connection.cursor() as cursor:  # It starts while the lease is sure, and ends later.
            cursor.execute("UPDATE app_account SET balance = 1 FROM pg_sleep(2)")
        healing.result(30)
        site.link.cut()
        until_unsure(lease)
        healing = in_thread(site.link.heal)
        with transaction.atomic():
            assert Account.objects.get().balance == 1
        assert lease.grants[0].sure_until > now()


@pytest.mark.parametrize("kind", [Flush])
def test_check_asks_a_silent_store_but_does_not_hold_up_an_event_loop(site):
    async def check():
        lease.check()

    lease = distributed_lock("a").acquire()
    site.link.cut()
    until_unsure(lease)
    checking = in_thread(lease.check)
    with pytest.raises(LockUnavailable, match="cannot be confirmed"):
        asyncio.run(check())
    assert not checking.done()
    site.link.heal()
    checking.result(30)
    lease.release()


@pytest.mark.parametrize("kind", [Flush])
def test_a_statement_does_not_wait_for_ever_on_a_slow_store(account, site, monkeypatch):
    lease = distributed_lock("a", ttl=6).acquire()
    monkeypatch.setattr(guard, "TO_COMMIT", 5)  # More than any answer can leave.
    with pytest.raises(LockLost), lease:
        Account.objects.update(balance=1)
        monkeypatch.setattr(grace, "TRUST", 0)  # Every answer is too old when it arrives.
        Account.objects.update(balance=2)
    assert Account.objects.get().balance == 1


@pytest.mark.parametrize("main_store", ["postgres"], indirect=True)
def test_a_stall_before_a_commit_is_harmless_if_the_lock_is_in_that_server(
    main_store, account, monkeypatch
):
    def stall(vendor, cursor, result):
        time.sleep(2)
        return result

    monkeypatch.setattr(Vendor, "keep_result", stall)
    with distributed_lock("a"):
        Account.objects.update(balance=1)
    assert Account.objects.get().balance == 1


def check_in_a_fork(pipe):
    with distributed_lock("a") as lease:
        if not (pid := os.fork()):
            until_unsure(lease)
            signal.alarm(5)
            lease.check()
            os._exit(0)
        return os.waitpid(pid, 0)[1]


def test_check_in_a_forked_child_waits_for_no_answer(redis_store, child):
    assert child(check_in_a_fork).receive() == 0


@pytest.mark.parametrize("kind", [Flush])
def test_a_grant_that_arrives_after_the_grace_period_is_asked_for_again(site, monkeypatch):
    backend, rivals = get_backend("default"), []
    acquire = backend._acquire

    def held_up(bid):
        monkeypatch.undo()
        fence = acquire(bid)
        site.forget()
        rivals.append(in_thread(take_and_release, "a").result(30))
        return fence

    monkeypatch.setattr(backend, "_acquire", held_up)
    assert take_and_release("a") > rivals[0]


@pytest.mark.parametrize("kind", [Flush])
def test_a_command_is_suspended_while_the_store_is_silent(site, tmp_path):
    pid_file, end = tmp_path / "pid", tmp_path / "end"
    script = f"echo $$ > {pid_file}; until [ -e {end} ]; do :; done"

    def is_suspended():
        pid = pid_file.exists() and pid_file.read_text().strip()
        return pid and Path(f"/proc/{pid}/stat").read_text().split()[2] == "T"

    with distributed_lock("a") as lease:
        command = in_thread(supervise, ["sh", "-c", script], lease)
        site.link.cut()
        wait_until(is_suspended, "the command to be suspended")
        end.touch()
        site.link.heal()
        assert command.result(30) == 0
