"""Django's own tests of transactions and backends pass with each of them inside a lock."""

import json
import os
import re
import subprocess
import sys
import tarfile

import django
import pytest

from tests.support.docs import ROOT
from tests.support.servers import SQLITE

SUITES = ("transactions", "transaction_hooks", "backends", "select_for_update", "bulk_create")
SETTINGS = {"INSTALLED_APPS": [], "USE_TZ": False}
if django.VERSION < (6, 0):
    SETTINGS["DEFAULT_AUTO_FIELD"] = "django.db.models.AutoField"


@pytest.fixture(scope="module")
def djangos_tests(tmp_path_factory):
    """They come only with the source distribution, which is kept in pytest's cache directory."""
    archive = ROOT / ".pytest_cache" / f"django-{django.__version__}.tar.gz"
    if not archive.exists():
        options = "--quiet", "--no-deps", "--no-binary=Django", "--dest", archive.parent
        wanted = f"Django=={django.__version__}"
        subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=True)
    directory = tmp_path_factory.mktemp("django")
    with tarfile.open(archive) as source:
        tests = (each for each in source if each.name.split("/")[1:2] == ["tests"])
        source.extractall(directory, tests, filter="data")
    return next(directory.iterdir()) / "tests"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("vendor", ["sqlite", "postgres", "mariadb"])
def test_they_pass_inside_a_lock(djangos_tests, servers, vendor):
    databases = {
        alias: {"ENGINE": SQLITE}
        if vendor == "sqlite"
        else getattr(servers, vendor).database(f"django_{alias}")
        for alias in ("default", "other")
    }

    def run(labels, **settings):
        """Return the output, and the tests that failed."""
        chosen = {**SETTINGS, "DATABASES": databases, **settings}
        result = subprocess.run(
            [sys.executable, djangos_tests / "runtests.py", "--parallel=1", *labels],
            env={
                **os.environ,
                "PYTHONPATH": str(ROOT),
                "DJANGO_SETTINGS_MODULE": "tests.settings",
                "DLOCK_TEST_SETTINGS": json.dumps(chosen),
            },
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        output = result.stdout + result.stderr
        return output, sorted(re.findall(r"^(?:FAIL|ERROR): \w+ \((\S+)\)", output, re.MULTILINE))

    output, failed = run(SUITES, TEST_RUNNER="tests.db.djangos_runner.Runner")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) > 400
    assert int(re.search(r"(\d+) guarded commits", output)[1]) > 100
    # A few need mysqlclient, or a server that is set up otherwise. They fail without us too.
    assert len(failed) < 10, output
    assert failed == (run(set(failed))[1] if failed else []), output
