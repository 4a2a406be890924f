"""A script: `watchdog.py PIPE COMMAND...` becomes COMMAND, and leaves a watchdog beside it.

The watchdog reads deadlines from the pipe. When the last one passes, or the pipe closes, it kills
its whole process group. So the command ends with its lock even if `dlock run` is killed or frozen.
It imports nothing but the standard library, to start in milliseconds.
"""

import os
import select
import signal
import struct
import sys
import time

#: A moment on time.monotonic(), which a host's processes share.
DEADLINE = struct.Struct("d")
#: As in a shell.
EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND = 126, 127


def watch(pipe: int) -> None:
    try:
        os.closerange(0, 3)
        patience = None
        while select.select([pipe], [], [], patience)[0]:
            if not (news := os.read(pipe, 8192 * DEADLINE.size)):
                break
            [deadline] = DEADLINE.unpack(news[-DEADLINE.size :])
            patience = max(deadline - time.monotonic(), 0)
    finally:
        os.killpg(0, signal.SIGKILL)


def main(pipe: int, command: list[str]) -> int:
    # The watchdog keeps this mask, and so outlives the signals that the group is sent.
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
