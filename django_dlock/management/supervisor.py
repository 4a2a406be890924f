"""Running another program for no longer than a lease lasts."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from django_dlock.core.lease import Lease
from django_dlock.errors import LockLost
from django_dlock.management import watchdog
from django_dlock.runtime.process import now

POLL = 0.05
#: The parts of ttl from SIGTERM to SIGKILL, and from SIGKILL to the end of the lease.
CLEAN_UP, MARGIN = 1 / 6, 1 / 12
PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGTSTP", "SIGUSR1", "SIGUSR2", "SIGWINCH")


def supervise(command: Sequence[str], lease: Lease) -> int:
    """Return the command's exit status, or raise LockLost. Either way its process group is dead."""
    with ExitStack() as stack:
        signals = stack.enter_context(_collecting_signals())
        theirs, ours = os.pipe()
        stack.callback(os.close, ours)
        os.set_blocking(ours, False)
        _tell(ours, _sure_until(lease), _deadline(lease))
        try:
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, str(theirs), *command],
                env={**os.environ, "DLOCK_FENCE": str(lease.fence)},
                pass_fds=[theirs],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        stack.callback(child.wait)
        stack.callback(_signal_group, child, signal.SIGKILL)
        return _follow(child, lease, ours, signals)


def _follow(child: subprocess.Popen[bytes], lease: Lease, pipe: int, signals: list[int]) -> int:
    clean_up = CLEAN_UP * lease.grants[0].ttl
    deadline = time.monotonic()
    # Stop while some of the lease is left, so that the next holder never meets this command.
    while (ends := _deadline(lease)) > time.monotonic() + clean_up:
        deadline = ends
        _tell(pipe, _sure_until(lease), deadline)
        while signals:
            _signal_group(child, signals.pop(0))
        with suppress(subprocess.TimeoutExpired):
            status = child.wait(POLL)
            if status == -signal.SIGKILL and time.monotonic() >= deadline:
                break  # The watchdog did that while we were held up.
            return status if status >= 0 else 128 - status
    _signal_group(child, signal.SIGTERM)
    if not lease.lost:  # A suspended command still gets its time to clean up.
        _tell(pipe, deadline, deadline)
    with suppress(subprocess.TimeoutExpired):
        child.wait(min(clean_up, deadline - time.monotonic()))
    raise LockLost(f"The lock {lease.name!r} was lost, so the command was ended.", lease.name)


def _tell(pipe: int, suspend_at: float, kill_at: float) -> None:
    with suppress(OSError):  # The watchdog may have done its work.
        os.write(pipe, watchdog.DEADLINES.pack(suspend_at, kill_at))


def _deadline(lease: Lease) -> float:
    return time.monotonic() + lease.remaining - MARGIN * lease.grants[0].ttl


def _sure_until(lease: Lease) -> float:
    return time.monotonic() + min(grant.sure_until for grant in lease.grants) - now()


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


@contextmanager
def _collecting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with ExitStack() as stack:
        for name in PASSED_ON if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name)
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, which the child keeps.
                before = signal.signal(number, lambda number, _frame: received.append(number))
                stack.callback(signal.signal, number, before)
        yield received
