"""`dlock run migrate` in several containers, on a database with no tables."""

import os
import subprocess
import sys
import uuid

import pytest

from lab.web import REPOSITORY
from tests.support.children import environment
from tests.support.servers import SQLITE

DEPLOY = "manage.py dlock run migrate -- manage.py migrate"
MANAGE = "from django.core.management import execute_from_command_line as main; main()"


@pytest.fixture
def start(tmp_path, stack):
    (tmp_path / "manage.py").write_text(MANAGE)

    def start(database):
        settings = environment(DATABASES={"default": database}, DLOCK=None)
        process = subprocess.Popen(
            [sys.executable, *DEPLOY.split()],
            cwd=tmp_path,
            env={**os.environ, **settings, "PYTHONPATH": str(REPOSITORY)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.callback(stack.enter_context(process).kill)
        return process

    return start


@pytest.mark.parametrize("vendor", ["sqlite", "postgres", "pgbouncer", "mariadb"])
def test_three_containers_migrate_in_turn(start, servers, tmp_path, vendor):
    if vendor == "sqlite":
        database = {"ENGINE": SQLITE, "NAME": str(tmp_path / "new.sqlite3")}
    else:
        database = getattr(servers, vendor).database(f"new_{uuid.uuid4().hex}")
    containers = [start(database) for _ in range(3)]
    said = [each.communicate(timeout=100)[0] for each in containers]
    assert [each.returncode for each in containers] == [0, 0, 0], said
    assert sorted("Applying auth.0001" in each for each in said) == [False, False, True]


def test_a_database_that_is_down_is_unavailable(start, servers, dead_alias):
    port = dead_alias["OPTIONS"]["url"].rpartition(":")[2].partition("/")[0]
    container = start({**servers.database("postgres"), "PORT": port})
    said, _ = container.communicate(timeout=100)
    assert (container.returncode, "Traceback" in said) == (69, False), said
