import random
import signal

import pytest

from django_dlock.runtime.mutex import Mutex
from tests.support.children import in_thread, stop_measuring_coverage


def count_leaks_in_a_storm_of_signals(pipe, reentrant):
    stop_measuring_coverage()
    delays, leaks = random.Random(1), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(500):
        mutex = Mutex(reentrant)
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-4))
            while True:
                enter_and_leave(mutex)
        except KeyboardInterrupt:
            leaks += not in_thread(mutex.lock.acquire, False).result(30)
    return leaks


def enter_and_leave(mutex):
    with mutex:
        pass


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_exception_from_a_signal_handler_never_leaves_it_locked(child, reentrant):
    assert child(count_leaks_in_a_storm_of_signals, reentrant).receive() == 0
