"""A production web server with several worker processes."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from .processes import is_alive
from .server import MissingServer, Server

REPOSITORY = Path(__file__).resolve().parents[1]

# uvicorn logs this line once a worker has loaded the application; gunicorn is told to.
_WORKER_STARTED = re.compile(r"Started server process \[(\d+)\]")
_GUNICORN_CONFIG = """
control_socket_disable = True  # Its default path is shared by all of a user's servers.

def post_worker_init(worker):
    worker.log.info("Started server process [%d]", worker.pid)
"""


class WebServer(Server):
    """`WebServer("project.wsgi:application", env={...})`; further arguments go to the server.

    `env` is added to our own environment, and `app` is imported from `cwd`. Starting returns once
    every worker has loaded it. Workers that die are replaced; frozen ones are left alone.
    """

    def __init__(
        self,
        app: str,
        *arguments: str,
        server: Literal["gunicorn", "uvicorn"] = "gunicorn",
        workers: int = 4,
        threads: int = 1,
        env: Mapping[str, str] | None = None,
        cwd: Path = REPOSITORY,
    ) -> None:
        if importlib.util.find_spec(server) is None:
            raise MissingServer(f"{server} is not installed: pip install {server}")
        super().__init__()
        self._app = app
        self._arguments = arguments
        self._server = server
        self._workers = workers
        self._threads = threads
        self._options = {"cwd": cwd, "env": {**os.environ, **(env or {})}}

    def url(self, path: str = "") -> str:
        return f"http://{self.host}:{self.port}{path}"

    def worker_pids(self) -> list[int]:
        return [pid for pid in map(int, _WORKER_STARTED.findall(self.output())) if is_alive(pid)]

    def _process_options(self) -> dict[str, Any]:
        return self._options

    def _prepare(self) -> None:
        (self.directory / "gunicorn.conf.py").write_text(_GUNICORN_CONFIG)

    def _command(self) -> list[str]:
        if self._server == "gunicorn":
            options = [
                f"--config={self.directory / 'gunicorn.conf.py'}",
                f"--bind={self.host}:{self.port}",
                f"--threads={self._threads}",
                "--timeout=600",
                "--keep-alive=600",  # Or it may close a connection just as a client reuses it.
            ]
        else:
            options = [
                f"--host={self.host}",
                f"--port={self.port}",
                "--lifespan=off",
                "--no-access-log",
                "--timeout-worker-healthcheck=600",
            ]
        options += [f"--workers={self._workers}", *self._arguments]
        return [sys.executable, "-m", self._server, *options, self._app]

    def _is_ready(self) -> bool:
        output = self.output()
        listening = "Listening at" in output or "Uvicorn running on" in output
        return listening and len(_WORKER_STARTED.findall(output)) >= self._workers
