"""`dlock run` as a process of its own, with real signals."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from django_dlock import distributed_lock, held_locks, revoke
from lab import Proxy, wait_until
from lab.processes import is_alive
from lab.web import REPOSITORY
from tests.support import stores
from tests.support.children import environment
from tests.support.locks import is_free, until_waiting

#: Says its own pid and its child's, and outlives SIGTERM.
STUBBORN = "trap '' TERM; sleep 100 & trap 'echo told' TERM; echo $$ $!; wait; wait"
#: The command has a sixth of this to answer SIGTERM, and a twelfth to die of SIGKILL.
SHORT_TTL = "--ttl=5"
ECHO_SIGNALS = """
import os, signal
wanted = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid())
for _ in range(3):
    print(signal.sigwait(wanted).name)
raise SystemExit(int(input()))
"""


@pytest.fixture
def start(redis_store, stack):
    # A test run in the background ignores SIGINT, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    stack.callback(signal.signal, signal.SIGINT, before)

    def start(script, *options, launcher=(), **settings):
        command = [*launcher, sys.executable, "-m", "django", "dlock", "run", "job", *options]
        process = subprocess.Popen(
            [*command, "--", "sh", "-c", script],
            env={**os.environ, **environment(**settings)},
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def started(process):
    pids = [int(pid) for pid in process.stdout.readline().split()]
    assert pids, process.stderr.read()
    return pids


def alive_when_the_next_holder_enters(pids):
    with distributed_lock("job", wait=30):
        return list(filter(is_alive, pids))


def test_signals_reach_the_command_and_the_lock_is_kept_until_it_ends(start):
    script = f"exec {shlex.join([sys.executable, '-uc', ECHO_SIGNALS])}"
    process = start(script, "--settings=tests.settings", launcher=["nohup"])
    started(process)
    for name in ("INT", "TERM", "USR1"):
        process.send_signal(signal.SIGHUP)  # Under nohup it goes nowhere.
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.stdout.readline() == f"SIG{name}\n"
        assert not is_free("job")
    assert process.communicate("7\n") == ("", "")
    assert process.returncode == 7
    assert is_free("job")


def test_a_revoked_command_is_told_and_then_killed(start):
    process = start(STUBBORN, SHORT_TTL)
    pids = started(process)
    assert revoke(held_locks()[0])
    assert process.stdout.readline() == "told\n"
    assert alive_when_the_next_holder_enters(pids[:1]) == []
    assert process.wait() == 70
    wait_until(lambda: not is_alive(pids[1]), "the command's child to die", 20)


def test_the_command_ends_before_the_lease_does_when_the_store_is_cut_off(start, servers, stack):
    proxy = stack.enter_context(Proxy(servers.redis.port))
    process = start(
        STUBBORN, SHORT_TTL, DLOCK=stores.make_store("redis", servers, proxy.port).dlock
    )
    pids = started(process)
    proxy.cut()
    assert alive_when_the_next_holder_enters(pids) == []
    assert process.stdout.readline() == "told\n"


def test_the_command_dies_when_dlock_run_is_killed(start):
    process = start(STUBBORN, "--ttl=300")
    pids = started(process)
    process.terminate()  # As a service manager would. The watchdog has to outlive this.
    assert process.stdout.readline() == "told\n"
    process.kill()
    wait_until(lambda: not any(map(is_alive, pids)), "the command to die", 20)


def test_the_command_dies_with_the_lease_when_dlock_run_is_frozen(start):
    process = start(STUBBORN, SHORT_TTL)
    pids = started(process)
    process.send_signal(signal.SIGSTOP)
    assert alive_when_the_next_holder_enters(pids) == []
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 70


def test_what_the_command_leaves_in_the_background_is_killed(start):
    process = start("sleep 100 & echo $!")
    [pid] = started(process)
    assert process.wait() == 0
    wait_until(lambda: not is_alive(pid), "the leftover to die", 20)


def test_an_interrupt_while_waiting_leaves_the_queue_quietly(start, take):
    take("job")
    process = start("echo ran", "--wait=inf")
    until_waiting("job", 1)
    process.send_signal(signal.SIGINT)
    assert process.communicate() == ("", "")
    assert process.returncode == 130
    assert held_locks()[0].waiters == 0
