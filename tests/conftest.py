"""The suite starts its own databases, because other processes have to share them."""

import os
import socket
from contextlib import ExitStack

import pytest
from django.apps import apps
from django.conf import settings as django_settings
from django.core.management.color import no_style
from django.db import connections
from django.test import override_settings

from django_dlock import distributed_lock
from django_dlock.backends import locmem
from django_dlock.core.settings import MEMORY
from django_dlock.history.recorder import recorder
from lab import MissingServer, Proxy
from tests.support import stores
from tests.support.children import Child
from tests.support.looking import until_settled
from tests.support.servers import Servers, set_database


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing server skips the test and says what to install. In CI nothing may be skipped."""
    if call.excinfo and call.excinfo.errisinstance(MissingServer):
        skipped = pytest.skip.Exception(str(call.excinfo.value))
        call.excinfo = pytest.ExceptionInfo.from_exc_info((type(skipped), skipped, call.excinfo.tb))
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def _allow_databases(django_db_blocker):
    with django_db_blocker.unblock():
        yield


@pytest.fixture(autouse=True)
def _empty_memory_stores():
    """They last as long as the process, and a test uses one without asking for it."""
    for store in list(locmem._stores().values()):
        store.records.clear()


@pytest.fixture(autouse=True)
def _own_incidents():
    """Or they would be written during the next test, to whichever database it has set up."""
    yield
    with recorder()._writing:
        recorder()._pending.clear()


@pytest.fixture(scope="session")
def servers(tmp_path_factory, _allow_databases):
    with Servers(tmp_path_factory.mktemp("databases")) as servers:
        yield servers


@pytest.fixture
def stack():
    """Ends what a test has started: `stack.enter_context(Redis())`."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def use_store(stack):
    def use_store(store):
        for alias, entry in store.databases.items():
            set_database(alias, entry)
            stack.callback(set_database, alias, None)
        caches = {**django_settings.CACHES, **store.caches}
        stack.enter_context(override_settings(DLOCK=store.dlock, CACHES=caches))
        store.wipe()
        return store

    return use_store


def _store_fixture(kinds):
    @pytest.fixture(params=kinds)
    def fixture(request, servers, use_store):
        yield use_store(stores.make_store(request.param, servers))
        if request.param == "quorum":
            until_settled()  # Or a late bid lands in the next test.

    return fixture


#: Each runs the test once for each of its kinds of store, as the "default" alias.
store = _store_fixture(stores.ALL)
shared_store = _store_fixture(stores.SHARED)
main_store = _store_fixture(stores.MAIN)
sql_store = _store_fixture(stores.SQL)
redis_store = _store_fixture(["redis"])
memory_store = _store_fixture(["memory"])


@pytest.fixture(params=stores.REMOTE)
def link(request, servers, use_store, stack):
    """A proxy between this process and its store. `link.direct` is settings that bypass it."""
    direct = stores.make_store(request.param, servers)
    proxy = stack.enter_context(Proxy(direct.server.port))
    proxy.store = use_store(stores.make_store(request.param, servers, proxy.port))
    proxy.direct = {
        "DLOCK": direct.dlock,
        "DATABASES": {**connections.settings, **direct.databases},
    }
    return proxy


@pytest.fixture
def use_database(servers, stack):
    """Make an empty database of a vendor the project's own, or give it another alias."""

    def use_database(vendor, alias="default", **overrides):
        before = connections.settings.get(alias)
        set_database(alias, {**servers.database(vendor, f"app_{alias}"), **overrides})
        stack.callback(set_database, alias, before)
        connection = connections[alias]
        kept = ("auth_permission", "django_content_type")
        tables = [model._meta.db_table for model in apps.get_models(include_auto_created=True)]
        flush = connection.ops.sql_flush(no_style(), sorted(set(tables) - set(kept)))
        connection.ops.execute_sql_flush(flush)
        apps.get_model("contenttypes.ContentType").objects.clear_cache()
        return connection

    return use_database


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def database(request, use_database):
    """Runs the test with the project's data on each vendor."""
    return use_database(request.param)


@pytest.fixture
def sqlite(use_database):
    return use_database("sqlite")


@pytest.fixture
def child(stack):
    def child(function, *args, **settings):
        process = Child(function, *args, **settings)
        stack.callback(process.close)
        return process

    return child


@pytest.fixture
def aliases(stack):
    """Set DLOCK for the test."""
    return lambda **dlock: stack.enter_context(override_settings(DLOCK=dlock))


@pytest.fixture
def dead_alias(stack):
    """The settings of a Redis that refuses connections: its port is ours, and nothing listens."""
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    return stores.redis_alias(f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}/1")


@pytest.fixture
def memory():
    return {"BACKEND": MEMORY}


@pytest.fixture
def take(stack):
    """Acquire a lock until the test ends."""

    def take(key, **terms):
        lease = distributed_lock(key, on_lost="log", wait=0, **terms).acquire()
        stack.callback(lease.release)
        return lease

    return take
