"""Each way to deploy the lock, and what can befall its servers.

A fault is a generator: it does its harm, yields wherever time should pass, and then repairs it.
"""

import time
from contextlib import ExitStack, suppress
from zlib import crc32

from redis import RedisError

import lab
from django_dlock.backends.redis.backend import SHARDS
from django_dlock.core.settings import DATABASE, QUORUM, REDIS
from tests.faults.checker import TTL
from tests.faults.client import NAMES
from tests.faults.operations import (
    Migration,
    ask,
    disconnect_replicas,
    follow,
    force_failover,
    promote,
    reconnect_replicas,
    until_promoted,
)
from tests.support.marks import count_stored
from tests.support.servers import migrated
from tests.support.stores import redis_alias, sentinel_cache

ROWS = {"BACKEND": DATABASE, "OPTIONS": {"database": "locks"}}


def key_of(name):
    return f"dlock:{crc32(name.encode()) % SHARDS}"


def crash(server):
    server.kill()
    yield
    server.start()


def freeze(server):
    server.freeze()
    yield
    server.thaw()


def flush(server):
    ask(server, "FLUSHALL")
    yield


def restart_empty(server):
    server.restart_empty()
    yield


def restart_from_snapshot(server):
    ask(server, "SAVE")
    yield
    yield from crash(server)


def after_disconnecting_replicas(primary, fault):
    disconnect_replicas(primary)
    time.sleep(1)  # A write waits so long for a replica that has left.
    yield
    yield from fault
    reconnect_replicas(primary)


def forgetting(server):
    return {"flushed": flush(server), "restarted empty": restart_empty(server)}


def count_keys(server):
    with server.client() as client:
        return count_stored(client)


def count_rows(server):
    with server.connect("locks") as connection:
        return connection.execute("SELECT count(*) FROM django_dlock_lock").fetchone()[0]


class Topology(ExitStack):
    caches = {}
    guarding = True
    #: The server and the DATABASES entry of the lock table, if it has one.
    postgres = rows = None

    def start_postgres(self):
        self.postgres = self.enter_context(lab.Postgres(durable=False))
        self.rows = migrated(self.postgres.database("locks"))

    def connect(self, links):
        """Give a client a proxy to each server, by the port that it stands for."""
        for server in self.servers:
            links[server.port] = self.enter_context(lab.Proxy(server.port))

    def faults(self, chance):
        server = chance.choice(self.servers)
        faults = {"server killed": crash(server), "server frozen": freeze(server)}
        if redises := [each for each in self.servers if each is not self.postgres]:
            server = chance.choice(redises)
            faults |= {**forgetting(server), "old snapshot": restart_from_snapshot(server)}
        return faults

    def stored(self):
        return sum((count_rows if s is self.postgres else count_keys)(s) for s in self.servers)


class Database(Topology):
    def start(self):
        self.start_postgres()
        self.servers = [self.postgres]
        self.dlock = {"default": ROWS}


class Standby(Topology):
    """One address that moves to an asynchronous standby."""

    def start(self):
        self.start_postgres()
        self.servers = [self.postgres]
        self.dlock = {"default": ROWS}
        self._links = []

    def connect(self, links):
        super().connect(links)
        self._links += links.values()

    def faults(self, chance):
        return {**super().faults(chance), "stale standby promoted": self._fail_over()}

    def _fail_over(self):
        with lab.Proxy(self.postgres.port) as replication:
            standby = self.enter_context(lab.Postgres(durable=False, standby_of=replication.port))
        yield
        self.postgres.close()
        standby.promote()
        self.postgres, self.servers = standby, [standby]
        for proxy in self._links:
            proxy.target_port = standby.port


class Single(Topology):
    def start(self):
        self.servers = [self.enter_context(lab.Redis())]
        self.dlock = {"default": redis_alias(self.servers[0].url())}


class Quorum(Topology):
    def start(self):
        self.start_postgres()
        one, two = self.enter_context(lab.Redis()), self.enter_context(lab.Redis())
        self.servers = [one, two, self.postgres]
        self.dlock = {
            "default": {
                "BACKEND": QUORUM,
                "OPTIONS": {"members": ["one", "two", "rows"]},
                "TTL": TTL,
            },
            "one": redis_alias(one.url()),
            "two": redis_alias(two.url()),
            "rows": ROWS,
        }


