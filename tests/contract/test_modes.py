"""Semaphores, readers and writers, several keys, and tickets."""

import asyncio
import json
import random
import time

import pytest

from django_dlock import (
    LockBusy,
    LockError,
    LockLost,
    aresume_lease,
    distributed_lock,
    held_locks,
    resume_lease,
)
from django_dlock.signals import lock_lost
from lab import wait_until
from tests.support import children
from tests.support.children import in_thread
from tests.support.locks import is_free, recording, take_away, until_free, until_lost, until_waiting


def test_a_semaphore_admits_its_limit_and_re_entry_takes_no_place(store):
    with distributed_lock("a", limit=2), distributed_lock("a", limit=2):
        second = distributed_lock("a", limit=2).acquire()
        assert not is_free("a", limit=2)
        assert not is_free("a", limit=5), "The smallest limit applies."
        assert [info.mode for info in held_locks("default")] == ["semaphore"] * 2
        second.release()
        assert not is_free("a")


def test_readers_share_and_nobody_overtakes_a_waiting_writer(store):
    readers = [distributed_lock("a", shared=True).acquire() for _ in range(3)]
    writer = in_thread(distributed_lock("a").acquire)
    until_waiting("a", 1)
    late = [in_thread(distributed_lock("a", shared=True).acquire) for _ in range(2)]
    until_waiting("a", 3)
    for reader in readers:
        assert not writer.done()
        reader.release()
    lease = writer.result(30)
    assert not any(future.done() for future in late)
    lease.release()
    for reader in [future.result(30) for future in late]:
        reader.release()


@pytest.mark.parametrize(
    ("outer", "inner"),
    [({"shared": True}, {}), ({"limit": 3}, {"limit": 2}), ({"limit": 3}, {"shared": True})],
)
def test_asking_for_more_than_one_holds_is_an_error_and_no_deadlock(memory_store, outer, inner):
    with distributed_lock("a", **outer), pytest.raises(LockError, match="wait for itself") as error:
        with distributed_lock("a", wait=None, **inner):
            pass
    assert type(error.value) is LockError


def test_a_writer_re_enters_as_a_reader_and_stays_alone(memory_store):
    with distributed_lock("a"), distributed_lock("a", shared=True):
        assert not is_free("a", shared=True)


def crowd_a_semaphore(pipe, inside, peak, full):
    for round_number in range(15):
        with distributed_lock("a", limit=3, wait=60):
            with inside.get_lock():
                inside.value += 1
                peak.value = max(peak.value, inside.value)
            if round_number == 0:
                wait_until(lambda: peak.value >= 3, "the limit to be reached")
            time.sleep(0.002)
            with inside.get_lock():
                inside.value -= 1
        if round_number == 0:
            full.wait()


def test_racing_processes_reach_a_limit_and_never_pass_it(shared_store, child):
    inside, peak, full = children.Value("i"), children.Value("i"), children.Barrier(5)
    for racer in [child(crowd_a_semaphore, inside, peak, full) for _ in range(5)]:
        racer.receive()
    assert peak.value == 3


def test_several_keys_are_all_or_none(store):
    rival = distributed_lock("b").acquire()
    with pytest.raises(LockBusy) as error, distributed_lock(["c", "b", "a"], wait=0.1):
        pass
    assert error.value.name == "b"
    rival.release()
    with distributed_lock("b"), distributed_lock(["c", "b", "a", "c"], wait=1) as lease:
        assert lease.names == ("a", "b", "c")
        assert [info.name for info in held_locks("default")] == ["a", "b", "c"]
    assert all(map(is_free, "abc"))


def test_a_lease_on_several_keys_is_lost_with_any_one(main_store):
    with pytest.raises(LockLost, match="'b'"), distributed_lock(["a", "b", "c"], ttl=0.9) as lease:
        take_away("b")
        until_lost(lease)
    assert main_store.size() == 0


def test_a_thousand_keys_can_be_held(main_store):
    with distributed_lock([f"k{number}" for number in range(1000)]):
        assert main_store.size() == 1000
    assert main_store.size() == 0


