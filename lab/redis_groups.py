"""Several Redis servers that fail over: under Sentinel, or as a Cluster."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from .redis_server import Redis
from .server import import_driver
from .waiting import wait_until

if TYPE_CHECKING:
    import redis

_SLOTS = 16384


class _Group(ABC):
    """`nodes` are the servers that hold data. Fail one by its own methods, or all by these."""

    def __init__(self) -> None:
        self.nodes: list[Redis] = []
        self._members: list[Redis] = []
        self._stack = ExitStack()

    @abstractmethod
    def _assemble(self) -> None: ...

    @abstractmethod
    def _is_healthy(self) -> bool: ...

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> Self:
        """Start every member that is down, and return once the group could fail over."""
        if not self._members:
            self._assemble()
        for member in self._members:
            member.start()
        self._rejoin()
        self.wait_until_healthy()
        return self

    def _rejoin(self) -> None:  # noqa: B027
        """Help restarted members back into the group."""

    def wait_until_healthy(self) -> None:
        wait_until(self._is_healthy, f"the {type(self).__name__} to be whole")

    def kill(self) -> None:
        for member in self._members:
            member.kill()

    def freeze(self) -> None:
        for member in self._members:
            if member.running:
                member.freeze()

    def thaw(self) -> None:
        for member in self._members:
            if member.running:
                member.thaw()

    def close(self) -> None:
        self._stack.close()

    def _add(self, member: Redis) -> Redis:
        self._members.append(self._stack.enter_context(member))
        return member

    def _node_at(self, port: int | str) -> Redis:
        return next(node for node in self.nodes if node.port == int(port))


def _ask(server: Redis, *command: object) -> Any:
    with server.client(decode_responses=True, protocol=2) as client:
        return client.execute_command(*command)


class _Sentinel(Redis):
    def __init__(self, service: str, primary: Redis, down_after: float) -> None:
        super().__init__("--sentinel")
        self._monitoring = [
            f"sentinel monitor {service} {primary.host} {primary.port} 2",
            f"sentinel down-after-milliseconds {service} {round(down_after * 1000)}",
            # A split vote is retried after twice this.
            f"sentinel failover-timeout {service} 2000",
        ]
        if primary.password:
            self._monitoring.append(f'sentinel auth-pass {service} "{primary.password}"')

    def _settings(self) -> list[str]:
        return self._monitoring


class SentinelGroup(_Group):
    """A primary, its replicas and three sentinels. `arguments` go to the data nodes.

    Keep `down_after` well above a second. Sentinels first ping a new primary after one, so with
    less they find it down and may fail over again.
    """

    service = "locks"

    def __init__(
        self,
        *arguments: str,
        replicas: int = 1,
        password: str | None = None,
        down_after: float = 60,
    ) -> None:
        super().__init__()
        self.sentinels: list[Redis] = []
        self.password = password
        self._arguments = arguments
        self._replica_count = replicas
        self._down_after = down_after

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The sentinels, as django-redis's SENTINELS option wants them."""
        return [(sentinel.host, sentinel.port) for sentinel in self.sentinels]

    @property
    def primary(self) -> Redis:
        """The node that most sentinels name just now."""
        return wait_until(self._elected, "the sentinels to agree on a primary")

    @property
    def replicas(self) -> list[Redis]:
        primary = self.primary
        return [node for node in self.nodes if node is not primary]

    def url(self, db: int = 0) -> str:
        """The LOCATION for django-redis's Sentinel client."""
        return f"redis://{self.service}/{db}"

    def client(self, db: int = 0, **options: Any) -> redis.Redis:
        return self.primary.client(db, **options)

    def failover(self) -> Redis:
        """Promote a replica while the old primary still runs, and return the new primary."""
        old = self.primary
        refusal = import_driver("redis", "redis").ResponseError
        sentinel = next(sentinel for sentinel in self.sentinels if sentinel.running)

        def accepted() -> bool:
            try:
                return bool(_ask(sentinel, "SENTINEL", "FAILOVER", self.service))
            except refusal:  # One is under way, or no replica is fit yet.
                return False

        wait_until(accepted, "a sentinel to begin the failover")
        return self.wait_for_new_primary(old)

    def wait_for_new_primary(self, old: Redis) -> Redis:
        wait_until(lambda: self._elected() not in (None, old), f"a primary other than {old}")
        return self.primary

    def _assemble(self) -> None:
        primary = self._add(Redis(*self._arguments, password=self.password))
        self.nodes = [primary] + [
            self._add(Redis(*self._arguments, password=self.password, replica_of=primary))
            for _ in range(self._replica_count)
        ]
        self.sentinels = [
            self._add(_Sentinel(self.service, primary, self._down_after)) for _ in range(3)
        ]

    def _rejoin(self) -> None:
        # Left to the sentinels, as after `node.start()`, a deposed primary stays one for 10-20 s.
        primary = self.primary
        for node in self.nodes:
            if node is not primary and node.info("replication").get("role") == "master":
                _ask(node, "REPLICAOF", primary.host, primary.port)

    def _views(self) -> list[dict[str, Any]]:
        answers = (sentinel.info("sentinel") for sentinel in self.sentinels)
        return [answer["master0"] for answer in answers if answer]

    def _elected(self) -> Redis | None:
        ports = [view["address"].rpartition(":")[2] for view in self._views()]
        return next((self._node_at(port) for port in ports if ports.count(port) >= 2), None)

    def _is_healthy(self) -> bool:
        views = self._views()
        whole = {"status": "ok", "slaves": self._replica_count, "sentinels": 3}
        return (
            len(views) == 3
            and all(whole.items() <= view.items() for view in views)
            and self.primary.info("replication").get("connected_slaves") == self._replica_count
            and all(replica.is_in_sync() for replica in self.replicas)
        )


