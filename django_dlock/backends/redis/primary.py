"""Running the script on one primary, and knowing that its replicas have the result."""

import hashlib
import math
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import hiredis
from hiredis import ReplyError
from redis import RedisError

from django_dlock.backends.pool import Pool
from django_dlock.backends.redis.channel import Channel
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.sentinels import Sentinels
from django_dlock.backends.redis.server import RedisServer
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.flows import Blocking, Flow
from django_dlock.runtime.process import now
from django_dlock.runtime.waiting import Bell, Listen

SCRIPT = files(__package__).joinpath("rules.lua").read_bytes()
EVALSHA = b"EVALSHA", hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode(), b"1"

CONNECTIONS = 32
IDLE_TIMEOUT = 60.0
REPLICA_TIMEOUT = 1.0
#: How often a write is sent while replicas leave or the primary changes.
ATTEMPTS = 5
#: How long a call waits for the Sentinels to finish a failover.
ELECTION_PATIENCE = 2.0
ELECTION_PAUSE = 0.05
#: Older servers round a millisecond down to 0, which means for ever.
SHORTEST_BLOCK = 0.002

pack_command: Callable[[Any], bytes] = hiredis.pack_command

ASKING = pack_command(("ASKING",))
SURVEY = pack_command(("INFO", "replication")) + pack_command(("INFO", "memory")), 2, 0
GREETING = pack_command(("SCRIPT", "LOAD", SCRIPT)) + pack_command(("INFO", "server")), 2

#: The script's key and arguments.
Call = tuple[Any, ...]
#: Packed commands, their number, and for how long they may block.
Request = tuple[bytes, int, float]


class Shortfall(LockUnavailable):
    """The primary did the write, but too few replicas have it."""


class Primary:
    def __init__(self, config: Config, **place: Any) -> None:
        self._config = config
        #: The host and port, where they are not the URL's.
        self.place = place
        self._sentinels = Sentinels(config.pool) if config.sentinel else None
        #: The server that was last connected to or surveyed.
        self.server = RedisServer(config)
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
            commands = pack_command((b"BLPOP", block[0], b"%.3f" % max(block[1], SHORTEST_BLOCK)))
            count, blocks_for = 1, math.ceil(block[1])
        for call in calls:
            if asking:
                commands, count = commands + ASKING, count + 1
            commands, count = commands + pack_command(EVALSHA + call), count + 1
        urgent = calls[0][1] == b"renew"
        if not acknowledged or now() < self.server.plain_until:
            return self.pool.call(Channel.request, (commands, count, blocks_for), urgent)
        return self._replicate((commands, count, blocks_for), calls, urgent)

    def _replicate(self, request: Request, calls: list[Call], urgent: bool) -> Flow[list[Any]]:
        """A write counts if the server that did it is a surveyed one, and its replicas have it."""
        for _ in range(ATTEMPTS):
            began, server = now(), self.server
            if began > server.survey_due:
                server = yield from self.survey(urgent)
            if calls[0][1] == b"acquire":
                server.refuse_eviction()
            needed = server.needed
            server, replies = yield from self._ask(_then_wait(request, needed), urgent)
            count = replies.pop() if needed else 0
            refused = all(isinstance(each, list | ReplyError) for each in replies[-len(calls) :])
            if began > server.survey_due or server.needed > needed:
                self.pool.close()  # A connection that was opened on old news led elsewhere.
            elif refused or (type(count) is int and count >= needed):
                return replies
            elif (yield from self.survey(urgent, server)) is server and server.needed >= needed:
                problem = f"{needed} replicas had to acknowledge, and the server answered {count}"
                raise self._config.alias.unavailable(problem, Shortfall)
            self.pool.resends += 1  # A replica has gone, or the primary has changed: ask again.
        raise self._config.alias.unavailable("the primary keeps changing")

    def survey(self, urgent: bool = False, waited_on: object = None) -> Flow[RedisServer]:
        """Find a server that has not been deposed, and count its replicas."""
        give_up = now() + ELECTION_PATIENCE
        while self.server.needs_surveys:
            server, (replication, memory) = yield from self._ask(SURVEY, urgent)
            if isinstance(replication, ReplyError):
                raise self._no_info(replication)
            online = replication.count(b"state=online")
            elected, doubt = server.address, ""
            if self._sentinels:
                # While our replicas all follow it, only one that we never saw can have taken over.
                presumed = server.address if 0 < server.replicas <= online else None
                ask = self._sentinels.primary
                elected, doubt = yield Blocking(self.pool.executor, ask, presumed)
            if elected == server.address and not doubt:
                server.note(online, memory, waited=server is waited_on)
                self.server = server
                return server
            server.survey_due = -math.inf
            if elected != server.address:
                self.pool.close()
            if now() > give_up:
                raise self._config.alias.unavailable(doubt or "the primary keeps changing")
            yield Listen(Bell(), ELECTION_PAUSE if doubt else 0)
        return self.server

    def _ask(self, request: Request, urgent: bool) -> Flow[tuple[RedisServer, list[Any]]]:
        """The server that answered, and its replies."""
        asked = []

        def send(channel: Channel) -> Channel:
            asked.append(channel.server)
            return channel.request(*request)

        replies = yield from self.pool.call(send, (), urgent)
        return asked[-1], replies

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
        met, known = RedisServer(self._config, address, about), self.server
        channel.server = known if (address, met.run_id) == (known.address, known.run_id) else met
        if channel.server is met:
            self.server = met
            self.pool.close()  # After a failover the old primary may still take writes.
        return channel


def _then_wait(request: Request, replicas: int) -> Request:
    """WAIT covers only its own connection's writes, so it has to follow the script."""
    if not replicas:
        return request
    commands, count, blocks_for = request
    wait = pack_command((b"WAIT", replicas, int(REPLICA_TIMEOUT * 1000)))
    return commands + wait, count + 1, blocks_for + REPLICA_TIMEOUT
