"""Running the script on one primary, and knowing that its replicas have the result."""

import math
import time
from typing import Any

from redis import RedisError, ResponseError
from redis.exceptions import NoPermissionError

from django_dlock.backends.pool import Pool
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.connection import SCRIPT, Command, Connection, Run
from django_dlock.backends.redis.sentinels import Sentinels
from django_dlock.backends.server import Server
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now

CONNECTIONS = 32
REPLICA_TIMEOUT = 1.0
#: How often a write is sent while replicas leave or the primary changes.
ATTEMPTS = 5
#: How long a call waits for the Sentinels to finish a failover.
ELECTION_PATIENCE = 2.0
ELECTION_PAUSE = 0.05

GREETING: list[Command] = [("SCRIPT", "LOAD", SCRIPT), ("INFO", "server")]
INFO: list[Command] = [("INFO", "replication"), ("INFO", "memory")]


class Shortfall(LockUnavailable):
    """The primary did the write, but too few replicas have it."""


class Primary(Server):
    def __init__(self, config: Config, **node: Any) -> None:
        super().__init__(threads=CONNECTIONS // 2)
        self._config = config
        #: The host and port, where they are not the URL's.
        self.node = node
        self._sentinels = Sentinels(config.pool) if config.sentinel else None
        #: The run that was last connected to or inspected.
        self.current = Run(config)
        self.pool = Pool(config.alias, self.breaker, self.connect, (RedisError,), CONNECTIONS)

    def send(self, commands: list[Command]) -> list[Any]:
        return self.pool.call(Connection.send, commands)[1]

    def write(self, commands: list[Command], heard: list[Any] | None = None) -> list[Any]:
        """A write counts if we have lately inspected its server, and the replicas have it too.

        It may have to be sent again. `heard` collects the replies to every attempt.
        """
        for _ in range(ATTEMPTS):
            began, run = now(), self.current
            if began > run.info_due:
                run = self.inspect()
            needed = run.needed
            # WAIT covers only its own connection's writes, so it goes with them.
            wait = [("WAIT", str(needed), f"{REPLICA_TIMEOUT * 1000:.0f}")] if needed else []
            run, replies = self.pool.call(Connection.send, commands + wait)
            count = replies.pop() if needed else 0
            if heard is not None:
                heard += replies
            if began > run.info_due or run.needed > needed:
                self.pool.close()  # A connection that was opened on old news led elsewhere.
            elif (type(count) is int and count >= needed) or _all_refused(replies):
                return replies
            elif self.inspect(waited_on=run) is run and run.needed >= needed:
                problem = f"{needed} replicas had to acknowledge, and the server answered {count}"
                raise Shortfall(str(self._config.alias.unavailable(problem)))
            # A replica has gone, or the primary has changed.
        raise self._config.alias.unavailable("the primary keeps changing")

    def inspect(self, waited_on: Run | None = None) -> Run:
        """Find a server that has not been deposed, and count its replicas."""
        give_up = now() + ELECTION_PATIENCE
        while self._config.needs_info:
            run, (replication, memory) = self.pool.call(Connection.send, INFO)
            if isinstance(replication, ResponseError):
                raise self._no_info(replication)
            online = replication.count(b"state=online")
            elected, doubt = run.address, ""
            if self._sentinels:
                # While our replicas all follow it, only one that we never saw can have taken over.
                presumed = run.address if 0 < run.replicas <= online else None
                elected, doubt = self._sentinels.primary(presumed)
            if elected == run.address and not doubt:
                run.note(online, memory, waited=run is waited_on)
                self.current = run
                return run
            run.info_due = -math.inf
            if elected != run.address:
                self.pool.close()
            if now() > give_up:
                raise self._config.alias.unavailable(doubt or "the primary keeps changing")
            time.sleep(ELECTION_PAUSE if doubt else 0)
        return self.current

    def refuse_eviction(self) -> None:
        run = self.current if now() < self.current.info_due else self.inspect()
        if run.eviction:
            raise self._config.alias.refuse(
                f"this Redis may evict a held lock (maxmemory-policy is {run.eviction}). Set "
                "maxmemory-policy to noeviction or a volatile-* policy, or use another server. "
                'To accept the risk, set "allow_unsafe_storage": True.'
            )

    def connect(self) -> Connection:
        raw: Any = self._config.connection(**self.node)
        address = None
        if self._sentinels:
            address, doubt = self._sentinels.primary()
            if not address:
                raise RedisError(doubt)
            raw.connect_to(address)
        connection = Connection(raw)
        connection.run = known = self.current
        _, (loaded, about) = connection.send(GREETING)
        if isinstance(loaded, ResponseError):
            connection.close()
            raise loaded
        run = Run(self._config, address, about)
        if (run.address, run.id) != (known.address, known.id):
            connection.run = self.current = run
            self.run_id, self.started = run.id, run.started
            if known.id or known.address:
                self.pool.close()  # After a failover the old primary may still take writes.
        return connection

    def _no_info(self, error: Exception) -> Exception:
        if not (isinstance(error, NoPermissionError) or str(error).startswith("unknown")):
            return self._config.alias.unavailable(f"Redis answered: {error}")
        return self._config.alias.refuse(
            f"Redis refused INFO ({error}), which tells us about replicas and eviction. Allow "
            'it, or set "replicas" to a number and "allow_unsafe_storage" to True.'
        )


def _all_refused(replies: list[Any]) -> bool:
    """A refusal or an error promises nothing, so no replica needs to have it."""
    return all(isinstance(reply, list | ResponseError) for reply in replies if reply != b"OK")
