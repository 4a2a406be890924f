"""Real Celery workers, on a Redis broker."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from celery.backends.redis import RedisBackend
from django.db import connections
from django.test import override_settings

from lab import Server, wait_until
from tests.integrations.tasks import journal
from tests.integrations.tasks.app import RESEND_VARIABLE, SETTINGS_VARIABLE, app
from tests.support import children, stores
from tests.support.parking import empty_the_table
from tests.support.servers import set_database

POOLS = ["prefork", "threads", "gevent"]
BROKER, RESULTS, JOURNAL = 5, 6, 7


class PolledResults(RedisBackend):
    """For the sender. A subscribed result that is collected after Redis has gone hangs."""

    def on_task_call(self, producer, task_id): ...

    def add_pending_result(self, result, **options):
        return result


class Worker(Server):
    """A worker with this process's lock stores. `celery` overrides its Celery settings.

    `resend` is after how many seconds it takes a message for lost. `settings` are Django's.
    """

    # A worker that is killed is gone seconds sooner, but does not write its coverage.
    stop_signal = signal.SIGTERM if "COVERAGE_PROCESS_CONFIG" in os.environ else signal.SIGKILL

    def __init__(
        self,
        pool,
        concurrency=4,
        include="tests.integrations.tasks.jobs",
        log="WARNING",
        resend=None,
        settings=None,
        **celery,
    ):
        super().__init__()
        self._options = [f"--pool={pool}", f"--concurrency={concurrency}", f"--include={include}"]
        self._options += [f"--loglevel={log}", f"--hostname={self.port}@tests"]
        ours = {name: app.conf[name] for name in ("broker_url", "journal_url")}
        ours["result_backend"] = app.conf.result_backend.partition("+")[2]
        self._env = {**os.environ, **children.environment(**settings or {}), "C_FORCE_ROOT": "1"}
        self._env[SETTINGS_VARIABLE] = json.dumps({**ours, **celery})
        self._env[RESEND_VARIABLE] = str(resend or "")

    def shut_down(self):
        """As in a deploy: running tasks finish, and the others go back to the broker."""
        os.kill(self.pid, signal.SIGTERM)
        wait_until(lambda: not self.running, f"{self} to shut down")

    def until_logged(self, words):
        wait_until(lambda: words in self.output(), f"{self} to log {words!r}", journal.PATIENCE)

    def _process_options(self):
        return {"cwd": Path(__file__).resolve().parents[3], "env": self._env}

    def _command(self):
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        celery = [sys.executable, "-m", "celery", "--app=tests.integrations.tasks.app"]
        return [*celery, "worker", *self._options, *quiet]

    def _is_ready(self):
        return journal.client().lpop(f"ready:{self.port}@tests")


def restore_unacknowledged():
    """What the Redis broker does when the visibility timeout is over."""
    with app.connection() as connection:
        qos = connection.default_channel.qos
        for tag in connection.default_channel.client.hkeys(qos.unacked_key):
            qos.restore_by_tag(tag)


@contextmanager
def site(servers, kind, broker=None, **alias):
    """An empty broker, lock store and database, for this process and the workers that it starts."""
    app.conf.broker_url = broker or servers.redis.url(BROKER)
    app.conf.journal_url = servers.redis.url(JOURNAL)
    app.conf.result_backend = f"{__name__}:PolledResults+{servers.redis.url(RESULTS)}"
    servers.redis.client(BROKER).flushdb()
    store = stores.make_store(kind, servers)
    dlock = {**store.dlock, "default": {**store.dlock["default"], **alias}}
    databases = {**store.databases, "default": servers.database("postgres", "locks")}
    if kind in stores.SQL:
        databases, dlock["default"]["OPTIONS"] = {"default": store.databases["locks"]}, {}
    with ExitStack() as stack:
        for name, entry in databases.items():
            stack.callback(set_database, name, connections.settings.get(name))
            set_database(name, entry)
        stack.enter_context(override_settings(DLOCK=dlock))
        store.wipe()
        empty_the_table()
        yield store
