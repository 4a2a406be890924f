"""A small process that clears up after its parent, even one that died of SIGKILL.

Linux's parent-death signal would not do: it fires when the starting *thread* ends, and it removes
no files. The parent sends what it currently owns, one JSON line after each change.
"""

import atexit
import json
import os
import select
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from .processes import end_tree


class Guardian:
    """The parent's side."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self._dismiss)

    def _start_afresh(self) -> None:
        self._mutex = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owned: dict[str, tuple[int, int] | None] = {}

    def watch(self, directory: Path, process: tuple[int, int] | None = None) -> None:
        """Take charge of a directory and of the `(pid, stop signal)` now running in it, if any."""
        with self._mutex:
            self._owned[str(directory)] = process
            self._report()

    def forget(self, directory: Path) -> None:
        with self._mutex:
            self._owned.pop(str(directory), None)
            self._report()

    def _report(self) -> None:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", f"import {__name__} as g; g.guard({os.getpid()})"],
                cwd=Path(__file__).resolve().parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # Out of reach of Ctrl-C.
            )
        self._send(self._owned)

    def _send(self, message: object) -> None:
        assert self._process
        assert self._process.stdin
        self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _dismiss(self) -> None:
        if self._process:
            self._send(None)
            self._process.communicate()


def guard(parent: int) -> None:
    """The guardian's side: listen until the parent is gone, then remove what it left."""
    owned: dict[str, tuple[int, int] | None] = {}
    unread = b""
    dismissed = False
    while not dismissed:
        # The parent's forked children keep the pipe open, so its end is not the only sign.
        if not select.select([0], [], [], 0.5)[0]:
            if os.getppid() != parent:
                break
            continue
        if not (received := os.read(0, 1 << 16)):
            break
        *lines, unread = (unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if message is None:
                dismissed = True
            else:
                owned = message
    for directory, process in reversed(owned.items()):
        if process:
            end_tree(*process)
        shutil.rmtree(directory, ignore_errors=True)


guardian = Guardian()
