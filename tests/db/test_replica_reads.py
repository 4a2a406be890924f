"""Under a lock, the ORM reads from the database that it would write to."""

import pytest
from asgiref.sync import async_to_sync
from django.db.utils import ConnectionRouter

from django_dlock import distributed_lock
from django_dlock.db import patches
from tests.app.models import Account, Event, Order
from tests.support.children import in_thread


class PrimaryReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        if model is Event:
            raise PermissionError("Events are read-only.")
        return "default"

    def allow_relation(self, *objects, **hints):
        return True


@pytest.fixture(autouse=True)
def _replica_that_lags(sqlite, use_database, settings):
    use_database("sqlite", "replica")
    for alias in ("default", "replica"):
        Account.objects.using(alias).create(pk=1)
    settings.DATABASE_ROUTERS = [PrimaryReplicaRouter()]


def increment():
    account = Account.objects.get()
    account.balance += 1
    account.save()


def total_of_ten(**terms):
    for _ in range(10):
        distributed_lock("account", **terms)(increment)()
    return Account.objects.using("default").get().balance


@pytest.mark.parametrize("terms", [{}, {"atomic": True}, {"limit": 2}, {"shared": True}], ids=str)
def test_ten_locked_increments_give_ten(terms):
    assert total_of_ten(**terms) == 10


def test_without_the_routing_they_give_one(monkeypatch):
    monkeypatch.setattr(ConnectionRouter, "db_for_read", patches.originals.db_for_read)
    assert total_of_ten() == 1


def test_a_lock_that_only_saves_work_reads_the_replica():
    assert total_of_ten(on_lost="log") == 1


def test_objects_from_the_replica_are_followed_and_refreshed_on_the_primary():
    account = Account.objects.get()
    Account.objects.update(balance=5)
    Order.objects.create(account=account)
    with distributed_lock("account"):
        assert account.order_set.count() == 1
        account.refresh_from_db()
        assert [each.balance for each in Account.objects.raw("SELECT * FROM app_account")] == [5]
    assert account.balance == 5


def test_an_explicit_database_stands_and_so_does_a_model_that_cannot_be_written():
    with distributed_lock("account"):
        assert Account.objects.using("replica").get()._state.db == "replica"
        assert Event.objects.all().db == "replica"


def test_only_the_holders_reads_move():
    with distributed_lock("account"):
        assert in_thread(lambda: Account.objects.db).result(30) == "replica"
    assert Account.objects.db == "replica"


def test_an_async_holder_reads_the_primary():
    @distributed_lock("account")
    async def read():
        return (await Account.objects.aget())._state.db

    assert async_to_sync(read)() == "default"