class Replicated(Topology):
    """One address that moves to the replica, as at a managed service."""

    def start(self):
        self.primary = self.enter_context(lab.Redis())
        self.replication = self.enter_context(lab.Proxy(self.primary.port))
        self.replica = self.enter_context(lab.Redis(replica_of=self.replication))
        self.servers = [self.primary]
        self.dlock = {"default": redis_alias(self.primary.url())}
        self._links = []

    def connect(self, links):
        super().connect(links)
        self._links += links.values()

    def faults(self, chance):
        return {
            "primary killed": self._fail_over(self.replication.blackhole),
            "stale replica promoted": self._fail_over(self._disconnect),
            "primary frozen": freeze(self.primary),
            "replica killed": self._crash_replica(),
            "replica frozen": freeze(self.replica),
            **{kind: self._then_follow(each) for kind, each in forgetting(self.primary).items()},
        }

    def stored(self):
        return count_keys(self.primary)

    def _crash_replica(self):
        yield from crash(self.replica)
        follow(self.replica, self.replication.port)

    def _then_follow(self, fault):
        yield from fault
        promote(self.primary)  # Its own configuration may make it a replica.
        follow(self.replica, self.replication.port)

    def _disconnect(self):
        self.replication.cut()
        time.sleep(1)  # A write waits so long for a replica that has left.

    def _fail_over(self, hold_back):
        """The replica lags first, so the primary dies with writes that only it has."""
        hold_back()
        yield
        self.primary.kill()
        self.replication.cut()
        self.primary, self.replica = self.replica, self.primary
        promote(self.primary)
        for proxy in (*self._links, self.replication):
            proxy.target_port = self.primary.port
        self.replication.heal()
        self.replica.start()
        follow(self.replica, self.replication.port)


class Sentinel(Topology):
    down_after = 2

    def start(self):
        self.group = self.enter_context(lab.SentinelGroup(down_after=self.down_after))
        self.servers = [*self.group.nodes, *self.group.sentinels]
        self.caches = {"locks": {**sentinel_cache(self.group), "LOCATION": self.group.url()}}
        self.dlock = {"default": {"BACKEND": REDIS, "OPTIONS": {"cache": "locks"}}}

    def faults(self, chance):
        group = self.group
        primary, [replica] = group.primary, group.replicas
        faults = {
            "primary killed": self._depose(crash),
            "primary frozen": self._depose(freeze),
            "failover forced": self._force(),
            "replica killed": crash(replica),
            "replica frozen": freeze(replica),
            "sentinel killed": crash(chance.choice(group.sentinels)),
            "stale replica promoted": after_disconnecting_replicas(primary, self._force()),
            **forgetting(primary),
        }
        return {kind: self._then_rejoin(fault) for kind, fault in faults.items()}

    def stored(self):
        return count_keys(self.group.primary)

    def _then_rejoin(self, fault):
        yield from fault
        with suppress(RedisError):  # A Sentinel drops the clients of a node that it reconfigures.
            self.group.start()
        self.group.start()

    def _depose(self, harm):
        old = self.group.primary
        for _ in harm(old):
            self.group.wait_for_new_primary(old)
        yield  # Meanwhile the old primary is back, and takes writes.

    def _force(self):
        force_failover(self.group)
        yield


class HastySentinel(Sentinel):
    """Sentinels first ping a new primary after a second, so these may elect the old one again."""

    down_after = 1


class Cluster(Topology):
    def start(self):
        self.cluster = self.enter_context(lab.Cluster(replicas=1, node_timeout=1.5))
        self.servers = self.cluster.nodes
        self.dlock = {"default": redis_alias(self.servers[0].url(), cluster=True)}

    def faults(self, chance):
        key = key_of(chance.choice(NAMES))
        primary = self.cluster.primary_for(key)
        [replica] = self.cluster.replicas_of(primary)
        faults = {
            "primary killed": self._depose(crash(primary), replica),
            "primary frozen": self._depose(freeze(primary), replica),
            "failover forced": self._force(replica),
            "replica killed": crash(replica),
            "replica frozen": freeze(replica),
            "slot moved": self._move(key),
            "stale replica promoted": after_disconnecting_replicas(
                primary, self._depose(crash(primary), replica)
            ),
            **forgetting(primary),
        }
        return {kind: self._then_settle(fault) for kind, fault in faults.items()}

    def stored(self):
        return sum(map(count_keys, self.cluster.primaries))

    def _then_settle(self, fault):
        yield from fault
        lab.wait_until(lambda: len(self.cluster.primaries) == 3, "the old primary to step down")
        self.cluster.wait_until_healthy()

    def _depose(self, fault, replica):
        for _ in fault:
            until_promoted(replica)
            yield

    def _force(self, replica):
        ask(replica, "CLUSTER", "FAILOVER")
        until_promoted(replica)
        yield

    def _move(self, key):
        migration = Migration(self.cluster, key)
        yield
        migration.move_key()
        yield
        migration.finish()


TOPOLOGIES = {
    "sentinel": Sentinel,
    "hasty": HastySentinel,
    "cluster": Cluster,
    "quorum": Quorum,
    "replica": Replicated,
    "database": Database,
    "standby": Standby,
    "redis": Single,
}
