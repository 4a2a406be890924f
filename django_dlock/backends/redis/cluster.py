"""Finding the primary for a key in a Redis Cluster."""

import math
import random
import threading
from typing import Any

from hiredis import ReplyError
from redis import RedisCluster, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from django_dlock.backends.base import Server
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.primary import Call, Primary
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Blocking, Flow
from django_dlock.runtime.process import Workers, now

REDIRECTS = 5
#: The map is not fetched again sooner than this, however many calls fail.
MAP_INTERVAL = 0.2
#: Any node has the map, so one that is slow to answer is passed over.
MAP_TIMEOUT = 1.0
UNMAPPED = Server()


class Cluster:
    """redis-py's client fetches the map. Calls use our own connections, where WAIT can follow them.

    Every call names one key, the only kind that keeps working while a slot migrates.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._client: Any = None
        self._mutex = threading.Lock()
        self._executor = Workers(1, "dlock-map")
        self._mapped = (-math.inf, "")
        self._routes: dict[bytes, Primary] = {}
        self.primaries: dict[tuple[str, int], Primary] = {}

    def server(self, key: bytes) -> Server:
        primary = self._routes.get(key)
        return primary.server if primary else UNMAPPED

    def locate(self, key: bytes) -> Flow[Primary]:
        return self._routes.get(key) or (yield Blocking(self._executor, self._look_up, key))

    def any_address(self) -> dict[str, Any]:
        """Where to subscribe: a message reaches every node."""
        return random.choice(list(self._routes.values())).place

    def evaluate(self, calls: list[Call], acknowledged: bool) -> Flow[list[Any]]:
        """Run calls that were located on one primary, following each wherever it has moved."""
        primary, results = yield from self._on_shard(calls, acknowledged)
        for index, reply in enumerate(results):
            if type(reply) is ReplyError:
                results[index] = yield from self._follow(primary, calls[index], reply, acknowledged)
        return results

    def _on_shard(self, calls: list[Call], acknowledged: bool) -> Flow[tuple[Primary, list[Any]]]:
        key = calls[0][0]
        primary = yield from self.locate(key)
        try:
            results = yield from primary.evaluate(calls, acknowledged)
            if type(results[0]) is ReplyError and str(results[0]).startswith("CLUSTERDOWN"):
                raise self._config.alias.unavailable(results[0])
        except LockUnavailable:
            # The shard may have failed over since the map was made.
            successor = yield Blocking(self._executor, self._look_up, key, True)
            if successor is primary:
                raise
            primary.pool.resends += 1
            return successor, (yield from successor.evaluate(calls, acknowledged))
        return primary, results

    def _follow(self, primary: Primary, call: Call, reply: Any, acknowledged: bool) -> Flow[Any]:
        for _ in range(REDIRECTS):
            if type(reply) is not ReplyError or not str(reply).startswith(("MOVED", "ASK")):
                break
            kind, _slot, address = str(reply).split()
            host, _colon, port = address.rpartition(":")
            primary = self._primary(host or primary.place["host"], int(port))
            if kind == "MOVED":
                self._reroute({call[0]: primary})
                primary, [reply] = yield from self._on_shard([call], acknowledged)
            else:
                *_asked, reply = yield from primary.evaluate([call], acknowledged, asking=True)
        return reply

    def _primary(self, host: str, port: int) -> Primary:
        return self.primaries.get((host, port)) or self.primaries.setdefault(
            (host, port), Primary(self._config, host=host, port=port)
        )

    def _reroute(self, routes: dict[bytes, Primary]) -> None:
        before = set(self._routes.copy().values())
        self._routes.update(routes)
        for primary in before.difference(self._routes.copy().values()):
            self.primaries.pop((primary.place["host"], primary.place["port"]), None)
            primary.pool.close()

    def _look_up(self, key: bytes, afresh: bool = False) -> Primary:
        with self._mutex:
            when, problem = self._mapped
            if now() > when + MAP_INTERVAL and (afresh or not self._listed(key)):
                problem = self._fetch_map()
                self._mapped = now(), problem
                self._reroute(self._listed(*self._routes.copy()))
            if key not in self._routes:
                self._reroute(self._listed(key))
        if key not in self._routes:
            raise self._config.alias.unavailable(problem or "no shard serves one of its slots")
        return self._routes[key]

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
                    protocol=2,
                    retry=Retry(NoBackoff(), 0),
                    socket_timeout=MAP_TIMEOUT,
                    socket_connect_timeout=MAP_TIMEOUT,
                    **{name: value for name, value in kwargs.items() if name.startswith(wanted)},
                )
        except (RedisError, RedisClusterException, OSError) as error:
            return f"{type(error).__name__}: {error}"
        except IndexError:  # How redis-py reports an empty map.
            return "no node has been given any slots"
        return ""
