"""The transaction that Django's TestCase wraps around a test does not count."""

import unittest

from django import test
from django.db import transaction
from django.db.transaction import atomic

from django_dlock import LockLost, distributed_lock
from tests.app.models import Event
from tests.db.support import committed, expire, write
from tests.support.locks import is_free

lock = distributed_lock("stock", wait=0)


def users_test_case():
    class Shop(test.TestCase):
        @classmethod
        def setUpTestData(cls):
            lock(write)("fixture")
            assert is_free("stock")

        def test_a_block_frees_its_lock_at_once(self):
            lock(write)("sold")
            assert is_free("stock")

        async def test_an_async_block_frees_its_lock_at_once(self):
            async with lock:
                await Event.objects.acreate(label="sold")
            assert is_free("stock")

        def test_the_tests_own_atomic_keeps_the_lock(self):
            with atomic():
                with atomic():
                    lock(write)("sold")
                assert not is_free("stock")
            assert is_free("stock")

        def test_a_rollback_frees_the_lock(self):
            with atomic(), lock:
                transaction.set_rollback(True)
            assert is_free("stock")

        def test_a_lost_holder_is_rolled_back(self):
            with self.assertRaises(LockLost), atomic():  # noqa: PT027
                with lock as lease:
                    write("stale")
                expire(lease)
            assert Event.objects.get().label == "fixture"
            assert is_free("stock")

        def test_a_guarded_block_works(self):
            distributed_lock("stock", atomic=True)(write)("sold")
            assert Event.objects.count() == 2
            assert is_free("stock")

        def test_captured_callbacks_find_the_lock_free(self):
            seen = []
            with self.captureOnCommitCallbacks(execute=True), atomic(), lock:
                transaction.on_commit(lambda: seen.append(is_free("stock")))
            assert seen == [True]

    return Shop


def test_locks_behave_in_a_test_case_as_they_do_in_production(database, main_store):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(users_test_case()).run(result)
    assert [text for _test, text in result.errors + result.failures] == []
    assert result.testsRun == 7
    assert committed() == []
