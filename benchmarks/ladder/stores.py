"""Where a rung keeps its lock, and the Redis servers that this takes."""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any

import lab

if TYPE_CHECKING:
    from redis import Redis


class Layout(Enum):
    NONE = auto()
    DATABASE = auto()
    REDIS = auto()
    ACKNOWLEDGED = auto()
    QUORUM = auto()

    @property
    def uses_redis(self) -> bool:
        return self not in {Layout.NONE, Layout.DATABASE}


@dataclass(frozen=True)
class Store:
    """What a buyer's process needs to know to reach the lock."""

    layout: Layout
    expiry: int
    urls: tuple[str, ...] = ()

    @cached_property
    def redis(self) -> Redis:
        from redis import Redis

        return Redis.from_url(self.urls[0])

    def flush(self) -> None:
        for url in self.urls:
            with type(self.redis).from_url(url) as server:
                server.flushall()

    def dlock_setting(self) -> dict[str, Any]:
        replicas = "auto" if self.layout is Layout.ACKNOWLEDGED else 0
        servers = {
            f"redis{number}": _alias("redis.RedisBackend", url=url, replicas=replicas)
            for number, url in enumerate(self.urls)
        }
        if self.layout is Layout.QUORUM:
            return {"default": _alias("quorum.QuorumBackend", members=list(servers)), **servers}
        return {"default": servers.get("redis0", _alias("database.DatabaseBackend"))}


def _alias(backend: str, **options: object) -> dict[str, Any]:
    return {"BACKEND": f"django_dlock.backends.{backend}", "OPTIONS": options}


class FailingPair:
    """A primary and its replica behind one address, the way a managed Redis is offered."""

    def __init__(self, stack: ExitStack) -> None:
        self._primary = stack.enter_context(lab.Redis())
        self._replication = stack.enter_context(lab.Proxy(self._primary.port))
        self._replica = stack.enter_context(lab.Redis(replica_of=self._replication))
        self._address = stack.enter_context(lab.Proxy(self._primary.port))

    def url(self) -> str:
        return f"redis://{self._address.host}:{self._address.port}/0"

    def stall_replication(self) -> None:
        self._replication.blackhole()

    def fail_over(self) -> None:
        self._primary.kill()
        self._replication.cut()
        with self._replica.client() as replica:
            replica.replicaof("NO", "ONE")
        self._address.target_port = self._replica.port


def start_redis(layout: Layout, stack: ExitStack, pair: FailingPair | None) -> tuple[str, ...]:
    """Start the layout's servers and return their URLs. A `pair` stands in for the first."""
    if not layout.uses_redis:
        return ()
    first = pair or stack.enter_context(lab.Redis())
    if layout is Layout.ACKNOWLEDGED and isinstance(first, lab.Redis):
        stack.enter_context(lab.Redis(replica_of=first))
    others = [stack.enter_context(lab.Redis()) for _ in range(2 if layout is Layout.QUORUM else 0)]
    return tuple(server.url() for server in (first, *others))
