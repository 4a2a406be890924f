"""A holder that has lost its lock can neither query nor commit."""

import asyncio
from contextlib import ExitStack, suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import OperationalError, transaction
from django.db.transaction import TransactionManagementError, atomic

from django_dlock import LockBusy, LockLost, current_lease, distributed_lock
from django_dlock.testing import held_by_other, lose_lock
from tests.app.models import Event
from tests.db.support import committed, expire, write
from tests.support.children import in_thread
from tests.support.locks import is_free, take_away, until_free, until_lost

lock = distributed_lock("stock", wait=0)

STATEMENTS = {
    "read": lambda cursor: Event.objects.count(),
    "write": lambda cursor: write("stale"),
    "raw": lambda cursor: cursor.execute("SELECT 1"),
    "many": lambda cursor: cursor.executemany("DELETE FROM app_event WHERE id = %s", [[1]]),
    "begin": lambda cursor: atomic(write)("stale"),
}


def test_every_kind_of_statement_is_refused_until_the_block_is_left(database):
    with database.cursor() as cursor:
        with pytest.raises(LockLost), lock as lease:
            expire(lease)
            for statement in STATEMENTS.values():
                with pytest.raises(LockLost, match="stock"):
                    statement(cursor)
        cursor.execute("SELECT 1")
    atomic(write)("fresh")
    assert committed() == ["fresh"]


def test_a_lock_that_the_store_has_given_away_stops_the_next_statement(sqlite, main_store):
    with pytest.raises(LockLost), distributed_lock("stock", ttl=2) as lease:
        write("fresh")
        take_away("stock")
        until_lost(lease)
        write("stale")
    assert committed() == ["fresh"]


def test_a_commit_inside_the_block_is_refused(database):
    called = []
    with pytest.raises(LockLost), lock as lease, atomic():
        write("stale")
        transaction.on_commit(lambda: called.append(True))
        expire(lease)
    write("fresh")
    assert (committed(), called) == (["fresh"], [])


def test_a_commit_after_the_block_is_refused(database):
    with pytest.raises(LockLost), atomic():
        with lock as lease:
            write("stale")
        expire(lease)
    atomic(write)("fresh")
    assert committed() == ["fresh"]
    assert is_free("stock")


def test_catching_the_error_does_not_save_the_transaction(database):
    with pytest.raises(LockLost), atomic():
        with suppress(LockLost), lock as lease:
            write("stale")
            expire(lease)
    assert committed() == []


def test_the_rest_commits_once_a_savepoint_has_undone_the_lost_holders_work(database):
    with atomic():
        with pytest.raises(LockLost), atomic(), lock as lease:
            write("stale")
            expire(lease)
        write("fresh")
    assert committed() == ["fresh"]


def test_undoing_only_the_second_of_two_blocks_does_not_save_the_transaction(sqlite):
    with pytest.raises(LockLost), atomic():
        with lock:
            write("stale")
        with suppress(LockLost), atomic(), lock as lease:
            expire(lease)
    assert committed() == []


def test_a_savepoint_inside_a_lost_block_still_rolls_back(database):
    with pytest.raises(LockLost), atomic(), lock as lease:
        with pytest.raises(KeyError), atomic():
            expire(lease)
            raise KeyError
        assert not database.needs_rollback


def test_a_manual_commit_is_refused_and_rolled_back(database):
    transaction.set_autocommit(False)
    with lock as lease:
        write("stale")
    expire(lease)
    with pytest.raises(LockLost):
        transaction.commit()
    transaction.set_autocommit(True)
    assert committed() == []


def test_a_commit_inside_atomic_is_still_djangos_own_error(sqlite):
    with pytest.raises(LockLost), lock as lease, atomic():
        expire(lease)
        with pytest.raises(TransactionManagementError):
            transaction.commit()


