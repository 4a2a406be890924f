"""Running the script on one primary, and knowing that its replicas have the result."""

import hashlib
import math
import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import hiredis
from hiredis import ReplyError
from redis import RedisError

from django_dlock.backends.base import Server
from django_dlock.backends.pool import Pool
from django_dlock.backends.redis.channel import Channel
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.sentinels import Address, Sentinels
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Blocking, Flow
from django_dlock.runtime.process import now
from django_dlock.runtime.waiting import Bell, Listen

SCRIPT = files(__package__).joinpath("rules.lua").read_bytes()
EVALSHA = b"EVALSHA", hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode(), b"1"

CONNECTIONS = 32
IDLE_TIMEOUT = 60.0
#: How long we trust what a server said about its replicas and its eviction policy.
SURVEY_INTERVAL = 1.0
REPLICA_TIMEOUT = 1.0
#: How long a call waits for the Sentinels to finish a failover.
ELECTION_PATIENCE = 2.0
ELECTION_PAUSE = 0.05

pack_command: Callable[[Any], bytes] = hiredis.pack_command

ASKING = pack_command(("ASKING",))
SURVEY = pack_command(("INFO", "replication")) + pack_command(("INFO", "memory")), 2
GREETING = pack_command(("SCRIPT", "LOAD", SCRIPT)) + pack_command(("INFO", "server")), 2
RUN = re.compile(rb"run_id:(\w+).*uptime_in_seconds:(\d+)", re.DOTALL)

#: The script's key and arguments.
Call = tuple[Any, ...]


class Shortfall(LockUnavailable):
    """The primary did the write, but too few replicas have it."""


