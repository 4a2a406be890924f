"""Servers that one test process shares among its tests, started when first needed."""

from contextlib import ExitStack
from functools import cached_property

from django.core.management import call_command
from django.db import connections

import lab
from django_dlock.core.settings import _forget_backends

SQLITE = "django.db.backends.sqlite3"


def set_database(alias, entry):
    """Point a DATABASES alias elsewhere, or with None remove it, for this thread and new ones."""
    for connection in connections.all(initialized_only=True):
        if connection.alias == alias:
            connection.close()
            del connections[alias]
    if entry is None:
        connections.settings.pop(alias, None)
    else:
        filled = connections.configure_settings({"default": dict(entry)})["default"]
        connections.settings[alias] = filled
    if (
        alias == "default"
    ):  # A thread in the background may just have made a backend for the old one.
        _forget_backends("DATABASES")


def migrated(entry):
    set_database("migrating", entry)
    try:
        call_command("migrate", database="migrating", run_syncdb=True, verbosity=0)
    finally:
        set_database("migrating", None)
    return entry


class Servers(ExitStack):
    def __init__(self, directory, durable=False):
        super().__init__()
        self._durable = durable
        self.directory = directory
        self._databases = {}

    @cached_property
    def postgres(self):
        return self.enter_context(lab.Postgres(durable=self._durable))

    @cached_property
    def pgbouncer(self):
        return self.enter_context(lab.PgBouncer(self.postgres))

    @cached_property
    def mariadb(self):
        return self.enter_context(lab.MariaDB(durable=self._durable))

    @cached_property
    def redis(self):
        return self.enter_context(lab.Redis())

    @cached_property
    def second_redis(self):
        return self.enter_context(lab.Redis())

    @cached_property
    def rabbitmq(self):
        return self.enter_context(lab.RabbitMQ())

    @cached_property
    def sentinel(self):
        return self.enter_context(lab.SentinelGroup())

    @cached_property
    def cluster(self):
        return self.enter_context(lab.Cluster())

    def database(self, vendor, name="app"):
        """A DATABASES entry with every table in it."""
        if (vendor, name) not in self._databases:
            if vendor == "sqlite":
                entry = {"ENGINE": SQLITE, "NAME": str(self.directory / f"{name}.sqlite3")}
            else:
                entry = getattr(self, vendor).database(name)
            self._databases[vendor, name] = migrated(entry)
        return dict(self._databases[vendor, name])
