"""Which databases a test has to leave alone.

Django and pytest-django keep a test from the databases that it has not asked for. Those may be the
real ones, and the lock's private connections would get past that guard.
"""

import sys
from types import SimpleNamespace
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate
from django.dispatch import receiver

#: The modules whose guards stand in for `ensure_connection` while a test runs.
GUARDS = ("django.test.testcases", "pytest_django.plugin")

#: The aliases that a test runner has pointed at a database of its own. Fixtures run outside the
#: guards, and have to find the same locks as their tests.
_test_databases: set[str] = set()


@receiver(post_migrate)
def _note_test_database(using: str, **_: Any) -> None:
    if _is_test_environment():  # A runner migrates each of its databases, even one that it kept.
        _test_databases.add(using)


def is_off_limits(database: str) -> bool:
    if database in _test_databases:
        return False
    guard = BaseDatabaseWrapper.ensure_connection
    if guard.__module__ in GUARDS:
        return _refuses(guard, database)
    # A plain unittest.TestCase has no guard, and no test database is made for it.
    return sys.argv[1:2] == ["test"] and _is_test_environment()


def _refuses(guard: Any, database: str) -> bool:
    try:
        guard(SimpleNamespace(alias=database, connection=None, ensure_connection=None))
    except Exception as error:  # Once past the guard, this dummy fails in other ways.
        return isinstance(error, AssertionError | RuntimeError)
    return False


def _is_test_environment() -> bool:
    utils = sys.modules.get("django.test.utils")
    return utils is not None and hasattr(utils._TestState, "saved_data")