def test_a_refused_commit_that_cannot_roll_back_closes_the_connection(sqlite, monkeypatch):
    def fail():
        raise OperationalError

    with pytest.raises(LockLost), atomic():
        with lock as lease:
            write("stale")
        expire(lease)
        monkeypatch.setattr(sqlite, "_rollback", fail)
    write("fresh")
    assert committed() == ["fresh"]


def test_every_database_refuses_the_commit(sqlite, use_database):
    use_database("postgres", "other")
    with pytest.raises(LockLost), atomic():
        with pytest.raises(LockLost), atomic("other"):
            with lock as lease:
                write("stale")
                write("stale", "other")
            expire(lease)
    assert committed() == committed("other") == []


def test_a_connection_that_a_lost_holder_opens_is_set_up_in_full(use_database):
    mariadb = use_database("mariadb")
    mariadb.close()
    with pytest.raises(LockLost), lock as lease:
        expire(lease)
        write("stale")
    with mariadb.cursor() as cursor:
        cursor.execute("SELECT @@tx_isolation")
        assert cursor.fetchone() == ("READ-COMMITTED",)


def test_a_lost_outer_lock_does_not_keep_an_inner_one_from_being_freed(sqlite, main_store):
    with pytest.raises(LockLost), lock as lease, distributed_lock("till"):
        expire(lease)
    assert is_free("till")


def test_the_bodys_own_error_comes_before_the_loss(sqlite):
    with pytest.raises(KeyError), atomic(), lock as lease:
        expire(lease)
        raise KeyError


def test_a_broken_transaction_is_still_reported_by_django(sqlite):
    with atomic(), lock:
        transaction.set_rollback(True)
        with pytest.raises(TransactionManagementError):
            write("refused")


def test_a_lock_that_only_logs_its_loss_stops_nothing(sqlite):
    with atomic(), distributed_lock("stock", on_lost="log") as lease:
        expire(lease)
        write("kept")
    assert committed() == ["kept"]


@pytest.mark.parametrize("on_lost", ["log", "raise"])
@pytest.mark.parametrize("nested", [False, True], ids=["after the block", "inside the block"])
def test_a_lost_lock_that_only_logs_has_to_be_taken_again(sqlite, nested, on_lost):
    again = distributed_lock("stock", wait=0, on_lost=on_lost)
    with atomic(), ExitStack() as first:
        lease = first.enter_context(distributed_lock("stock", on_lost="log"))
        if not nested:
            first.close()
        lose_lock(lease)
        with held_by_other("stock"), pytest.raises(LockBusy), again:
            pytest.fail("The body ran.")
        with again as second:
            assert second.fence > lease.fence
        with again as third:  # The transaction has it now.
            assert third.fence == second.fence
    assert is_free("stock")


def test_other_threads_go_on_working(sqlite):
    with pytest.raises(LockLost), lock as lease:
        expire(lease)
        in_thread(write, "elsewhere").result(30)
    assert committed() == ["elsewhere"]


def test_a_lease_from_acquire_stops_statements_only_inside_with(sqlite):
    lease = lock.acquire()
    expire(lease)
    write("outside")
    with pytest.raises(LockLost), lease:
        pytest.fail("The body ran.")
    assert committed() == ["outside"]


def test_the_sync_work_of_a_lost_coroutine_is_stopped(sqlite):
    async def main():
        with pytest.raises(LockLost):
            async with lock as lease:
                expire(lease)
                with pytest.raises(LockLost):
                    await Event.objects.acreate(label="stale")
                with pytest.raises(LockLost):
                    await asyncio.create_task(sync_to_async(write)("stale"))
        await Event.objects.acreate(label="fresh")

    async_to_sync(main)()
    assert committed() == ["fresh"]


def test_the_writes_of_a_paused_generator_that_lost_its_lock_are_not_committed(sqlite):
    @lock
    def rows():
        write("stale")
        yield current_lease()

    generator = rows()
    with pytest.raises(LockLost), atomic():
        expire(next(generator))
    generator.close()
    assert committed() == []
    until_free("stock")
