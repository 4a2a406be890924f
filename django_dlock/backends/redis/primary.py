"""Running the script on one primary, and knowing that its replicas have the result."""

import math
import re
import time
from typing import Any

from redis import RedisError, ResponseError

from django_dlock.backends.pool import Pool
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.connection import (
    Command,
    Connection,
    Run,
    is_withheld,
    promotion_in,
)
from django_dlock.backends.redis.sentinels import Address, Sentinels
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

SERVER, REPLICATION, COMMANDS = [
    ("INFO", part) for part in ("server", "replication", "commandstats")
]
FLUSHES = re.compile(rb"cmdstat_flush(?:db|all):calls=(\d+)")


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
            elif is_withheld(count):
                self._do_without_wait(run, count)
            elif self.inspect(waited_on=run) is run and run.needed >= needed:
                problem = f"{needed} replicas had to acknowledge, and the server answered {count}"
                raise Shortfall(str(self._config.alias.unavailable(problem)))
            # A replica has gone, or the primary has changed.
        raise self._config.alias.unavailable("the primary keeps changing")

    def inspect(self, waited_on: Run | None = None) -> Run:
        """Find a server that has not been deposed, and count its replicas."""
        give_up = now() + ELECTION_PATIENCE
        while True:
            run, replies = self.pool.call(Connection.send, [REPLICATION, COMMANDS])
            replication, commands = map(self._info, replies)
            followers = run.count_followers(replication)
            elected, doubt = run.address, ""
            if self._sentinels:
                # While our replicas all follow it, only one that we never saw can have taken over.
                presumed = run.address if 0 < run.replicas <= followers else None
                elected, doubt = self._sentinels.primary(presumed)
            is_over = elected != run.address or promotion_in(replication) != run.promotion
            if not (is_over or doubt):
                run.note(followers, waited=run is waited_on)
                self.current, self.flushes = run, sum(map(int, FLUSHES.findall(commands)))
                return run
            run.info_due = -math.inf
            if is_over:
                self.pool.close()
            if now() > give_up:
                raise self._config.alias.unavailable(doubt or "the primary keeps changing")
            time.sleep(ELECTION_PAUSE if doubt else 0)

    def connect(self) -> Connection:
        node, address = self.node, None
        if self._sentinels:
            address, doubt = self._sentinels.primary()
            if not address:
                raise RedisError(doubt)
            node = {"host": address[0], "port": address[1]}
        raw, known = self._config.connection(**node), self.current
        try:
            connection = Connection(raw, known)
            connection.run = run = self._greet(connection, address)
        except BaseException as error:
            raw.disconnect()
            if is_withheld(error):
                raise self._config.withheld(error) from None
            raise
        if (run.address, run.promotion, run.id) == (known.address, known.promotion, known.id):
            connection.run = known
        else:
            self.current, self.run_id = run, run.id
            if known.id or known.address:
                self.pool.close()  # After a failover the old primary may still take writes.
        return connection

    def _greet(self, connection: Connection, address: Address | None) -> Run:
        """Find out which run it is, and give it its script."""
        _, about = connection.send([SERVER, REPLICATION])
        run = Run(self._config, address, b"".join(map(self._info, about)))
        if not (run.id or self._config.allows_unknown_run):
            raise self._config.alias.refuse(
                "this Redis does not say which run it is (INFO server, run_id), so a restart from "
                "an old snapshot or a failover could give one lock to two holders. Allow INFO, "
                'or set "allow_unsafe_storage": True to accept that.'
            )
        _, [loaded] = connection.send([("SCRIPT", "LOAD", run.script)])
        if isinstance(loaded, ResponseError):
            raise loaded
        return run

    def _info(self, reply: Any) -> bytes:
        if isinstance(reply, ResponseError) and not is_withheld(reply):
            raise self._config.alias.unavailable(f"Redis answered: {reply}")
        return reply if isinstance(reply, bytes) else b""

    def _do_without_wait(self, run: Run, error: object) -> None:
        if self._config.replicas:
            raise self._config.alias.refuse(
                f'this Redis has no WAIT ({error}), so it cannot count replicas. Remove "replicas".'
            )
        run.has_wait, run.replicas, run.needed, run.info_due = False, 0, 0, -math.inf


def _all_refused(replies: list[Any]) -> bool:
    """A refusal or an error promises nothing, so no replica needs to have it."""
    return all(isinstance(reply, list | ResponseError) for reply in replies if reply != b"OK")
