"""A lock that is left inside a transaction is held until the outermost one ends."""

import asyncio
import contextvars

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import Permission
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.transaction import atomic

from django_dlock import LockBusy, distributed_lock
from django_dlock.signals import lock_released
from tests.db.support import committed, write
from tests.support.children import in_thread
from tests.support.locks import is_free, until_free

lock = distributed_lock("stock", wait=0)


def test_the_lock_is_held_until_the_commit(database, main_store):
    with atomic():
        with lock:
            write("sold")
        assert not is_free("stock")
    assert is_free("stock")
    assert committed() == ["sold"]


def test_the_lock_is_held_until_the_rollback(database, main_store):
    with pytest.raises(KeyError), atomic():
        with lock:
            write("sold")
        assert not is_free("stock")
        raise KeyError
    assert is_free("stock")
    assert committed() == []


def test_rows_in_the_projects_own_database_outlive_its_transaction(database, settings):
    settings.DLOCK = {}
    with atomic():
        with lock:
            write("sold")
        assert not is_free("stock")
    assert is_free("stock")


def test_a_broken_constraint_reaches_the_caller_and_frees_the_lock(database, main_store):
    with pytest.raises(IntegrityError), atomic(), lock:
        write("twice")
        write("twice")
    assert is_free("stock")


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])  # MariaDB defers no constraint.
def test_a_failed_commit_frees_the_lock(use_database, vendor):
    use_database(vendor)
    with pytest.raises(IntegrityError), atomic():
        with lock:
            Permission.objects.create(codename="orphan", content_type_id=10**6)
        assert not is_free("stock")
    assert is_free("stock")


def test_closing_the_connection_frees_the_lock(database):
    with atomic():
        with lock:
            write("sold")
        database.close()
        assert is_free("stock")
    assert committed() == []
    with atomic():
        with lock:
            write("again")
        assert not is_free("stock")
    assert is_free("stock")


def test_a_close_that_django_refuses_keeps_the_lock(sqlite):
    with atomic():
        with lock:
            write("sold")
        with pytest.raises(DatabaseError, match="same thread"):
            in_thread(sqlite.close).result(30)
        assert not is_free("stock")


def test_a_connection_that_the_server_drops_frees_the_lock(use_database, servers):
    session = use_database("postgres").connection.info.backend_pid
    with pytest.raises(DatabaseError), atomic():
        with lock:
            write("sold")
        with servers.postgres.connect("postgres") as admin:
            admin.execute("SELECT pg_terminate_backend(%s, 10000)", [session])
    assert is_free("stock")
    assert committed() == []


@pytest.mark.parametrize("undone", [False, True])
def test_the_end_of_a_savepoint_frees_nothing(database, undone):
    with atomic():
        with atomic():
            with lock:
                write("sold")
            transaction.set_rollback(undone)
        assert not is_free("stock")
    assert is_free("stock")


@pytest.mark.parametrize("order", [("default", "other"), ("other", "default")])
def test_the_lock_waits_for_the_transactions_of_every_database(sqlite, use_database, order):
    use_database("postgres", "other")
    with atomic(order[0]):
        with atomic(order[1]), lock:
            write("sold", order[1])
        assert not is_free("stock")
    assert is_free("stock")


def test_a_transaction_inside_the_block_does_not_end_the_lock(sqlite):
    with lock:
        with atomic(), lock:
            write("sold")
        assert not is_free("stock")
    assert is_free("stock")


@pytest.mark.parametrize("end", [transaction.commit, transaction.rollback])
def test_a_manual_transaction_holds_the_lock_until_each_of_its_ends(database, end):
    transaction.set_autocommit(False)
    for label in "ab":
        with atomic(), lock:
            write(label)
        assert not is_free("stock")
        end()
        assert is_free("stock")
    transaction.set_autocommit(True)
    with lock:
        pass
    assert is_free("stock")


def test_a_database_without_autocommit_holds_the_lock_until_it_commits(sqlite, use_database):
    manual = use_database("postgres", "other", AUTOCOMMIT=False)
    with lock:
        write("sold", "other")
    assert not is_free("stock")
    manual.commit()
    assert is_free("stock")


def test_a_lease_from_acquire_waits_for_the_transaction_too(sqlite):
    lease = lock.acquire()
    with atomic():
        lease.release()
        assert not is_free("stock")
    assert is_free("stock")


def test_a_coroutine_inside_a_transaction_leaves_its_lock_to_that_transaction(database):
    async def sell(label):
        async with lock:
            await sync_to_async(write)(label)

    with atomic():
        async_to_sync(sell)("a")
        async_to_sync(sell)("b")
        assert not is_free("stock")
    assert is_free("stock")
    assert committed() == ["a", "b"]


def test_the_same_name_can_be_taken_again_in_the_transaction(sqlite, main_store):
    with atomic():
        with lock as first:
            pass
        with distributed_lock(["stock", "till"], wait=0):
            pass
        with lock as second:
            assert second.fence == first.fence
        assert not is_free("till")
    assert is_free("stock")
    assert is_free("till")


def test_two_readers_of_one_name_both_wait_for_the_transaction(sqlite):
    reader = distributed_lock("stock", shared=True)
    with atomic():
        for lease in [reader.acquire(), reader.acquire()]:
            lease.release()
        assert not is_free("stock")
    assert is_free("stock")


def test_a_thread_that_was_given_our_context_cannot_take_what_our_transaction_keeps(sqlite):
    with atomic():
        with lock:
            write("uncommitted")
        with pytest.raises(LockBusy):
            in_thread(contextvars.copy_context().run, lock.acquire).result(30)


def test_a_thread_that_was_given_our_context_does_not_wait_for_our_transaction(sqlite):
    def work():
        with lock:
            pass

    with atomic():
        async_to_sync(asyncio.to_thread)(work)
        assert is_free("stock")


def test_an_on_commit_callback_finds_the_lock_free(database, main_store):
    seen = []
    with atomic():
        transaction.on_commit(lambda: seen.append(is_free("stock")))
        with lock:
            transaction.on_commit(lambda: seen.append(is_free("stock")))
    assert seen == [True, True]


def test_an_on_commit_callback_that_raises_does_not_keep_the_lock(sqlite):
    with pytest.raises(ZeroDivisionError), atomic():
        transaction.on_commit(lambda: 1 / 0)
        with lock:
            pass
    assert is_free("stock")


def test_an_on_commit_callback_can_lock_in_a_transaction_of_its_own(sqlite):
    def callback():
        with atomic():
            with lock:
                write("later")
            assert not is_free("stock")

    with atomic(), lock:
        transaction.on_commit(callback)
    assert committed() == ["later"]
    assert is_free("stock")


@pytest.mark.parametrize("undone", [False, True])
def test_a_receiver_of_the_release_can_use_the_database(database, stack, undone):
    def audit(name, **details):
        write(f"released {name}")

    lock_released.connect(audit)
    stack.callback(lock_released.disconnect, audit)
    with atomic(), lock:
        transaction.set_rollback(undone)
    assert connection.get_autocommit()
    assert committed() == ["released stock"]


def test_a_generator_that_stepped_in_a_transaction_is_held_until_that_ends(sqlite):
    @lock
    def rows():
        write("row")
        yield

    generator = rows()
    with atomic():
        next(generator)
        in_thread(generator.close).result(30)
        assert not is_free("stock")
    until_free("stock")
