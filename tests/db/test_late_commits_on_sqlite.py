"""SQLite cannot refuse a late commit, so the next holder waits for it."""

import time
from contextlib import nullcontext
from threading import Event as Flag

import pytest
from django.db import connection
from django.db.transaction import atomic

from django_dlock import LockLost, distributed_lock
from django_dlock.db import guard
from tests.app.models import Account
from tests.support.children import in_thread


def stop_in_the_commit(pipe, mode):
    """For a child, which stands still between its look at the lease and SQLite's commit."""

    def stand_still(sql):
        if sql == "COMMIT":
            pipe.send("committing")
            pipe.recv()

    connection.ensure_connection()
    connection.connection.set_trace_callback(stand_still)
    try:
        with distributed_lock("stock", ttl=2), atomic() if mode == "transaction" else nullcontext():
            Account.objects.update(balance=Account.objects.get().balance - 1)
    except LockLost:
        return "lost"


@pytest.mark.parametrize("mode", ["autocommit", "transaction"])
@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("waits", [True, False], ids=["guarded", "without the wait"])
def test_on_sqlite_the_next_holder_reads_after_a_stopped_holders_commit(
    use_database, redis_store, child, stack, monkeypatch, mode, journal, waits
):
    database = use_database("sqlite", OPTIONS={"timeout": 30})
    database.cursor().execute(f"PRAGMA journal_mode = {journal}")
    stack.callback(lambda: database.cursor().execute("PRAGMA journal_mode = delete"))
    Account.objects.create(balance=10)
    stopped = child(stop_in_the_commit, mode)
    assert stopped.receive() == "committing"
    stopped.freeze()
    reached, wait = Flag(), guard.wait_for_commits
    monkeypatch.setattr(guard, "wait_for_commits", lambda *a: waits and (reached.set(), wait(*a)))

    @distributed_lock("stock", wait=30)
    def successor():
        balance = Account.objects.get().balance
        reached.set()
        Account.objects.update(balance=balance - 1)

    future = in_thread(successor)
    assert reached.wait(30)
    time.sleep(0.1)  # Time to read too early, if it can.
    stopped.thaw()
    stopped.send()
    assert stopped.receive() == "lost"
    future.result(30)
    assert Account.objects.get().balance == (8 if waits else 9)
