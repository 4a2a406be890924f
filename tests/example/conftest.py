"""The example has settings of its own, so its tests run it in other processes, as a user would."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest

from lab import MissingServer
from lab.web import REPOSITORY

MANAGE = "example_project/manage.py"


@pytest.fixture
def start():
    """Start a server for the length of the test, or skip the test if it is not installed."""
    with ExitStack() as stack:

        def start(kind, *args, **kwargs):
            try:
                return stack.enter_context(kind(*args, **kwargs))
            except MissingServer as missing:
                pytest.skip(str(missing))

        yield start


@pytest.fixture(autouse=True)
def _own_shop(monkeypatch, tmp_path):
    for name in ("SHOP_DATABASE", "SHOP_LOCKS", "SHOP_BROKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SHOP_HOME", str(tmp_path))


def run_program(program, *arguments, fails=False, **env):
    result = subprocess.run(
        [sys.executable, *program, *arguments],
        cwd=REPOSITORY,
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if not fails and result.returncode and "is not installed" in result.stdout:
        pytest.skip(result.stdout)
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def run_sale(program, results, arguments, **env):
    """Return what it printed, and its results."""
    printed = run_program(program, *arguments.split(), "--json", results, **env)
    return printed, json.loads(results.read_text())


@pytest.fixture
def manage():
    return partial(run_program, [MANAGE])


@pytest.fixture
def flash_sale(tmp_path):
    return partial(run_sale, [MANAGE, "flash_sale"], tmp_path / "results.json")


@pytest.fixture
def compare(tmp_path):
    return partial(run_sale, ["-m", "benchmarks.ladder"], tmp_path / "results.json")
