"""Locks as fields of a fixed number of Redis hashes.

Fields carry their own expiry, so the locks can be listed without SCAN, spread over a Cluster
and cannot be evicted by the volatile-* policies.
"""

import random
from contextlib import closing, suppress
from functools import lru_cache, partial
from typing import Any, ClassVar
from zlib import crc32

from django_dlock.backends.base import Alias, Backend, grouped
from django_dlock.backends.redis.cluster import Cluster, How
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.connection import EVALSHA, Command
from django_dlock.backends.redis.primary import Primary, Shortfall
from django_dlock.backends.rules import SECOND, Answer, Bid, Record, Refusal, micros, parse_entries
from django_dlock.backends.server import Server
from django_dlock.backends.waiters import Listener, Subscription
from django_dlock.errors import LockUnavailable

SHARDS = 32
#: Renewals per script call, which blocks the server for about a millisecond.
BATCH = 200
SWEEP_ROUNDS = 200
IDLE_TIMEOUT = 60.0
#: With Redis's default settings, Sentinels give a primary up after 30 s and a Cluster after 15 s.
FAILOVER = 60.0


class RedisBackend(Backend):
    option_types: ClassVar = {
        "cache": (str,),
        "url": (str,),
        "cluster": (bool,),
        "prefix": (str,),
        "replicas": (str, int),
        "allow_unsafe_storage": (bool,),
    }

    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self._config = config = Config(alias)
        self.stores = [config.server]
        self._keys = [f"{config.prefix}{shard}".encode() for shard in range(SHARDS)]
        self._primary = Primary(config)
        self._cluster = Cluster(config) if alias.options.get("cluster") else None
        if config.sentinel or self._cluster:
            self.outage = FAILOVER
        self._address = lru_cache(maxsize=256)(self._find_address)
        self._listener = Listener(self._subscribe)

    def acquire(self, bid: Bid) -> Answer:
        key, field = self._address(bid.name)
        terms = _terms(bid.shared, bid.limit, bid.ttl, self.waiters.inbox, bid.holder)
        place = b"%d %d" % (bid.since, bid.queue_for * SECOND)
        self._locate(key).refuse_eviction()
        try:
            reply = self._one(Primary.write, key, b"acquire", field, bid.token, terms, place)
        except Shortfall as shortfall:
            # Not for a waiter, who bids again: a release that came late would undo that grant.
            with suppress(LockUnavailable):
                if not bid.since:
                    self._one(Primary.send, key, b"release", field, bid.token, b"0")
            raise LockUnavailable(str(shortfall)) from None
        if type(reply) is int:
            return reply
        since, expires_in, ahead, holder = reply
        return Refusal(since, expires_in, ahead, holder.decode())

    def release(self, bid: Bid) -> bool:
        key, field = self._address(bid.name)
        call = key, b"release", field, bid.token, b"%d" % bid.fence
        if not self._config.sentinel:
            return bool(self._one(Primary.send, *call))
        # A deposed primary takes writes for a while, and only WAIT shows that they go nowhere.
        heard: list[Any] = []
        self._one(partial(Primary.write, heard=heard), *call)
        return 1 in heard

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        calls, batches = [], []
        for key, group in grouped(bids, lambda bid: self._address(bid.name)[0]).items():
            for start in range(0, len(group), BATCH):
                batch = group[start : start + BATCH]
                triples = [
                    (self._address(b.name)[1], b.token, b"%d" % micros(b.ttl)) for b in batch
                ]
                calls.append((key, b"renew", *(part for triple in triples for part in triple)))
                batches.append(batch)
        replies = self._many(Primary.write, calls)
        if not any(isinstance(reply, bytes) for reply in replies):
            _checked(replies[0])
        renewed = {
            bid: flag == ord("1")
            for batch, reply in zip(batches, replies, strict=True)
            if isinstance(reply, bytes)
            for bid, flag in zip(batch, reply, strict=True)
        }
        return [renewed.get(bid) for bid in bids]

    def transfer(self, bid: Bid, successor: Bid) -> bool:
        key, field = self._address(bid.name)
        call = key, b"transfer", field, bid.token, b"%d" % bid.fence
        to = successor.token, b"%d" % micros(successor.ttl), successor.holder
        return bool(self._one(Primary.write, *call, *to))

    def revoke(self, bid: Bid) -> bool:
        key, field = self._address(bid.name)
        return bool(self._one(Primary.write, key, b"revoke", field, bid.token))

    def read(self, name: str | None = None) -> dict[str, Record]:
        addresses = [(key,) for key in self._keys] if name is None else [self._address(name)]
        records = {}
        for reply in self._many(
            Primary.send, [(key, b"read", *field) for key, *field in addresses]
        ):
            moment, fields = _checked(reply)
            for field, value in zip(fields[::2], fields[1::2], strict=True):
                header, _, lines = value.decode().partition("\n")
                version, fence = header.split()[:2]
                record = Record(moment, int(fence), parse_entries(int(version), lines))
                records[field.decode(errors="surrogatepass")] = record
        return records

    def sweep(self) -> None:
        keys = self._keys
        for _ in range(SWEEP_ROUNDS):
            replies = self._many(Primary.send, [(key, b"sweep") for key in keys])
            keys = [key for key, reply in zip(keys, replies, strict=True) if _checked(reply)]
            if not keys:
                return

    def server(self, name: str) -> Server:
        routes = self._cluster.routes if self._cluster else {}
        return routes.get(self._address(name)[0], self._primary)

    def wakes_waiters(self) -> bool:
        return self._listener.listening()

    def check(self) -> None:
        self.read()
        for primary in self._primaries():
            primary.inspect()
            primary.refuse_eviction()

    def tend(self, holding: bool) -> None:
        for primary in self._primaries():
            primary.pool.close_idle(IDLE_TIMEOUT, keep_one=holding)

    def close(self) -> None:
        self._listener.close()
        for primary in self._primaries():
            primary.pool.close()

    def _find_address(self, name: str) -> tuple[bytes, bytes]:
        """The hash that keeps a name, and its field there."""
        field = name.encode("utf-8", "surrogatepass")
        return self._keys[crc32(field) % SHARDS], field

    def _locate(self, key: bytes) -> Primary:
        return self._cluster.locate(key) if self._cluster else self._primary

    def _primaries(self) -> list[Primary]:
        return list(self._cluster.primaries.values()) if self._cluster else [self._primary]

    def _one(self, how: How, *call: bytes | str) -> Any:
        """Run the script with a key and its arguments."""
        cluster, calls = self._cluster, [EVALSHA + call]
        [reply] = cluster.evaluate(how, calls) if cluster else how(self._primary, calls)
        return reply if type(reply) is int else _checked(reply)

    def _many(self, how: How, calls: list[Command]) -> list[Any]:
        """One round trip for each primary. One that is down fails only its own calls."""
        replies: dict[Command, Any] = {}
        for primary, group in grouped(calls, lambda call: self._locate(call[0])).items():
            cluster, commands = self._cluster, [EVALSHA + call for call in group]
            try:
                results = cluster.evaluate(how, commands) if cluster else how(primary, commands)
            except LockUnavailable as error:
                results = [LockUnavailable(str(error))] * len(group)
            replies.update(zip(group, results, strict=True))
        return [replies[call] for call in calls]

    def _subscribe(self) -> Subscription:
        primary = self._locate(random.choice(self._keys))  # In a Cluster, any node hears it all.
        with closing(primary.connect()) as connection:
            _checked(
                connection.send([("SUBSCRIBE", self._config.prefix + self.waiters.inbox)])[1][0]
            )
            while connection.run is primary.current:
                yield
                if not connection.raw.can_read(1):
                    connection.raw.send_command("PING")  # Silence may be a dead connection.
                kind, *_, token = connection.raw.read_response()
                if kind == b"message":
                    self.waiters.wake(token.decode())


@lru_cache(maxsize=256)
def _terms(shared: bool, limit: int, ttl: float, inbox: str, holder: str) -> bytes:
    """The end of an entry's line."""
    return f"{shared:d} {limit} {micros(ttl)} {inbox} {holder}".encode()


def _checked(reply: Any) -> Any:
    if not isinstance(reply, Exception):
        return reply
    if isinstance(reply, LockUnavailable):
        raise reply
    raise LockUnavailable(f"Redis answered: {type(reply).__name__}: {reply}")
