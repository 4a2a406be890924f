"""What a lease tells its holder, and what it refuses."""

import asyncio

import pytest
from django.db.transaction import atomic

from django_dlock import LockLost, current_lease, distributed_lock, resume_lease
from tests.db.support import expire
from tests.support.locks import is_free

lock = distributed_lock("stock", ttl=20)


def test_a_lease_has_time_left_until_it_is_released():
    with lock as lease:
        lease.check()
        assert 0 < lease.remaining < 20
        assert repr(lease) == f"<Lease 'stock' fence={lease.fence}>"
    assert lease.remaining == 0
    with pytest.raises(LockLost, match="has been released"):
        lease.check()


def test_a_lease_cannot_be_entered_twice_or_after_its_release():
    with lock.acquire() as lease:
        with pytest.raises(RuntimeError, match="entered already"), lease:
            pytest.fail("The body ran.")
    with pytest.raises(LockLost, match="has been released"), lease:
        pytest.fail("The body ran.")


def test_async_with_frees_a_lost_lease_and_does_not_run_its_body():
    async def main():
        lease = await lock.aacquire()
        expire(lease)
        async with lease:
            pytest.fail("The body ran.")

    with pytest.raises(LockLost):
        asyncio.run(main())
    assert is_free("stock")


def test_an_outer_lease_can_be_released_first():
    with lock as outer, distributed_lock("till") as inner:
        outer.release()
        assert current_lease() is inner
        assert is_free("stock")


def test_a_lease_that_a_transaction_relies_on_cannot_be_detached(sqlite):
    with distributed_lock("stock", atomic=True) as lease, pytest.raises(RuntimeError):
        lease.detach(10)
    with atomic():
        with lock:
            pass
        with lock as lease, pytest.raises(RuntimeError, match="cannot be detached"):
            lease.detach(10)


def test_a_detached_lease_is_not_freed_by_its_block_or_its_transaction(sqlite):
    with atomic(), lock as lease:
        ticket = lease.detach(10)
    assert not is_free("stock")
    resume_lease(ticket).release()
    assert is_free("stock")
