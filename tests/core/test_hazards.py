"""Signals, forks, event loops and shutdown, each at its worst moment."""

import asyncio
import gc
import io
import os
import signal
import threading
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import pytest
import uvloop
from django.core.management import call_command
from django.db import transaction

from django_dlock import Lease, LockLost, LockUnavailable, distributed_lock, held_locks
from django_dlock.backends.database.backend import CONNECTIONS
from django_dlock.backends.database.mysql import MySQLConnection
from django_dlock.backends.waiters import Listener, Waiters, waiters
from django_dlock.core import renewer
from django_dlock.core.settings import get_backend
from django_dlock.runtime.events import Wait
from lab import wait_until
from tests.backends.database.test_database import run_python
from tests.support import stores
from tests.support.children import environment, in_thread
from tests.support.locks import hold, is_free, take_away, until_free, until_waiting


def test_a_block_released_by_hand_does_not_free_the_block_around_it(memory_store):
    lock = distributed_lock("a")
    with lock:
        with lock as inner:
            inner.release()
        with ExitStack() as stack:
            stack.enter_context(lock).release()
        assert not is_free("a")
    assert is_free("a")


def test_a_task_that_releases_by_hand_does_not_free_its_parents_lock(memory_store):
    lock = distributed_lock("a", shared=True)

    async def child():
        async with lock as lease:
            await lease.arelease()

    async def parent():
        async with lock:
            await asyncio.create_task(child())
            assert not is_free("a")

    asyncio.run(parent())


def test_an_interrupt_that_cuts_the_exit_short_leaves_no_renewal(memory_store, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Lease, "__exit__", interrupted)
        with distributed_lock("a", ttl=0.3):
            pass
    gc.collect()
    until_free("a")


def wait_until_an_alarm(pipe):
    def alarm(number, frame):
        # Only while it blocks. Python drops what is raised in a finaliser, for one.
        if frame.f_code is Wait.run.__code__:
            raise TimeoutError("the user's own")
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    signal.signal(signal.SIGALRM, alarm)
    with pytest.raises(TimeoutError, match="the user's own"):
        distributed_lock("a", wait=30).acquire()


def test_a_timeout_from_a_signal_handler_is_not_taken_for_the_servers(main_store, child):
    with distributed_lock("a"):
        waiter = child(wait_until_an_alarm)
        until_waiting("a", 1)
        os.kill(waiter.pid, signal.SIGALRM)
        waiter.receive()
        assert held_locks()[0].waiters == 0


def test_sync_code_on_an_event_loop_does_not_wait_for_its_coroutines(sql_store):
    async def main():
        crowd = asyncio.gather(
            *(distributed_lock(f"n{n}").aacquire() for n in range(2 * CONNECTIONS))
        )
        await asyncio.sleep(0)
        with distributed_lock("a", wait=0):
            pass
        for lease in await crowd:
            await lease.arelease()

    asyncio.run(main())


def test_uvloop_and_threads_share_connections(redis_store):
    async def use():
        async with distributed_lock("a"):
            pass

    for _ in range(20):
        uvloop.run(use())
        with pytest.raises(LockLost), distributed_lock("a"):
            take_away("a")


def fork_while_locking(pipe):
    done = threading.Event()

    def use():
        while not done.is_set():
            get_backend("default").close()
            assert is_free("a")

    user = in_thread(use)
    for _ in range(30):
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    done.set()
    user.result(30)


def test_a_fork_does_not_disturb_other_threads_on_sqlite(servers, use_store, child):
    use_store(stores.make_store("sqlite", servers))
    child(fork_while_locking).receive()


AFTER_THE_MAIN_THREAD = """
import asyncio, threading, django
django.setup()
from django_dlock import distributed_lock

async def late():
    async with distributed_lock("a"):
        print("held")

distributed_lock("a").acquire().release()
threading.Thread(target=lambda: (threading.main_thread().join(), asyncio.run(late()))).start()
"""


@pytest.mark.parametrize("kind", ["postgres", "quorum"])
def test_locks_work_after_the_main_thread_has_ended(kind, servers, use_store):
    use_store(stores.make_store(kind, servers))
    assert run_python(["-c", AFTER_THE_MAIN_THREAD], environment()) == "held\n"


def hold_after_a_failed_start(pipe):
    real = renewer.spawn

    def fail(*args):
        renewer.spawn = real
        raise RuntimeError("can't start new thread")

    renewer.spawn = fail
    with pytest.raises(RuntimeError):
        is_free("a")
    with distributed_lock("a", ttl=1) as lease:
        first = lease.grants[0].deadline
        wait_until(lambda: lease.grants[0].deadline > first, "a renewal", 5)


def test_a_renewer_that_could_not_start_is_started_by_the_next_lock(child):
    child(hold_after_a_failed_start).receive()


