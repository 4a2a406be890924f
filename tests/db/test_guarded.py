"""atomic=True: the database itself decides which holder may commit."""

import time
from threading import Event as Flag

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, IntegrityError, transaction
from django.db.transaction import atomic
from django.views import View

from django_dlock import LockLost, distributed_lock
from django_dlock.db.atomic import LONGEST_CLAIM, _next_sweep
from django_dlock.models import Claim
from lab import wait_until
from tests.db.support import claims, committed, expire, write
from tests.support.children import in_thread
from tests.support.locks import is_free

guarded = distributed_lock("stock", atomic=True, wait=0)


def test_the_body_runs_in_a_transaction_and_leaves_nothing_behind(database, main_store):
    seen = []
    with guarded:
        write("sold")
        transaction.on_commit(lambda: seen.append(is_free("stock")))
        assert committed() == []
    assert (committed(), seen, claims(database)) == (["sold"], [True], 0)


def test_a_decorated_function_is_guarded_and_returns_its_result(database):
    @guarded
    def sell(label):
        write(label)
        return committed()

    assert sell("sold") == []
    assert (committed(), claims(database)) == (["sold"], 0)


def test_a_failed_statement_rolls_back_and_leaves_nothing_behind(database):
    with pytest.raises(IntegrityError), guarded:
        write("twice")
        write("twice")
    assert (committed(), claims(database)) == ([], 0)
    assert is_free("stock")


def test_set_rollback_is_no_error(database):
    with guarded:
        write("undone")
        transaction.set_rollback(True)
    assert (committed(), claims(database)) == ([], 0)
    assert is_free("stock")


@pytest.mark.parametrize("undone", [False, True])
def test_a_holder_past_its_deadline_rolls_back_and_is_told(database, undone):
    with pytest.raises(LockLost), guarded as lease:
        write("stale")
        transaction.set_rollback(undone)
        expire(lease)
    assert (committed(), claims(database)) == ([], 0)


@pytest.mark.parametrize("keys", ["stock", ["shelf", "stock", "till"]])
@pytest.mark.parametrize("rival_joins", [False, True])
def test_of_two_overlapping_holders_only_the_later_commits(
    database, memory_store, keys, rival_joins
):
    rival = atomic(guarded(write)) if rival_joins else guarded(write)
    with pytest.raises(LockLost, match="another holder"):
        with distributed_lock(keys, atomic=True) as lease:
            memory_store.wipe()
            in_thread(rival, "later").result(30)
            write("earlier")
    assert lease.lost
    assert (committed(), claims(database)) == (["later"], 0)


def test_without_the_guard_both_overlapping_holders_commit(sqlite, memory_store):
    plain = distributed_lock("stock", wait=0)
    with atomic(), plain:
        memory_store.wipe()
        in_thread(plain(write), "later").result(30)
        write("earlier")
    assert committed() == ["earlier", "later"]


WAITING = {
    "postgres": "SELECT count(*) FROM pg_locks WHERE NOT granted",
    "mariadb": "SELECT count(*) FROM information_schema.processlist "
    "WHERE info LIKE 'INSERT INTO django_dlock_claim%'",
}


@pytest.mark.parametrize("vendor", WAITING)
def test_a_claim_that_joined_a_transaction_holds_a_rival_off_until_the_commit(
    use_database, memory_store, vendor
):
    connection = use_database(vendor)

    def rival_waits():
        with connection.cursor() as cursor:
            cursor.execute(WAITING[vendor])
            return cursor.fetchone()[0]

    with atomic():
        with guarded:
            write("first")
        memory_store.wipe()
        rival = in_thread(guarded(committed))
        wait_until(rival_waits, "the rival to wait for the claim", 20)
    assert rival.result(30) == ["first"]


def test_inside_a_transaction_the_body_commits_with_it(database):
    with atomic():
        guarded(write)("a")
        guarded(write)("b")
        assert not is_free("stock")
        assert committed() == []
    assert (committed(), claims(database)) == (["a", "b"], 0)
    assert is_free("stock")


def test_inside_a_transaction_a_lost_body_is_undone_and_the_rest_commits(database):
    with atomic():
        with pytest.raises(LockLost), guarded as lease:
            write("stale")
            expire(lease)
        write("fresh")
    assert (committed(), claims(database)) == (["fresh"], 0)


