"""A script: `watchdog.py PIPE COMMAND...` becomes COMMAND, and leaves a watchdog beside it.

The watchdog reads deadlines from the pipe. When the last one passes, or the pipe closes, it kills
the command's process group. So the command ends with its lock even if `dlock run` is killed or
frozen. It also suspends the group while a silent store may have given the lock to another.
It imports nothing but the standard library, to start in milliseconds.
"""

import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress

#: When to suspend the command and when to kill it, on time.monotonic(), which processes share.
DEADLINES = struct.Struct("dd")
#: As in a shell.
EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND = 126, 127


def watch(pipe: int) -> None:
    # It leaves the group but not the session, which keeps their common id from being reused.
    group, patience, suspended = os.getpgrp(), None, False
    try:
        os.setpgid(0, 0)
        os.closerange(0, 3)
        while True:
            if select.select([pipe], [], [], patience)[0]:
                if not (news := os.read(pipe, 4096 * DEADLINES.size)):
                    break
                suspend_at, kill_at = DEADLINES.unpack(news[-DEADLINES.size :])
            if (moment := time.monotonic()) >= kill_at:
                break
            if suspended != (moment >= suspend_at):
                suspended = not suspended
                os.killpg(group, signal.SIGSTOP if suspended else signal.SIGCONT)
            patience = (kill_at if suspended else min(suspend_at, kill_at)) - moment
    finally:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
        os._exit(0)


def main(pipe: int, command: list[str]) -> int:
    # The watchdog keeps this mask, and so outlives any signal but SIGKILL.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # Forked twice, or a command that waits for all its children would wait for ever.
    if os.fork() == 0:
        if os.fork() == 0:
            watch(pipe)
        os._exit(0)
    if os.wait()[1]:
        return EXIT_NOT_EXECUTABLE
    os.close(pipe)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.stderr.write(f"Cannot run {command[0]!r}: {error.strerror}.\n")
        return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_NOT_EXECUTABLE


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
