"""What every throwaway server has: a port, a directory, a log, and ways to fail."""

import importlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from . import processes
from .guardian import guardian
from .ports import HOST, PortClaim
from .waiting import wait_until


class MissingServer(Exception):
    """A program or its driver is not installed. The message says what to install."""


class ServerFailed(Exception):
    """A server did not come up. The message ends with its log."""


def find_program(name: str, package: str, also_in: Iterable[Path] = ()) -> str:
    directories = [*os.get_exec_path(), "/usr/sbin", *map(str, also_in)]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    raise MissingServer(f"{name} is not installed. On Debian or Ubuntu: apt install {package}")


def import_driver(module: str, requirement: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingServer(f"{module} is not installed: pip install '{requirement}'") from error


class Server(ABC):
    """One program. `with`, or `start()` and `close()`, bound its life."""

    host = HOST
    stop_signal = signal.SIGKILL
    unprivileged = False  # Run as "nobody" when we are root.

    def __init__(self) -> None:
        self._claim = PortClaim()
        self.port = self._claim.number
        self.directory = Path(tempfile.mkdtemp(prefix=f"dlock-{type(self).__name__.lower()}-"))
        self.log = self.directory / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._prepared = False
        self._frozen = False
        self._log_start = 0
        self._owner = os.getpid()
        guardian.watch(self.directory)

    @abstractmethod
    def _command(self) -> list[str]: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...

    def _prepare(self) -> None:  # noqa: B027
        """Write what the first start needs."""

    def _process_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"cwd": self.directory}
        if self.unprivileged and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            options.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])
        return options

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on port {self.port}>"

    @property
    def pid(self) -> int:
        if self._process is None:
            raise ServerFailed(f"{self} is not running.")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        """Start, or start again with the same port and files, and return once it serves."""
        if self.running:
            return self
        if not self._prepared:
            self._prepare()
            self._prepared = True
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self._command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._process_options(),
            )
        guardian.watch(self.directory, (self.pid, self.stop_signal))
        try:
            wait_until(lambda: not self.running or self._is_ready(), f"{self} to start")
        except TimeoutError as error:
            raise ServerFailed(f"{error}\n{self.output()[-4000:]}") from None
        if not self.running:
            raise ServerFailed(f"{self} exited while starting.\n{self.output()[-4000:]}")
        return self

    def output(self) -> str:
        """What the server has logged since its latest start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def kill(self) -> None:
        """Crash: no process of the server gets a chance to flush or say goodbye."""
        self._end(signal.SIGKILL)

    def freeze(self) -> None:
        """Hang: connections stay open and nothing answers."""
        processes.freeze_tree(self.pid)
        self._frozen = True

    def thaw(self) -> None:
        processes.thaw_tree(self.pid)
        self._frozen = False

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child is unwinding its parent's `with`.
            return
        self._end(self.stop_signal)
        shutil.rmtree(self.directory, ignore_errors=True)
        guardian.forget(self.directory)
        self._claim.release()

    def _end(self, stop_signal: int) -> None:
        if self._process is None:
            return
        if self.running:
            processes.end_tree(self.pid, stop_signal)
        self._process.wait()
        self._process, self._frozen = None, False
        guardian.watch(self.directory)

    def _run_tool(self, *command: str | Path) -> None:
        result = subprocess.run(
            command,
            input="",
            capture_output=True,
            text=True,
            check=False,
            **self._process_options(),
        )
        if result.returncode:
            raise ServerFailed(f"{command[0]} failed.\n{result.stdout}{result.stderr}")
