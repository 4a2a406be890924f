"""Signal a process together with its descendants.

A process group is not enough: every PostgreSQL backend starts a session of its own.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from .waiting import wait_until


def freeze_tree(root: int) -> list[int]:
    """Stop `root` and its descendants, parents first so that none forks out of reach."""
    frozen: list[int] = []
    generation = [root]
    while generation:
        for pid in generation:
            send(pid, signal.SIGSTOP)
        frozen += generation
        generation = [pid for pid, parent in _living().items() if parent in generation]
    return frozen


def thaw_tree(root: int) -> None:
    parents = _living()
    generation = [root]
    while generation:
        for pid in generation:
            send(pid, signal.SIGCONT)
        generation = [pid for pid, parent in parents.items() if parent in generation]


def kill_tree(root: int) -> None:
    """Kill `root` and its descendants, and return once all are dead."""
    doomed = freeze_tree(root)
    for pid in reversed(doomed):
        send(pid, signal.SIGKILL)
    wait_until(lambda: _living().keys().isdisjoint(doomed), f"processes {doomed} to die")


def end_tree(root: int, stop_signal: int) -> None:
    """Let `root` tidy up on `stop_signal`, and kill it if it does not."""
    if stop_signal != signal.SIGKILL:
        thaw_tree(root)
        send(root, stop_signal)
        with suppress(TimeoutError):
            wait_until(lambda: not is_alive(root), f"process {root} to exit", timeout=5)
            return
    kill_tree(root)


def is_alive(pid: int) -> bool:
    return pid in _living()


def is_stopped(pid: int) -> bool:
    return any(int(row[0]) == pid and row[1].startswith("T") for row in _table())


def send(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)


def _living() -> dict[int, int]:
    """Map each process, zombies aside, to its parent."""
    return {int(row[0]): int(row[2]) for row in _table() if not row[1].startswith("Z")}


def _table() -> list[list[str]]:
    """Each process's id, state and parent."""
    if not Path("/proc/self/stat").exists():
        listing = subprocess.check_output(["ps", "-Ao", "pid=,state=,ppid="], text=True)
        rows = [line.split() for line in listing.splitlines()]
    else:
        rows = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
                rows.append([pid, *stat.rpartition(")")[2].split()[:2]])
    return [row for row in rows if row[2:]]
