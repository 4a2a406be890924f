"""Locks as fields of a fixed number of Redis hashes.

Fields carry their own expiry, so the locks can be listed without SCAN, spread over a Cluster
and cannot be evicted by the volatile-* policies.
"""

import functools
from contextlib import suppress
from typing import Any, ClassVar
from zlib import crc32

from hiredis import ReplyError

from django_dlock.backends.base import Alias, Backend, Server, grouped
from django_dlock.backends.inbox import Listener, Subscription, inbox
from django_dlock.backends.redis.cluster import Cluster
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.primary import CONNECTIONS, Call, Primary, Shortfall
from django_dlock.backends.rules import (
    NO_INBOX,
    Answer,
    Bid,
    Record,
    Refusal,
    micros,
    parse_entries,
)
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Flow

SHARDS = 32
#: Renewals per script call, which blocks the server for about a millisecond.
BATCH = 200
SWEEP_ROUNDS = 200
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
        self._evaluate = (self._cluster or self._primary).evaluate
        self._place = functools.lru_cache(256)(self._find_place)
        self._listener = Listener(self._subscribe)
        # One item for each waiter that may block a connection of its own. A Cluster has none,
        # since a script could not reach the waiter's list while its slot migrates.
        self._seats = [] if self._cluster else [None] * (CONNECTIONS // 2)

    def acquire(self, bid: Bid, block_for: float | None = None) -> Flow[Answer]:
        key, name = self._place(bid.name)
        if self._cluster:
            bid.inbox = inbox().address
        terms = _terms(bid.shared, bid.limit, bid.ttl, bid.inbox, bid.holder)
        call: Call = key, b"acquire", name, bid.token, terms
        if bid.since or not bid.queue:
            call += bid.since, int(bid.queue)
        try:
            if block_for is None:
                [reply] = yield from self._evaluate([call], True)
            else:
                block = key + b":" + bid.token.encode(), block_for
                reply = (yield from self._primary.evaluate([call], True, block))[-1]
        except Shortfall as shortfall:
            # Not for a waiter, who bids again: a release that came late would undo that grant.
            with suppress(LockUnavailable):
                if not bid.since:
                    yield from self._evaluate([(key, b"release", name, bid.token)], False)
            raise LockUnavailable(str(shortfall)) from None
        if type(reply) is int:
            bid.notes = reply
            return reply
        since, expires_in, ahead, holder = _checked(reply)
        return Refusal(since, expires_in, ahead, holder.decode())

    def wait(self, bid: Bid, refusal: Refusal, timeout: float) -> Flow[Answer]:
        if bid.inbox != NO_INBOX:
            return (yield from super().wait(bid, refusal, timeout))
        try:
            self._seats.pop()
        except IndexError:
            bid.inbox = inbox().address
            return (yield from self.acquire(bid))
        try:
            # The bid follows BLPOP in the same write, so a hand-off costs no round trip.
            return (yield from self.acquire(bid, timeout))
        finally:
            self._seats.append(None)

    def server(self, name: str) -> Server:
        return self._cluster.server(self._place(name)[0]) if self._cluster else self._primary.server

    def rings(self) -> bool:
        return self._listener.listening()

    def release(self, bid: Bid) -> Flow[bool]:
        key, name = self._place(bid.name)
        # The script sees to its own fences. Only a higher one, a quorum's, has to be passed on.
        call: Call = key, b"release", name, bid.token
        if bid.fence != bid.notes:
            call += (bid.fence,)
        primary = (yield from self._cluster.locate(key)) if self._cluster else self._primary
        resends = primary.pool.resends
        # A deposed primary takes writes for a while, and only WAIT shows that they go nowhere.
        [reply] = yield from self._evaluate([call], self._config.sentinel is not None)
        return reply == 1 or bool(_checked(reply)) or primary.pool.resends != resends

    def renew(self, bids: list[Bid]) -> Flow[list[bool | None]]:
        calls, batches = [], []
        for key, group in grouped(bids, lambda bid: self._place(bid.name)[0]).items():
            for start in range(0, len(group), BATCH):
                batch = group[start : start + BATCH]
                triples = [(_encode(bid.name), bid.token, micros(bid.ttl)) for bid in batch]
                calls.append((key, b"renew", *(part for triple in triples for part in triple)))
                batches.append(batch)
        replies = yield from self._scatter(calls, True)
        if not any(isinstance(reply, bytes) for reply in replies):
            _checked(replies[0])
        renewed = {
            bid: flag == ord("1")
            for batch, reply in zip(batches, replies, strict=True)
            if isinstance(reply, bytes)
            for bid, flag in zip(batch, reply, strict=True)
        }
        return [renewed.get(bid) for bid in bids]

    def transfer(self, bid: Bid, heir: Bid) -> Flow[bool]:
        key, name = self._place(bid.name)
        ttl = micros(heir.ttl)
        call = key, b"transfer", name, bid.token, heir.token, ttl, heir.holder, bid.fence
        [reply] = yield from self._scatter([call], True)
        return bool(_checked(reply))

    def revoke(self, bid: Bid) -> Flow[bool]:
        key, name = self._place(bid.name)
        [reply] = yield from self._scatter([(key, b"revoke", name, bid.token)], True)
        return bool(_checked(reply))

    def read(self, name: str | None = None) -> Flow[dict[str, Record]]:
        places = [(key,) for key in self._keys] if name is None else [self._place(name)]
        calls: list[Call] = [(key, b"read", *field) for key, *field in places]
        records = {}
        for reply in (yield from self._scatter(calls, False)):
            moment, fields = _checked(reply)
            for field, value in zip(fields[::2], fields[1::2], strict=True):
                header, _, lines = value.decode().partition("\n")
                version, fence = header.split()[:2]
                record = Record(moment, int(fence), parse_entries(int(version), lines))
                records[field.decode(errors="surrogatepass")] = record
        return records

    def sweep(self) -> Flow[None]:
        keys = self._keys
        for _ in range(SWEEP_ROUNDS):
            replies = yield from self._scatter([(key, b"sweep") for key in keys], False)
            keys = [key for key, reply in zip(keys, replies, strict=True) if _checked(reply)]
            if not keys:
                return

    def check(self) -> Flow[None]:
        yield from self.read()
        for primary in self._primaries():
            (yield from primary.survey()).refuse_eviction()

    def tend(self) -> None:
        for primary in self._primaries():
            primary.pool.close_idle()

    def close(self) -> None:
        self._listener.close()
        for primary in self._primaries():
            primary.pool.close()

    def _find_place(self, name: str) -> tuple[bytes, bytes]:
        field = _encode(name)
        return self._keys[crc32(field) % SHARDS], field

    def _primaries(self) -> list[Primary]:
        return list(self._cluster.primaries.values()) if self._cluster else [self._primary]

    def _scatter(self, calls: list[Call], acknowledged: bool) -> Flow[list[Any]]:
        """One round trip for each primary. One that is down fails only its own calls."""
        places: dict[Primary, list[int]] = {}
        for index, call in enumerate(calls):
            primary = (yield from self._cluster.locate(call[0])) if self._cluster else self._primary
            places.setdefault(primary, []).append(index)
        replies: dict[int, Any] = {}
        for indexes in places.values():
            try:
                results = yield from self._evaluate([calls[i] for i in indexes], acknowledged)
            except LockUnavailable as error:
                results = [LockUnavailable(str(error))] * len(indexes)
            replies.update(zip(indexes, results, strict=True))
        return [replies[index] for index in range(len(calls))]

    def _subscribe(self, address: str) -> Subscription:
        overrides = self._cluster.any_address() if self._cluster else {}
        connection: Any = self._config.connection(**overrides, decode_responses=True)
        try:
            connection.connect()
            connection.send_command("SUBSCRIBE", self._config.prefix + address)
            connection.read_response()
            yield ()
            while True:
                yield [connection.read_response()[2]] if connection.can_read(0.5) else ()
        finally:
            connection.disconnect()


@functools.lru_cache(maxsize=256)
def _terms(shared: bool, limit: int, ttl: float, inbox: str, holder: str) -> bytes:
    """The end of an entry's line."""
    return f"{shared:d} {limit} {micros(ttl)} {inbox} {holder}".encode()


def _encode(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


def _checked(reply: Any) -> Any:
    if isinstance(reply, ReplyError):
        raise LockUnavailable(f"Redis answered: {reply}")
    if isinstance(reply, LockUnavailable):
        raise reply
    return reply