def transfer_money(pipe, number, start, balances):
    choose = random.Random(number)

    @distributed_lock(["account:{source}", "account:{target}"], wait=60)
    def transfer(source, target, amount):
        had, has = balances[source].value, balances[target].value
        time.sleep(0.0005)
        balances[source].value, balances[target].value = had - amount, has + amount

    start.wait()
    for _ in range(20):
        transfer(*choose.sample(range(3), 2), choose.randrange(1, 100))


def test_transfers_in_both_directions_keep_the_total(shared_store, child):
    start, balances = children.Barrier(3), [children.Value("i", 1000) for _ in range(3)]
    for racer in [child(transfer_money, number, start, balances) for number in range(3)]:
        racer.receive()
    amounts = [balance.value for balance in balances]
    assert sum(amounts) == 3000
    assert amounts != [1000] * 3


def resume(pipe, ticket):
    with resume_lease(ticket) as lease:
        pipe.send((lease.names, lease.fence))
        pipe.recv()


def test_a_ticket_carries_a_lock_to_another_process_once_with_no_gap(shared_store, child):
    with distributed_lock(["a", "b"]) as lease:
        waiter = in_thread(distributed_lock("a", wait=60).acquire)
        until_waiting("a", 1)
        ticket = json.loads(json.dumps(lease.detach(30)))
    heir = child(resume, ticket)
    assert heir.receive() == (("a", "b"), lease.fence)
    with pytest.raises(LockLost, match="been used"):
        resume_lease(ticket)
    assert {info.holder.pid for info in held_locks("default")} == {heir.pid}
    assert not waiter.done()
    heir.send()
    waiter.result(30).release()


def test_a_ticket_that_nobody_uses_expires(store):
    ticket = distributed_lock("a", shared=True).acquire().detach(0.2)
    assert all(info.holder.kind == "ticket" for info in held_locks("default"))
    until_free("a")
    with pytest.raises(LockLost, match="expired"):
        resume_lease(ticket)


def test_a_resumed_lease_is_renewed(main_store):
    async def main():
        lease = await distributed_lock("a", ttl=0.9).aacquire()
        async with await aresume_lease(await lease.adetach(30)) as resumed:
            with pytest.raises(LockBusy):
                await distributed_lock("a", wait=1.2).aacquire()
            resumed.check()

    asyncio.run(main())
    assert main_store.size() == 0


def test_a_malformed_ticket_is_a_value_error(memory_store):
    ticket = distributed_lock("a").acquire().detach(30)
    for bad in (None, 7, b"x", "", "dlock1.", "dlock1.W10", ticket[:-9], ticket[1:], {"a": 1}):
        with pytest.raises(ValueError, match=r"^ticket "):
            resume_lease(bad)
    resume_lease(f" {ticket}\n").release()


def test_a_lease_that_an_outer_block_relies_on_cannot_be_detached(memory_store):
    with distributed_lock("a"), distributed_lock("a") as inner:
        with pytest.raises(RuntimeError, match="outer block"):
            inner.detach(30)


def test_detaching_a_lock_that_is_gone_frees_the_rest(memory_store):
    lease = distributed_lock(["a", "b", "c"]).acquire()
    take_away("b")
    with pytest.raises(LockLost):
        lease.detach(30)
    wait_until(lambda: not held_locks(), "the others to be freed", 10)


def test_min_hold_covers_a_key_that_was_renewed_while_another_was_waited_for(main_store):
    def remaining():
        return {info.name: info.remaining for info in held_locks("default")}

    with distributed_lock("b"):
        taker = in_thread(distributed_lock(["a", "b"], ttl=3, min_hold=100, wait=60).acquire)
        until_waiting("b", 1)
        wait_until(lambda: remaining()["a"] <= 3, "the first key to be renewed")
    with taker.result(30):
        assert min(remaining().values()) > 50


def test_min_hold_keeps_nothing_for_a_body_that_never_ran(main_store):
    with distributed_lock("b"), recording(lock_lost) as losses:
        taker = in_thread(distributed_lock(["a", "b"], ttl=3, min_hold=100, wait=60).acquire)
        until_waiting("b", 1)
        take_away("a")
        wait_until(lambda: losses, "the loss to be noticed")
    assert isinstance(taker.exception(30), LockLost)
    assert is_free("b")