def test_inside_a_transaction_a_loss_after_the_body_refuses_the_commit(sqlite):
    with pytest.raises(LockLost), atomic():
        with guarded as lease:
            write("stale")
        expire(lease)
    assert committed() == []


def test_an_inner_block_leaves_the_claim_to_the_outer_one(database):
    with guarded:
        guarded(write)("inner")
        with pytest.raises(KeyError), distributed_lock(["stock", "till"], atomic=True):
            write("undone")
            raise KeyError
        assert claims(database) == 1
    assert (committed(), claims(database)) == (["inner"], 0)
    assert is_free(["stock", "till"])


def test_a_guarded_block_inside_a_plain_one_commits_and_keeps_the_lock(sqlite):
    with distributed_lock("stock"):
        guarded(write)("sold")
        assert committed() == ["sold"]
        assert not is_free("stock")


def test_releasing_by_hand_waits_for_the_guarded_commit(sqlite):
    with guarded as lease:
        lease.release()
        assert not is_free("stock")
    assert is_free("stock")


def test_an_alias_guards_that_database(sqlite, use_database):
    other = use_database("postgres", "other")
    with distributed_lock("stock", atomic="other"):
        write("sold", "other")
        assert (committed("other"), claims(other), claims(sqlite)) == ([], 1, 0)
    assert (committed("other"), claims(other)) == (["sold"], 0)


def test_guarded_blocks_of_different_names_do_not_wait_for_each_other(use_database):
    use_database("mariadb")
    inside = Flag()
    with guarded:
        in_thread(distributed_lock("till", atomic=True)(inside.set)).result(30)
    assert inside.is_set()


def test_the_claims_of_dead_holders_are_swept_and_recent_ones_kept(database):
    Claim(digest="dead", token="a", staked=int(time.time()) - LONGEST_CLAIM - 10).save()
    Claim(digest="alive", token="b", staked=int(time.time()) - 600).save()
    _next_sweep().clear()
    with guarded:
        pass
    with database.cursor() as cursor:
        cursor.execute("SELECT digest FROM django_dlock_claim")
        assert list(cursor.fetchall()) == [("alive",)]


@pytest.mark.parametrize("joins", [False, True])
def test_a_missing_table_says_to_migrate(database, stack, joins):
    def rename(old, new):
        with database.cursor() as cursor:
            cursor.execute(f"ALTER TABLE {old} RENAME TO {new}")

    rename("django_dlock_claim", "hidden_claim")
    stack.callback(rename, "hidden_claim", "django_dlock_claim")
    sell = atomic(guarded(write)) if joins else guarded(write)
    with pytest.raises(ImproperlyConfigured, match="migrate --database default"):
        sell("sold")
    assert committed() == []
    assert is_free("stock")


def test_a_dead_database_is_not_mistaken_for_a_missing_table(use_database, servers):
    session = use_database("postgres").connection.info.backend_pid
    with servers.postgres.connect("postgres") as admin:
        admin.execute("SELECT pg_terminate_backend(%s, 10000)", [session])
    with pytest.raises(DatabaseError), guarded:
        pytest.fail("The body ran.")
    assert is_free("stock")


def test_an_unknown_alias_is_refused():
    with pytest.raises(ImproperlyConfigured, match="'nowhere' is not an alias"):
        distributed_lock("stock", atomic="nowhere")(write)("sold")
    assert is_free("stock")


async def coroutine():
    pass


def generator():
    yield


async def async_generator():
    yield


class AsyncView(View):
    async def get(self, request):
        pass


@pytest.mark.parametrize("target", [coroutine, generator, async_generator, AsyncView])
def test_what_django_cannot_run_in_a_transaction_is_refused_when_decorated(target):
    with pytest.raises(TypeError, match=r"atomic needs .*sync"):
        guarded(target)


def test_a_function_that_returns_a_generator_is_refused_and_rolled_back(sqlite):
    with pytest.raises(TypeError, match="atomic cannot guard"):
        guarded(lambda: write("early") or generator())()
    assert committed() == []
    assert is_free("stock")


def test_acquire_and_async_with_are_refused():
    with pytest.raises(TypeError, match=r"not acquire\(\)"):
        guarded.acquire()
    with pytest.raises(TypeError, match=r"not aacquire\(\)"):
        guarded.aacquire().send(None)
    with pytest.raises(TypeError, match="not async with"):
        guarded.__aenter__().send(None)
