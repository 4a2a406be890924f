"""What every backend promises across processes that race, die, freeze and fork."""

import os
import subprocess
import sys
import time

import pytest

from django_dlock import LockBusy, distributed_lock, held_locks
from django_dlock.backends.rules import Bid
from django_dlock.core import renewer
from django_dlock.core.settings import get_backend
from lab import wait_until
from tests.support import children
from tests.support.locks import hold, is_free, until_waiting


def count_up(pipe, start, total, last_fence):
    start.wait()
    for _ in range(25):
        with distributed_lock("counter", wait=60) as lease:
            before = total.value
            assert lease.fence > last_fence.value
            time.sleep(0.0005)
            total.value, last_fence.value = before + 1, lease.fence
        # Dead rows, so that the sweep races with the others.
        distributed_lock(f"dead:{os.getpid()}:{before}", ttl=1, wait=5).acquire()


def test_racing_processes_lose_no_update(shared_store, child):
    start, total, fence = children.Barrier(4), children.Value("i"), children.Value("q")
    for racer in [child(count_up, start, total, fence) for _ in range(4)]:
        racer.receive()
    assert total.value == 100


def test_a_killed_holder_frees_the_lock_within_its_ttl(shared_store, child):
    holder = child(hold, "a", {"ttl": 1})
    fence = holder.receive()
    assert not is_free("a")
    assert held_locks("default")[0].holder.pid == holder.pid
    holder.kill()
    assert all(info.remaining <= 1 for info in held_locks("default"))
    with distributed_lock("a") as lease:
        assert lease.fence > fence


def test_a_frozen_holder_finds_that_it_has_lost(shared_store, child):
    holder = child(hold, "a", {"ttl": 1})
    holder.receive()
    holder.freeze()
    with distributed_lock("a"):
        holder.send()
        holder.thaw()
        assert holder.receive() is True
        assert not is_free("a")


def wait_in_threads(pipe, count):
    for _ in range(count):
        children.in_thread(lambda: distributed_lock("a", wait=None).acquire())
    pipe.recv()


def test_dead_waiters_expire_together(shared_store, child):
    with distributed_lock("a"):
        crowds = [child(wait_in_threads, 7) for _ in range(2)]
        until_waiting("a", 14)
        for crowd in crowds:
            crowd.kill()
    # The promise is 3 s. One after another they would take 35 s.
    with distributed_lock("a", wait=3):
        assert held_locks("default")[0].waiters == 0


def fork_inside_a_lock(pipe):
    with distributed_lock("a", ttl=1.7) as lease:
        pid = os.fork()
        if pid == 0:
            with pytest.raises(LockBusy), distributed_lock("a", wait=0):
                pass
            with distributed_lock("b", ttl=1.7) as own:
                wait_until(
                    lambda: own.grants[0].deadline > own.grants[0].granted + 1.7, "a renewal"
                )
        else:
            assert os.waitpid(pid, 0)[1] == 0
            lease.check()
            return is_free("a")
    os._exit(0)  # The child has left its parent's block.


def test_a_forked_child_is_a_stranger_and_frees_nothing(shared_store, child):
    assert child(fork_inside_a_lock).receive() is False


def try_with_a_fast_clock(pipe):
    real, real_ns = time.time, time.time_ns
    time.time, time.time_ns = lambda: real() + 600, lambda: real_ns() + 600 * 10**9
    return is_free("a")


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_client_with_a_fast_clock_in_another_zone_is_refused(sql_store, child, use_tz):
    with distributed_lock("a"):
        assert not child(try_with_a_fast_clock, USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo").receive()


def hold_and_go_on_locking(pipe):
    with distributed_lock("other"):
        pipe.send(None)
        while not pipe.poll(0.2):  # A sweep that finds no idle connection waits for the next use.
            assert is_free("brief")


def test_the_dead_are_swept_in_the_course_of_normal_use(main_store, child, monkeypatch):
    # The backends of earlier tests would sweep too.
    monkeypatch.setattr(renewer, "_sweep", lambda backend: None)
    holder = child(hold, "dead", {})
    holder.receive()
    holder.kill()
    backend = get_backend("default")
    [entry] = backend.read("dead")["dead"].entries
    assert backend.renew([Bid("dead", entry.token, ttl=0.01)]) == [True]
    wait_until(lambda: not held_locks(), "the lock to expire")
    assert main_store.size() == 1
    user = child(hold_and_go_on_locking)
    user.receive()
    wait_until(lambda: main_store.size() == 1, "the sweep", 20)
    assert not is_free("other")


GEVENT = """
from gevent import monkey; monkey.patch_all()
import time, django, gevent
django.setup()
from django_dlock import LockBusy, distributed_lock

total = 0
def add():
    global total
    for _ in range(5):
        with distributed_lock("a", wait=60), distributed_lock("a", wait=0):
            before = total
            time.sleep(0.001)
            total = before + 1
gevent.joinall([gevent.spawn(add) for _ in range(30)], raise_error=True)

with distributed_lock("a", ttl=1.7) as lease:
    waiter = gevent.spawn(add)
    time.sleep(1.75)
    waiter.kill()
    lease.check()
with distributed_lock("a", wait=0):
    print(total)
"""


def test_greenlets_are_strangers_to_each_other(shared_store):
    environment = {**os.environ, **children.environment()}
    result = subprocess.run(
        [sys.executable, "-c", GEVENT], env=environment, capture_output=True, text=True, check=False
    )
    assert (result.stdout, result.returncode) == ("150\n", 0), result.stderr
