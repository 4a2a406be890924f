"""Finding the primary for a key in a Redis Cluster."""

import math
from collections.abc import Callable
from typing import Any

from redis import RedisCluster, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import AskError, ClusterDownError, MovedError, RedisClusterException
from redis.retry import Retry

from django_dlock.backends.redis.config import RESP2, Config
from django_dlock.backends.redis.connection import Command
from django_dlock.backends.redis.primary import Primary
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now

REDIRECTS = 5
#: The map is not fetched again sooner than this, however many calls fail.
MAP_INTERVAL = 0.2
#: Any node has the map, so one that is slow to answer is passed over.
MAP_TIMEOUT = 1.0

#: `Primary.send` or `Primary.write`.
How = Callable[[Primary, list[Command]], list[Any]]


class Cluster:
    """redis-py's client fetches the map. Calls use our own connections, where WAIT can follow them.

    Every call names one key, the only kind that keeps working while a slot migrates.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._client: Any = None
        self._mutex = Mutex()
        self._mapped = (-math.inf, "")
        self.routes: dict[bytes, Primary] = {}
        self.primaries: dict[tuple[str, int], Primary] = {}

    def locate(self, key: bytes) -> Primary:
        return self.routes.get(key) or self._look_up(key)

    def evaluate(self, how: How, calls: list[Command]) -> list[Any]:
        """Run calls that were located on one primary, following each wherever it has moved."""
        primary, replies = self._on_shard(how, calls)
        return [self._follow(how, primary, *each) for each in zip(calls, replies, strict=True)]

    def _on_shard(self, how: How, calls: list[Command]) -> tuple[Primary, list[Any]]:
        key = calls[0][0]
        primary = self.locate(key)
        try:
            replies = how(primary, calls)
            if isinstance(replies[0], ClusterDownError):
                raise self._config.alias.unavailable(replies[0])
        except LockUnavailable:
            # The shard may have failed over since the map was made.
            successor = self._look_up(key, afresh=True)
            if successor is primary:
                raise
            return successor, how(successor, calls)
        return primary, replies

    def _follow(self, how: How, primary: Primary, call: Command, reply: Any) -> Any:
        for _ in range(REDIRECTS):
            if not isinstance(reply, AskError):
                break
            primary = self._primary(reply.host or primary.node["host"], reply.port)
            if isinstance(reply, MovedError):
                self._reroute({call[0]: primary})
                primary, [reply] = self._on_shard(how, [call])
            else:
                _, reply = how(primary, [("ASKING",), call])
        return reply

    def _primary(self, host: str, port: int) -> Primary:
        return self.primaries.get((host, port)) or self.primaries.setdefault(
            (host, port), Primary(self._config, host=host, port=port)
        )

    def _reroute(self, routes: dict[bytes, Primary]) -> None:
        before = set(self.routes.copy().values())
        self.routes.update(routes)
        for primary in before.difference(self.routes.copy().values()):
            self.primaries.pop((primary.node["host"], primary.node["port"]), None)
            primary.pool.close()

    def _look_up(self, key: bytes, afresh: bool = False) -> Primary:
        with self._mutex:
            when, problem = self._mapped
            if now() > when + MAP_INTERVAL and (afresh or not self._listed(key)):
                problem = self._fetch_map()
                self._mapped = now(), problem
                self._reroute(self._listed(*self.routes.copy()))
            if key not in self.routes:
                self._reroute(self._listed(key))
        if key not in self.routes:
            raise self._config.alias.unavailable(problem or "no shard serves one of its slots")
        return self.routes[key]

    def _listed(self, *keys: bytes) -> dict[bytes, Primary]:
        """Where the map has the keys, if it has them."""
        routes = {}
        for key in keys if self._client else ():
            try:
                node = self._client.get_node_from_key(key)
            except RedisClusterException:
                continue
            routes[key] = self._primary(node.host, node.port)
        return routes

    def _fetch_map(self) -> str:
        try:
            if self._client:
                self._client.nodes_manager.initialize()
            else:
                kwargs = self._config.pool.connection_kwargs
                wanted = ("username", "password", "credential_provider", "ssl_")
                self._client = RedisCluster.from_url(
                    self._config.url,
                    require_full_coverage=False,
                    retry=Retry(NoBackoff(), 0),
                    socket_timeout=MAP_TIMEOUT,
                    socket_connect_timeout=MAP_TIMEOUT,
                    **RESP2,
                    **{name: value for name, value in kwargs.items() if name.startswith(wanted)},
                )
        except (RedisError, RedisClusterException, OSError) as error:
            return f"{type(error).__name__}: {error}"
        except IndexError:  # How redis-py reports an empty map.
            return "no node has been given any slots"
        return ""