class Primary(Server):
    def __init__(self, config: Config, **place: Any) -> None:
        self._config = config
        #: The host and port, where they are not the URL's.
        self.place = place
        self._sentinels = Sentinels(config.pool) if config.sentinel else None
        self._address: Address | None = None
        #: How many replicas we count on. None until the server has been surveyed.
        self._replicas: int | None = None
        self._eviction = ""
        self._survey_due = -math.inf
        #: Until then a call needs neither a survey nor replicas.
        self._plain_until = -math.inf
        errors = (OSError, RedisError)
        self.pool = Pool(config.alias, self._connect, errors, CONNECTIONS, IDLE_TIMEOUT)

    def evaluate(
        self,
        calls: list[Call],
        acknowledged: bool,
        block: tuple[bytes, float] | None = None,
        asking: bool = False,
    ) -> Flow[list[Any]]:
        """Run the script for each call, in one write. Its replies end the list that comes back.

        `block` is a list to wait on first, and for how long.
        """
        commands, count, blocks_for = b"", 0, 0
        if block:
            commands = pack_command((b"BLPOP", block[0], b"%.3f" % max(block[1], 0.001)))
            count, blocks_for = 1, math.ceil(block[1])
        for call in calls:
            if asking:
                commands, count = commands + ASKING, count + 1
            commands, count = commands + pack_command(EVALSHA + call), count + 1
        urgent = calls[0][1] == b"renew"
        if not acknowledged or now() < self._plain_until:
            return self.pool.call(Channel.request, (commands, count, blocks_for), urgent)
        return self._replicate((commands, count, blocks_for), calls, urgent)

    def _replicate(
        self, request: tuple[bytes, int, float], calls: list[Call], urgent: bool
    ) -> Flow[list[Any]]:
        commands, sent, blocks_for = request
        if now() > self._survey_due:
            yield from self.survey(urgent)
        if calls[0][1] == b"acquire":
            self.refuse_eviction()
        while needed := self._needed():
            # WAIT covers only this connection's own writes, so it has to follow the script.
            wait, run_id = pack_command((b"WAIT", needed, int(REPLICA_TIMEOUT * 1000))), self.run_id
            *replies, count = yield from self.pool.call(
                Channel.request, (commands + wait, sent + 1, blocks_for + REPLICA_TIMEOUT), urgent
            )
            refused = all(isinstance(each, list | ReplyError) for each in replies[-len(calls) :])
            if refused or (type(count) is int and count >= needed):
                return list(replies)
            yield from self.survey(urgent, waited=True)
            if self._needed() >= needed and self.run_id == run_id:
                problem = f"{needed} replicas had to acknowledge, and the server answered {count}"
                raise self._config.alias.unavailable(problem, Shortfall)
            self.pool.resends += 1  # A replica has gone, or the primary has changed: ask again.
        return list((yield from self.pool.call(Channel.request, request, urgent)))

    def survey(self, urgent: bool = False, waited: bool = False) -> Flow[None]:
        """Count the replicas, and see whether the server may evict.

        A replica that has left may be the new primary, and the old one is the last to hear. So
        fewer are counted on only when we have `waited` for them in vain.
        """
        config = self._config
        if config.replicas is not None and not config.checks_storage and not config.sentinel:
            self._survey_due = math.inf
            self._plain_until = -math.inf if config.replicas else math.inf
            return
        online, memory = yield from self._inspect(urgent)
        # Our records have no Redis expiry, which keeps them from the volatile-* policies.
        policy = re.search(rb"maxmemory_policy:(allkeys\S+)", memory)
        self._eviction = policy[1].decode() if policy and config.checks_storage else ""
        self._replicas = online if waited else max(online, self._replicas or 0)
        self._survey_due = now() + SURVEY_INTERVAL
        self._plain_until = -math.inf if self._needed() or self._eviction else self._survey_due

    def refuse_eviction(self) -> None:
        if self._eviction:
            raise self._config.alias.refuse(
                f"this Redis may evict a held lock (maxmemory-policy is {self._eviction}). Set "
                "maxmemory-policy to noeviction or a volatile-* policy, or use another server. "
                'To accept the risk, set "allow_unsafe_storage": True.'
            )

    def _needed(self) -> int:
        strict = self._config.replicas
        return (self._replicas or 0) if strict is None else strict

    def _inspect(self, urgent: bool) -> Flow[tuple[int, bytes]]:
        """The number of replicas and INFO memory, from a server that has not been deposed."""
        give_up = now() + ELECTION_PATIENCE
        while True:
            address = self._address
            replication, memory = yield from self.pool.call(Channel.request, SURVEY, urgent)
            if isinstance(replication, ReplyError):
                raise self._no_info(replication)
            online = replication.count(b"state=online")
            # Nobody can have taken over while all its replicas still follow it.
            if not self._sentinels or 0 < (self._replicas or 0) <= online:
                return online, memory
            elected, doubt = yield Blocking(self.pool.executor, self._sentinels.primary)
            if not doubt and elected == self._address == (address or elected):
                return online, memory
            self._survey_due = self._plain_until = -math.inf
            if elected != self._address:
                self.pool.close()
            if now() > give_up:
                raise self._config.alias.unavailable(doubt or "the primary keeps changing")
            yield Listen(Bell(), ELECTION_PAUSE if doubt else 0)

    def _no_info(self, error: Exception) -> Exception:
        if not str(error).startswith(("NOPERM", "ERR unknown")):
            return self._config.alias.unavailable(f"Redis answered: {error}")
        return self._config.alias.refuse(
            f"Redis refused INFO ({error}), which tells us about replicas and eviction. Allow "
            'it, or set "replicas" to a number and "allow_unsafe_storage" to True.'
        )

    def _connect(self) -> Channel:
        connection: Any = self._config.connection(**self.place)
        address = None
        if self._sentinels:
            address, doubt = self._sentinels.primary()
            if not address:
                raise RedisError(doubt)
            connection.connect_to(address)
        channel = Channel(connection)
        try:
            loaded, about = channel.request(*GREETING).run()
            if isinstance(loaded, ReplyError):
                raise RedisError(str(loaded))
        except BaseException:
            channel.close()
            raise
        # Where INFO is forbidden, all that we know of a server is its address.
        found = RUN.search(about) if isinstance(about, bytes) else None
        run_id = found[1].decode() if found else ""
        if (address, run_id) != (self._address, self.run_id):
            # Uptime is the difference of two whole seconds.
            self.started = now() - max(int(found[2]) - 1, 0) if found else -math.inf
            self._replicas, self._survey_due, self._plain_until = None, -math.inf, -math.inf
            self._address, self.run_id = address, run_id
            self.pool.close()  # After a failover the old primary may still take writes.
        return channel
