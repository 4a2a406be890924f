"""Every kind of lock store, with ways to look into it and to wreck it from outside."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from django_dlock.backends import locmem
from django_dlock.backends.database.sqlite import lock_file
from django_dlock.core.settings import DATABASE, MEMORY, QUORUM, REDIS
from lab import MariaDB
from tests.support.marks import as_if_long_in_use, count_stored

TABLES = ["django_dlock_lock", "django_dlock_entry"]
SQL = ["sqlite", "postgres", "mariadb", "pgbouncer"]
#: What processes can share.
SHARED = [*SQL, "redis", "sentinel", "cluster", "quorum"]
ALL = ["memory", *SHARED]
#: One of each backend, for what does not depend on the server.
MAIN = ["redis", "postgres"]
#: Those with a single server that a proxy can stand in front of.
REMOTE = ["postgres", "mariadb", "redis"]


@dataclass
class Store:
    kind: str
    #: The settings that select it.
    dlock: dict
    caches: dict = field(default_factory=dict)
    databases: dict = field(default_factory=dict)
    server: object = None
    #: Functions that each run one SQL statement, and Redis clients.
    tables: list = field(default_factory=list)
    clients: list = field(default_factory=list)

    def size(self):
        """How many records and keys are stored."""
        rows = sum(
            run(f"SELECT count(*) FROM {each}")[0][0] for run in self.tables for each in TABLES
        )
        return rows + sum(map(count_stored, self.clients)) + len(self._in_memory())

    def wipe(self):
        for run in self.tables:
            for table in TABLES:
                run(f"DELETE FROM {table}")
        for client in self.clients:
            client.flushdb()
            as_if_long_in_use(client)
        self._in_memory().clear()

    def _in_memory(self):
        store = locmem._stores().get("default") if self.kind == "memory" else None
        return store.records if store else {}


def redis_alias(url, **options):
    return {"BACKEND": REDIS, "OPTIONS": {"url": url, **options}}


def sentinel_cache(group):
    return {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": group.url(1),
        "OPTIONS": {
            "CLIENT_CLASS": "django_redis.client.SentinelClient",
            "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
            "SENTINELS": group.addresses,
        },
    }


def make_store(kind, servers, port=None):
    """`port` replaces the server's own, to put a proxy in between."""
    if kind == "memory":
        return Store(kind, {"default": {"BACKEND": MEMORY}})
    if kind in SQL:
        entry = servers.database(kind, "locks")
        server = None if kind == "sqlite" else getattr(servers, kind)
        dlock = {"default": {"BACKEND": DATABASE, "OPTIONS": {"database": "locks"}}}
        databases = {"locks": {**entry, "PORT": port} if port else entry}
        return Store(kind, dlock, {}, databases, server, [_sql_runner(server, entry)])
    if kind == "redis":
        server = servers.redis
        url = server.url(1).replace(str(server.port), str(port or server.port))
        return Store(kind, {"default": redis_alias(url)}, server=server, clients=[server.client(1)])
    if kind == "sentinel":
        group = servers.sentinel
        dlock = {"default": {"BACKEND": REDIS, "OPTIONS": {"cache": "locks"}}}
        caches = {"locks": sentinel_cache(group)}
        return Store(kind, dlock, caches, server=group, clients=[group.client(1)])
    if kind == "cluster":
        nodes = servers.cluster.nodes
        dlock = {"default": redis_alias(nodes[0].url(), cluster=True)}
        return Store(kind, dlock, server=servers.cluster, clients=[n.client() for n in nodes])
    assert kind == "quorum"
    rows, one, two = make_store("postgres", servers), servers.redis, servers.second_redis
    dlock = {
        "default": {"BACKEND": QUORUM, "OPTIONS": {"members": ["one", "two", "rows"]}},
        "one": redis_alias(one.url(1)),
        "two": redis_alias(two.url(1)),
        "rows": rows.dlock["default"],
    }
    return Store(kind, dlock, {}, rows.databases, None, rows.tables, [one.client(1), two.client(1)])


def _sql_runner(server, entry):
    def run(sql):
        if server:
            connection = server.connect(entry["NAME"])
        else:
            connection = sqlite3.connect(lock_file(entry["NAME"]), isolation_level=None)
        with closing(connection):
            cursor = connection.cursor()
            if isinstance(server, MariaDB) and sql.startswith("DELETE"):
                # Row by row, it could deadlock with a bidder. Closing unlocks the table.
                cursor.execute(f"LOCK TABLES {sql.split()[2]} WRITE")
            try:
                cursor.execute(sql)
            except sqlite3.OperationalError as error:
                if "no such table" not in str(error):  # The first lock makes it.
                    raise
                return [(0,)]
            return cursor.fetchall() if cursor.description else None

    return run
