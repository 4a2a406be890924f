"""Locks as fields of a fixed number of Redis hashes.

Fields carry their own expiry, so the locks can be listed without SCAN, spread over a Cluster
and are not evicted by the volatile-* policies. Each hash has its own mark.
"""

import math
import random
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, ClassVar
from zlib import crc32

from django_dlock.backends.base import Alias, grouped
from django_dlock.backends.grace import GRACE, ForgetfulBackend
from django_dlock.backends.redis.cluster import Cluster, How
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.connection import Command, is_withheld
from django_dlock.backends.redis.primary import Primary, Shortfall
from django_dlock.backends.rules import (
    NO_INBOX,
    SECOND,
    Answer,
    Bid,
    Record,
    Refusal,
    micros,
    parse_entries,
)
from django_dlock.backends.server import Server
from django_dlock.backends.waiters import Listener, Subscription
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

SHARDS = 32
#: Renewals per script call, which blocks the server for about a millisecond.
BATCH = 200
SWEEP_ROUNDS = 200
IDLE_TIMEOUT = 60.0
#: With Redis's default settings, Sentinels give a primary up after 30 s and a Cluster after 15 s.
FAILOVER = 60.0


class RedisBackend(ForgetfulBackend):
    should_wake = True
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
        self._cluster = Cluster(config) if config.is_cluster else None
        if config.sentinel or self._cluster:
            self.outage = FAILOVER
        self._address = lru_cache(maxsize=256)(self._find_address)
        self._listener = Listener(self._subscribe)
        self._all_marked = -math.inf

    def _acquire(self, bid: Bid) -> Answer:
        key, field = self._address(bid.name)
        terms = _terms(bid.shared, bid.limit, bid.ttl, self.waiters.inbox, bid.holder)
        place = b"%d %d" % (bid.since, bid.queue_for * SECOND)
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
        if type(reply := self._without_dead(bid.name, reply)) is int:
            return reply
        since, expires_in, ahead, holder, grace = reply
        if grace:
            self._mark_all()
        return Refusal(since, expires_in, ahead, holder.decode(), grace)

    def _release(self, bid: Bid) -> bool:
        key, field = self._address(bid.name)
        call = key, b"release", field, bid.token, b"%d" % bid.fence
        if not self._config.sentinel:
            return bool(self._without_dead(bid.name, self._one(Primary.send, *call)))
        # A deposed primary takes writes for a while, and only WAIT shows that they go nowhere.
        heard: list[Any] = []
        self._one(partial(Primary.write, heard=heard), *call)
        return 1 in [self._without_dead(bid.name, reply) for reply in heard]

    def _renew(self, bids: list[Bid]) -> list[bool | None]:
        return self._for_each(b"renew", bids, lambda bid: (b"%d" % micros(bid.ttl),))

    def _reclaim(self, bids: list[Bid]) -> list[bool | None]:
        def details(bid: Bid) -> Command:
            return b"%d" % bid.fence, _terms(bid.shared, bid.limit, bid.ttl, NO_INBOX, bid.holder)

        answers = self._for_each(b"reclaim", bids, details)
        if any(answers):
            self._mark_all()
        return answers

    def _transfer(self, bid: Bid, successor: Bid) -> bool:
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
            moment, fields = self._checked(reply)
            for field, value in zip(fields[::2], fields[1::2], strict=True):
                header, _, lines = value.decode().partition("\n")
                version, fence, *mark = header.split()
                record = Record(moment, int(fence), parse_entries(int(version), lines))
                if not mark:
                    records[field.decode(errors="surrogatepass")] = record
        return records

    def sweep(self) -> None:
        keys = self._keys
        for _ in range(SWEEP_ROUNDS):
            replies = self._many(Primary.send, [(key, b"sweep") for key in keys])
            keys = [key for key, reply in zip(keys, replies, strict=True) if self._checked(reply)]
            for field, lines in chain.from_iterable(replies):
                self._report_dead(field.decode(errors="surrogatepass"), lines)
            if not keys:
                return

    def server(self, name: str) -> Server:
        if self._cluster is None:
            return self._primary
        return self._cluster.routes.get(self._address(name)[0], self._primary)

    def wakes_waiters(self) -> bool:
        return self._listener.listening()

    def tend(self, holding: bool) -> None:
        super().tend(holding)
        for primary in self._primaries():
            primary.pool.close_idle(IDLE_TIMEOUT, keep_one=holding)

    def close(self) -> None:
        self._listener.close()
        for primary in self._primaries():
            primary.pool.close()

    def _mark_place(self, name: str) -> bytes:
        return self._address(name)[0]

    def _read_marks(self, names: list[str]) -> list[tuple[object, float] | None]:
        readings: list[tuple[object, float] | None] = []
        for reply in self._many(Primary.write, [(self._mark_place(n), b"look") for n in names]):
            mark, grace = reply.split(b"\n") if isinstance(reply, bytes) else (None, 0)
            readings.append((mark, int(grace) / SECOND) if mark else None)
            if int(grace):
                self._mark_all()
        return readings

    def _mark_all(self) -> None:
        """What one hash has lost, the others have probably lost too. One pause serves for all."""
        if now() > self._all_marked + GRACE:
            self._all_marked = now()
            looks: list[Command] = [(key, b"look") for key in self._keys]
            self._server.submit("", partial(self._many, Primary.write, looks), lambda _: None)

    def _for_each(
        self, operation: bytes, bids: list[Bid], details: Callable[[Bid], Command]
    ) -> list[bool | None]:
        """Run an operation that takes many holders, and answers 1 or 0 for each."""
        calls, batches = [], []
        for key, group in grouped(bids, lambda bid: self._address(bid.name)[0]).items():
            for start in range(0, len(group), BATCH):
                batches.append(batch := group[start : start + BATCH])
                each = [(self._address(bid.name)[1], bid.token, *details(bid)) for bid in batch]
                calls.append((key, operation, *chain.from_iterable(each)))
        replies = self._many(Primary.write, calls)
        if not any(isinstance(reply, bytes) for reply in replies):
            self._checked(replies[0])
        answers = {
            bid: flag == ord("1")
            for batch, reply in zip(batches, replies, strict=True)
            if isinstance(reply, bytes)
            for bid, flag in zip(batch, reply, strict=True)
        }
        return [answers.get(bid) for bid in bids]

    def _without_dead(self, name: str, reply: Any) -> Any:
        """A script that drops dead holders answers with a pair: its answer, and their lines."""
        if type(reply) is list and len(reply) == 2:
            self._report_dead(name, reply[1])
            return reply[0]
        return reply

    def _report_dead(self, name: str, lines: bytes) -> None:
        for entry in parse_entries(1, lines.decode()):
            if entry.holds:
                self.found_dead(name, entry)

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
        cluster, calls = self._cluster, [call]
        [reply] = cluster.evaluate(how, calls) if cluster else how(self._primary, calls)
        return reply if type(reply) is int else self._checked(reply)

    def _many(self, how: How, calls: list[Command]) -> list[Any]:
        """One round trip for each primary. One that is down fails only its own calls."""
        replies: dict[Command, Any] = {}
        for primary, group in grouped(calls, lambda call: self._locate(call[0])).items():
            cluster = self._cluster
            try:
                results = cluster.evaluate(how, group) if cluster else how(primary, group)
            except LockUnavailable as error:
                results = [LockUnavailable(str(error))] * len(group)
            replies.update(zip(group, results, strict=True))
        return [replies[call] for call in calls]

    def _checked(self, reply: Any) -> Any:
        if not isinstance(reply, Exception):
            return reply
        if isinstance(reply, LockUnavailable):
            raise reply
        if is_withheld(reply):
            raise self._config.withheld(reply)
        raise LockUnavailable(f"Redis answered: {type(reply).__name__}: {reply}")

    def _subscribe(self) -> Subscription:
        primary = self._locate(random.choice(self._keys))  # In a Cluster, any node hears it all.
        with closing(primary.connect()) as connection:
            self._checked(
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