class Cluster(_Group):
    """Three shards, each a primary with `replicas` replicas. `arguments` go to every node."""

    def __init__(
        self,
        *arguments: str,
        replicas: int = 0,
        password: str | None = None,
        node_timeout: float = 60,
    ) -> None:
        super().__init__()
        self.password = password
        self._replica_count = replicas
        self._arguments = (
            *("--cluster-enabled", "yes"),
            *("--cluster-node-timeout", str(round(node_timeout * 1000))),
            # With so short a timeout, a replica would soon think itself too stale to take over.
            *("--cluster-replica-validity-factor", "0"),
            *("--cluster-allow-replica-migration", "no"),
            # CLUSTER SLOTS leaves out a replica until something has been replicated.
            *("--repl-ping-replica-period", "1"),
            *arguments,
        )

    @property
    def port(self) -> int:
        return self._any_node().port

    @property
    def primaries(self) -> list[Redis]:
        return [node for node in self.nodes if node.info("replication").get("role") == "master"]

    def url(self) -> str:
        return self._any_node().url()

    def client(self, **options: Any) -> redis.RedisCluster:
        return import_driver("redis", "redis").RedisCluster.from_url(self.url(), **options)

    def primary_for(self, key: str | bytes) -> Redis:
        """The node that serves `key` just now."""
        node = self._any_node()
        slot = _ask(node, "CLUSTER", "KEYSLOT", key)
        shards = _ask(node, "CLUSTER", "SLOTS")
        return next(self._node_at(at[1]) for low, high, at, *_ in shards if low <= slot <= high)

    def replicas_of(self, primary: Redis) -> list[Redis]:
        return [n for n in self.nodes if n.info("replication").get("master_port") == primary.port]

    def _any_node(self) -> Redis:
        return wait_until(
            lambda: next((node for node in self.nodes if node.info("cluster")), None),
            "a cluster node to answer",
        )

    def _assemble(self) -> None:
        self.nodes = [
            self._add(Redis(*self._arguments, password=self.password))
            for _ in range(3 * (1 + self._replica_count))
        ]
        for index, node in enumerate(self.nodes):
            _ask(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for shard, node in enumerate(self.nodes[:3]):
            slots = range(_SLOTS * shard // 3, _SLOTS * (shard + 1) // 3)
            _ask(node, "CLUSTER", "ADDSLOTS", *slots)
        for index, node in enumerate(self.nodes):
            for earlier in self.nodes[:index]:
                _ask(node, "CLUSTER", "MEET", earlier.host, earlier.port)
        for index, replica in enumerate(self.nodes[3:]):
            self._attach(replica, self.nodes[index % 3])

    @staticmethod
    def _attach(replica: Redis, primary: Redis) -> None:
        primary_id = _ask(primary, "CLUSTER", "MYID")
        wait_until(lambda: primary_id in _ask(replica, "CLUSTER", "NODES"), "the nodes to meet")
        _ask(replica, "CLUSTER", "REPLICATE", primary_id)

    def _is_healthy(self) -> bool:
        primaries = self.primaries
        return all(
            "cluster_state:ok" in _ask(node, "CLUSTER", "INFO")
            and _ask(node, "CLUSTER", "NODES").count("slave") == 3 * self._replica_count
            and (node in primaries or node.is_in_sync())
            for node in self.nodes
        )
