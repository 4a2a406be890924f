"""The example has settings of its own, so its tests run it in other processes, as a user would."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from example_project.lab import MissingServer
from example_project.lab.web import REPOSITORY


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


@pytest.fixture
def manage():
    def manage(*arguments, fails=False, **env):
        result = subprocess.run(
            [sys.executable, REPOSITORY / "example_project" / "manage.py", *arguments],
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

    return manage


@pytest.fixture
def flash_sale(manage, tmp_path):
    """Run the command, and return what it printed and its results."""

    def flash_sale(arguments, **env):
        results = tmp_path / "results.json"
        printed = manage("flash_sale", *arguments.split(), "--json", results, **env)
        return printed, json.loads(results.read_text())

    return flash_sale
