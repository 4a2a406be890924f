"""The shop's Celery worker, as a throwaway server."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from lab import Server
from lab.web import REPOSITORY


class CeleryWorker(Server):
    def __init__(self, processes: int = 2, env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._processes = processes
        self._env = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "example_project.settings",
            **(env or {}),
        }

    def _process_options(self) -> dict[str, Any]:
        return {"cwd": REPOSITORY, "env": self._env}

    def _command(self) -> list[str]:
        return [
            *(sys.executable, "-m", "celery", "--app=example_project.celery_app", "worker"),
            *(f"--concurrency={self._processes}", "--loglevel=INFO"),
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
        ]

    def _is_ready(self) -> bool:
        return " ready." in self.output()
