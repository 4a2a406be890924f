import asyncio
import json
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured, SynchronousOnlyOperation

from django_dlock import LockBusy, distributed_lock, held_locks
from django_dlock.core.scopes import stored_name
from django_dlock.signals import lock_acquired
from django_dlock.testing import assert_locks_taken, held_by_other, lose_lock
from tests.app.models import Account
from tests.management.test_command import dlock
from tests.support.locks import recording
from tests.support.tenants import add_scope, tenant


@pytest.fixture(autouse=True)
def _scoped(memory_store, settings):
    add_scope(settings)


def test_reentry_is_within_a_tenant():
    lock = distributed_lock("job", wait=0)
    with tenant("a"), lock as outer, lock as inner, tenant("b"), lock as other:
        assert outer.grants == inner.grants != other.grants


def test_guarded_transactions_of_two_tenants_do_not_oust_each_other(use_database):
    use_database("postgres")
    lock = distributed_lock("job", atomic=True)
    with tenant("a"), lock, tenant("b"), lock:
        Account.objects.create()
    assert Account.objects.count() == 1


def test_async_code_gets_the_tenant_of_the_orms_thread(settings, take):
    local = threading.local()
    add_scope(settings, lambda: getattr(local, "tenant", None))
    local.tenant = "a"
    take("job")
    with pytest.raises(LockBusy):
        async_to_sync(distributed_lock("job", wait=0).aacquire)()


@pytest.mark.parametrize("call", [distributed_lock("job")(lambda: None), held_locks])
def test_a_sync_call_on_an_event_loop_does_not_pass_for_no_tenant(call):
    async def main():
        with tenant("a"):
            call()
        with pytest.raises(SynchronousOnlyOperation, match="SCOPE names no tenant"):
            call()
        await sync_to_async(call)()

    asyncio.run(main())


def test_async_code_gets_the_tenant_of_its_context(take):
    with tenant("a"), pytest.raises(LockBusy):
        take("job")
        asyncio.run(distributed_lock("job", wait=0).aacquire())


@pytest.mark.parametrize(("given", "scope"), [(None, ""), (0, "0"), (Account(7), "app.account:7")])
def test_a_tenant_becomes_text_as_a_key_does(settings, take, given, scope):
    if isinstance(given, Account):
        given._state.adding = False
    add_scope(settings, lambda: given)
    take("job")
    assert [info.scope for info in held_locks()] == [scope]


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        ("no.such.function", "SCOPE cannot be imported"),
        (7, "SCOPE must be a plain function"),
        (asyncio.sleep, "SCOPE must be a plain function"),
        (lambda: "x" * 201, "SCOPE may give 200 characters"),
    ],
)
def test_a_bad_scope_is_named(settings, take, scope, message):
    add_scope(settings, scope)
    with pytest.raises(ImproperlyConfigured, match=message):
        take("job")


def test_no_key_reaches_into_a_tenant(take):
    with pytest.raises(ValueError, match="marks a tenant's name"):
        take(stored_name("a", "job"))


def test_signals_and_test_helpers_use_plain_names(take):
    with tenant("a"), held_by_other("theirs"), recording(lock_acquired) as acquired:
        with pytest.raises(LockBusy):
            take("theirs")
        with assert_locks_taken("job"):
            lease = take("job")
        lose_lock("job")
    assert (lease.lost, [each["name"] for each in acquired]) == (True, ["job"])


def test_the_command_lists_every_tenant_and_frees_one(take):
    for scope in "ab":
        with tenant(scope):
            take("job")
    assert [line.split()[:2] for line in dlock("list").splitlines()] == [
        ["SCOPE", "NAME"],
        ["a", "job"],
        ["b", "job"],
    ]
    assert [each["scope"] for each in json.loads(dlock("list", "--json", "--scope=b"))] == ["b"]
    dlock("release", "job", status=1)
    dlock("release", "job", "--scope=a")
    assert [info.scope for info in held_locks()] == ["b"]
