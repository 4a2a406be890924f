import asyncio
import os
import subprocess
import sys

import pytest
from django.db import transaction

from django_dlock import LockBusy, LockLost, distributed_lock, held_locks
from django_dlock.testing import (
    assert_locks_taken,
    capture_locks,
    clear_locks,
    held_by_other,
    lose_lock,
)
from lab import wait_until
from lab.web import REPOSITORY
from tests.app.models import Account
from tests.support.children import environment
from tests.support.docs import samples
from tests.support.locks import is_free


def test_the_helpers_work_on_every_backend(store):
    with assert_locks_taken(), held_by_other(["a", "b"]), pytest.raises(LockBusy):
        distributed_lock("b", wait=0).acquire()
    with assert_locks_taken("b"), pytest.raises(LockLost), distributed_lock("b") as lease:
        lose_lock("b")
        assert lease.lost
    distributed_lock("b", min_hold=60).acquire().release()
    clear_locks()
    assert held_locks("default") == []


def test_the_helpers_work_in_a_coroutine(main_store):
    async def main():
        with held_by_other("job"), pytest.raises(LockBusy):
            await distributed_lock("job", wait=0).aacquire()
        with assert_locks_taken("job"), pytest.raises(LockLost):
            async with distributed_lock("job", wait=0) as lease:
                lose_lock(lease)

    asyncio.run(main())


def test_the_other_holder_is_not_bound_by_our_transaction(sqlite, memory_store):
    account = Account.objects.create()
    with transaction.atomic():
        with held_by_other(account):
            assert not is_free(account)
        assert is_free(account)


def test_the_other_holder_renews_its_lock(aliases, memory):
    aliases(default={**memory, "TTL": 2})
    with held_by_other("job"):
        wait_until(lambda: held_locks()[0].held_for > 2, "the first ttl to pass", 20)


def test_other_holders_can_be_readers_or_fill_a_semaphore(memory_store):
    with held_by_other("prices", shared=True), held_by_other("api", limit=2):
        assert (is_free("prices", shared=True), is_free("prices")) == (True, False)
        assert is_free("api", limit=2)
        with held_by_other("api", limit=2):
            assert not is_free("api", limit=2)


def test_holding_a_name_that_is_taken_fails_the_test_and_keeps_nothing(memory_store, take):
    take("b")
    with pytest.raises(AssertionError, match="'b' is held already"), held_by_other(["a", "b"]):
        pass
    assert is_free("a")


def test_losing_a_key_frees_it_and_spares_the_rest(aliases, memory, take):
    aliases(default=memory, other=memory)
    leases = [take("job"), take("job", using="other"), take("else")]
    lose_lock("job")
    assert [lease.lost for lease in leases] == [True, False, False]
    assert is_free("job")
    with pytest.raises(AssertionError, match="does not hold"):
        lose_lock("typo")


def test_capturing_goes_by_alias_and_leaves_out_reentry(aliases, memory):
    aliases(default=memory, other=memory)
    with capture_locks() as everywhere, capture_locks("other") as on_other:
        with distributed_lock("b"), distributed_lock("b"), distributed_lock("a", using="other"):
            pass
    distributed_lock("late").acquire().release()
    assert (everywhere, on_other) == (["b", "a"], ["a"])


@pytest.mark.parametrize("expected", [[], ["a"], ["b", "a"], ["a", "b", "c"]])
def test_other_locks_than_the_expected_fail_the_assertion(memory_store, expected):
    with pytest.raises(AssertionError, match=r"but \['a', 'b'\] were taken"):
        with assert_locks_taken(*expected), distributed_lock("a"), distributed_lock("b"):
            pass


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "memory"])
def test_the_example_of_the_docs_passes_under_djangos_runner(servers, tmp_path, setup):
    (tmp_path / "test_example.py").write_text("\n".join(samples("docs/testing.md", "Example")))
    settings = {"DLOCK": None}
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    if setup == "postgres":
        database = servers.postgres.database("project")
    elif setup == "memory":
        exec(samples("docs/testing.md", "Testing code that takes locks")[0], {}, settings)
    result = subprocess.run(
        [sys.executable, "-m", "django", "test", tmp_path],
        env={**os.environ, **environment(DATABASES={"default": database}, **settings)},
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Ran 3 tests" in result.stderr
