"""Each way for a store to forget. What is granted after `fall_behind()` is lost in `forget()`."""

from django.db import connections

import lab
from django_dlock.core.settings import REDIS
from tests.faults.operations import (
    ask,
    disconnect_replicas,
    force_failover,
    promote,
    until_promoted,
)
from tests.faults.topologies import ROWS, key_of
from tests.support.marks import as_if_long_in_use
from tests.support.sentinels import QuickGroup
from tests.support.servers import migrated
from tests.support.stores import redis_alias, sentinel_cache


class Site:
    """This process reaches the store through `link`. Another can go through `far_link`."""

    def __init__(self, stack, use):
        self.stack = stack
        self.server = self.start()
        self.link, self.far_link = (stack.enter_context(lab.Proxy(self.server.port)) for _ in "ab")
        self.use(use)

    def start(self):
        server = self.stack.enter_context(lab.Redis())
        as_if_long_in_use(server.client())
        return server

    def use(self, use):
        use(default=redis_alias(f"redis://127.0.0.1:{self.link.port}"))

    def far(self):
        """A child's settings."""
        return {"DLOCK": {"default": redis_alias(f"redis://127.0.0.1:{self.far_link.port}")}}

    def fall_behind(self):
        pass

    def move_to(self, server):
        self.server = server
        self.link.target_port = self.far_link.target_port = server.port


class Flush(Site):
    def forget(self):
        ask(self.server, "FLUSHDB")


class Restart(Site):
    def forget(self):
        self.server.restart_empty()


class Snapshot(Site):
    def fall_behind(self):
        ask(self.server, "SAVE")

    def forget(self):
        self.server.kill()
        self.server.start()


class Eviction(Site):
    def forget(self):
        with self.server.client() as client:
            client.config_set("maxmemory-policy", "allkeys-lru")
            client.config_set("maxmemory", 1)
            lab.wait_until(lambda: client.info("stats")["evicted_keys"] >= 32, "the eviction")
            client.config_set("maxmemory", 0)


class StaleReplica(Site):
    def fall_behind(self):
        self.replica = self.stack.enter_context(lab.Redis(replica_of=self.server))
        disconnect_replicas(self.server)

    def forget(self):
        self.server.kill()
        promote(self.replica)
        self.move_to(self.replica)


class HungPrimary(StaleReplica):
    """Its host is gone, so calls to it are not refused but never answered."""

    def forget(self):
        self.server.freeze()
        promote(self.replica)
        self.move_to(self.replica)


class Standby(Site):
    def start(self):
        server = self.stack.enter_context(lab.Postgres(durable=False))
        self.entry = migrated(server.database("locks"))
        return server

    def use(self, use):
        use(databases={"locks": {**self.entry, "PORT": self.port()}}, default=ROWS)

    def far(self):
        locks = {**self.entry, "PORT": self.far_link.port}
        return {"DATABASES": {**connections.settings, "locks": locks}}

    def port(self):
        return self.link.port

    def fall_behind(self):
        with lab.Proxy(self.server.port) as replication:
            standby = lab.Postgres(durable=False, standby_of=replication.port)
            self.standby = self.stack.enter_context(standby)

    def forget(self):
        self.server.kill()
        self.standby.promote()
        self.move_to(self.standby)


class PooledStandby(Standby):
    """Our connections to the pooler outlive the failover."""

    def port(self):
        return self.stack.enter_context(lab.PgBouncer(self.link)).port


class Sentinel:
    def __init__(self, stack, use):
        self.group = stack.enter_context(QuickGroup())
        cache = sentinel_cache(self.group)
        as_if_long_in_use(self.group.client(1))
        use({"locks": cache}, default={"BACKEND": REDIS, "OPTIONS": {"cache": "locks"}})

    def fall_behind(self):
        disconnect_replicas(self.group.primary)

    def forget(self):
        force_failover(self.group)  # The old primary goes on taking writes.


class SentinelRestart(Sentinel):
    def fall_behind(self):
        pass

    def forget(self):
        self.group.primary.restart_empty()


class Cluster:
    """It is the shard of the name "a" that forgets."""

    def __init__(self, stack, use):
        self.cluster = stack.enter_context(lab.Cluster(replicas=1, node_timeout=1.5))
        for primary in self.cluster.primaries:
            as_if_long_in_use(primary.client())
        self.primary = self.cluster.primary_for(key_of("a"))
        [self.replica] = self.cluster.replicas_of(self.primary)
        use(default=redis_alias(self.replica.url(), cluster=True))

    def fall_behind(self):
        disconnect_replicas(self.primary)

    def forget(self):
        self.primary.kill()
        until_promoted(self.replica)
        self.cluster.start()


class ShardRestart(Cluster):
    def fall_behind(self):
        ask(self.replica, "CONFIG", "SET", "cluster-replica-no-failover", "yes")

    def forget(self):
        self.primary.restart_empty()
        self.cluster.start()