def test_a_waiter_that_arrives_before_mysql_draws_the_fence_leaves_it_one(
    servers, use_store, child, monkeypatch
):
    use_store(stores.make_store("mariadb", servers))
    with distributed_lock("a") as earlier:
        pass
    execute = MySQLConnection.execute

    def with_a_rival(db, statement, *args, **kwargs):
        if statement == "draw_fence":
            child(hold, "a", {})
            until_waiting("a", 1)
        return execute(db, statement, *args, **kwargs)

    monkeypatch.setattr(MySQLConnection, "execute", with_a_rival)
    with distributed_lock("a") as lease:
        assert held_locks()[0].fence == lease.fence > earlier.fence


def test_a_crowd_of_readers_is_renewed_together(store):
    readers = [distributed_lock("a", shared=True, ttl=4).acquire() for _ in range(30)]
    first = max(reader.grants[0].deadline for reader in readers)
    wait_until(lambda: min(reader.grants[0].deadline for reader in readers) > first, "a renewal", 4)
    for reader in readers:
        reader.release()


@pytest.mark.parametrize("keys", [{1: "b", 2: "a"}.values, lambda: iter("ba"), lambda: {"b", "a"}])
def test_any_collection_of_keys_means_each_of_them(memory_store, keys):
    with distributed_lock(keys()) as lease:
        assert lease.names == ("a", "b")


def test_a_lock_above_contextmanager_is_refused_and_below_it_lasts_for_the_block(memory_store):
    def steps():
        yield

    async def async_steps():
        yield

    lock = distributed_lock("a")
    for manager in (contextmanager(steps), asynccontextmanager(async_steps)):
        with pytest.raises(TypeError, match="below @contextmanager"):
            lock(manager)()
    with contextmanager(lock(steps))():
        assert not is_free("a")
    assert is_free("a")


def test_min_hold_outlasts_a_dead_holder_and_does_not_pass_for_its_ttl(main_store, child):
    holder = child(hold, "a", {"ttl": 5, "min_hold": 100})
    holder.receive()
    holder.kill()
    [info] = held_locks()
    assert (info.ttl, info.remaining > 50) == (5, True)


def threads_after_the_checks(pipe):
    call_command("check", verbosity=0, stdout=io.StringIO())
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("dlock")]


def test_the_system_checks_start_no_thread(main_store, child):
    assert child(threads_after_the_checks).receive() == []


def test_a_listener_that_starts_late_wakes_those_who_may_have_missed_a_message():
    def subscribe():
        while True:
            yield
            time.sleep(0.01)

    woken, listener = waiters().join("lock", "token"), Listener(subscribe)
    try:
        listener.listening()
        wait_until(lambda: woken.is_set, "the waiter to be woken")
    finally:
        waiters().leave("lock", "token")
        listener.close()


def test_a_lock_that_passes_to_its_transaction_while_the_renewer_looks_is_still_in_use(
    memory_store, sqlite, monkeypatch
):
    with transaction.atomic():
        lease = distributed_lock("a").acquire()
        active = Lease.active

        def released_meanwhile(self):
            if self is not lease or threading.current_thread().name == "dlock-renewer":
                return active.fget(self)
            monkeypatch.setattr(Lease, "active", active)
            lease.release()
            return False

        monkeypatch.setattr(Lease, "active", property(released_meanwhile))
        assert lease.grants[0].in_use()


def test_a_finaliser_may_release_a_lock_on_the_listeners_thread(servers, use_store, monkeypatch):
    store = use_store(stores.make_store("postgres", servers))
    lease, wake = distributed_lock("a").acquire(), Waiters.wake
    wait_until(get_backend("default").wakes_waiters, "the listener")
    monkeypatch.setattr(
        Waiters, "wake", lambda self, token: lease.release() if token == "x" else wake(self, token)
    )
    store.tables[0](f"NOTIFY dlock_{waiters().inbox}, 'x'")
    wait_until(lambda: lease.released, "the notification")
    until_free("a")


def test_a_waiter_that_has_slept_in_the_process_still_rides_out_an_outage(
    memory_store, monkeypatch
):
    backend, failures = get_backend("default"), [LockUnavailable("Down.")]
    acquire, has_place = backend.acquire, [False]

    def fail_once(bid):
        if has_place[0] and failures:
            raise failures.pop()
        return acquire(bid)

    monkeypatch.setattr(backend, "acquire", fail_once)
    monkeypatch.setattr(backend, "outage", 1)
    monkeypatch.setattr(Waiters, "has_place", lambda *_: has_place[0])
    with distributed_lock("a"):
        waiter = in_thread(distributed_lock("a", wait=None).acquire)
        asleep = wait_until(
            lambda: [each for each in waiters().events.copy().values() if each.wake], "its sleep"
        )
        time.sleep(backend.outage)
        has_place[0] = True
    asleep[0].set()
    waiter.result(30).release()
    assert not failures
