"""A process of either release, which runs the functions of steps.py when it is told to."""

import os
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

from tests.support.children import PATIENCE, environment

REPOSITORY = Path(__file__).parents[2]


class Process:
    def __init__(self, package):
        """`package` is the directory that has its django_dlock."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("COVERAGE_PROCESS")}
        variables |= environment() | {"PYTHONPATH": f"{package}{os.pathsep}{REPOSITORY}"}
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "tests.released.steps", str(theirs.fileno())]
            self._process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
        assert Path(self.result()).parents[1] == package

    def start(self, step, *args, **kwargs):
        self._pipe.send((step.__name__, args, kwargs))

    def result(self):
        assert self._pipe.poll(PATIENCE), "The process says nothing."
        return self._pipe.recv()

    def __call__(self, step, *args, **kwargs):
        self.start(step, *args, **kwargs)
        return self.result()

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._pipe.close()
