"""A project's test run leaves the real database, and other processes' locks, alone."""

import os
import subprocess
import sys

import pytest

from django_dlock import distributed_lock, held_locks
from django_dlock.testing import clear_locks
from lab.web import REPOSITORY
from tests.support.children import environment
from tests.support.locks import hold

PROJECTS_TESTS = """
import unittest

import pytest
from django import test
from django_dlock import LockBusy, distributed_lock, held_locks
from django_dlock.testing import clear_locks, held_by_other

def use_locks():
    with distributed_lock("live", wait=0, min_hold=60):
        assert [info.name for info in held_locks()] == ["live"]
    clear_locks()
    with held_by_other("live"), pytest.raises(LockBusy):
        distributed_lock("live", wait=0).acquire()

class Simple(test.SimpleTestCase):
    def test(self):
        use_locks()

class Plain(unittest.TestCase):
    def test(self):
        use_locks()

class Ordinary(test.TestCase):
    def test(self):
        from django_dlock.models import Lock
        use_locks()
        with distributed_lock("live"):
            assert Lock._base_manager.raw("SELECT * FROM django_dlock_lock")[0].name == "live"

def test_unmarked():
    use_locks()

@pytest.fixture
def busy():
    with held_by_other("busy"):
        yield

def test_a_fixture_that_comes_before_the_database(busy, db):
    with pytest.raises(LockBusy):
        distributed_lock("busy", wait=0).acquire()
"""


@pytest.mark.parametrize(
    "command",
    [
        "django test test_shop.Simple",
        "django test test_shop.Plain",
        "django test test_shop",
        "pytest test_shop.py::test_unmarked",
        "pytest test_shop.py -k fixture",
        "pytest test_shop.py",
    ],
)
def test_a_test_run_keeps_out_of_the_real_database(command, use_database, aliases, take, tmp_path):
    use_database("postgres")
    aliases()
    live = take("live")
    (tmp_path / "test_shop.py").write_text(PROJECTS_TESTS)
    variables = {**os.environ, **environment(), "PYTHONPATH": str(REPOSITORY)}
    run = [sys.executable, "-m", *command.split()]
    result = subprocess.run(run, cwd=tmp_path, env=variables, capture_output=True, check=False)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    assert [info.fence for info in held_locks()] == [live.fence]


def test_clear_locks_frees_only_what_this_process_took(main_store, child):
    other = child(hold, "theirs", {})
    other.receive()
    distributed_lock("ours").acquire().detach(60)
    clear_locks()
    assert [info.name for info in held_locks()] == ["theirs"]
