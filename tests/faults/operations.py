"""What an operator does to Redis servers."""

from contextlib import suppress

from redis import ResponseError

from lab import wait_until


def ask(server, *command):
    with server.client(decode_responses=True, protocol=2) as client:
        return client.execute_command(*command)


def is_primary(server):
    return server.info("replication").get("role") == "master"


def promote(replica):
    ask(replica, "REPLICAOF", "NO", "ONE")


def follow(replica, port):
    ask(replica, "REPLICAOF", replica.host, port)
    wait_until(replica.is_in_sync, f"{replica} to copy its primary")


def disconnect_replicas(primary):
    """They stay disconnected until it is given `+@all` again."""
    ask(primary, "ACL", "SETUSER", "default", "-psync", "-sync")
    ask(primary, "CLIENT", "KILL", "TYPE", "replica")


def reconnect_replicas(primary):
    ask(primary, "ACL", "SETUSER", "default", "+@all")


def until_promoted(replica):
    wait_until(lambda: is_primary(replica), f"{replica} to take over")


def force_failover(group):
    """Demote a primary that still runs. On a busy machine a Sentinel may give up, so insist."""
    old, leader = group.primary, next(each for each in group.sentinels if each.running)

    def promoted():
        with leader.client() as client:
            # Read first: a failover that ends before we insist would be followed by a second.
            busy = "failover_in_progress" in client.sentinel_master(group.service)["flags"]
        _host, port = ask(leader, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", group.service)
        if int(port) == old.port and not busy:
            with suppress(ResponseError):  # One is under way, or no replica is fit yet.
                ask(leader, "SENTINEL", "FAILOVER", group.service)
        return int(port) != old.port

    wait_until(promoted, "a replica to be promoted")
    return group.wait_for_new_primary(old)


class Migration:
    """A Cluster slot on its way to another shard, in the steps that redis-cli takes."""

    def __init__(self, cluster, key):
        self._key = key
        self._primaries = cluster.primaries
        self.source = cluster.primary_for(key)
        self.target = self._primaries[self._primaries.index(self.source) - 1]
        self._slot = ask(self.source, "CLUSTER", "KEYSLOT", key)
        self._set(self.target, "IMPORTING", self.source)
        self._set(self.source, "MIGRATING", self.target)

    def move_key(self):
        target = self.target
        login = ("AUTH", target.password) if target.password else ()
        ask(self.source, "MIGRATE", target.host, target.port, self._key, 0, 5000, *login)

    def finish(self):
        self.move_key()
        for node in (self.target, self.source):
            self._set(node, "NODE", self.target)

    def _set(self, node, state, other):
        ask(node, "CLUSTER", "SETSLOT", self._slot, state, ask(other, "CLUSTER", "MYID"))
