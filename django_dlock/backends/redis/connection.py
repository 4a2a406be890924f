"""One private connection to Redis, and what the server at its end has told us about itself."""

import hashlib
import math
import re
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis import exceptions

from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.sentinels import Address
from django_dlock.runtime.process import now

SCRIPT = files(__package__).joinpath("rules.lua").read_bytes()
#: What comes before the script's key and arguments.
EVALSHA = b"EVALSHA", hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode(), b"1"

#: Errors that a new connection may cure: it looks the primary up and loads the script again.
STALE = (exceptions.ReadOnlyError, exceptions.MasterDownError, exceptions.NoScriptError)

#: How long we trust what a server said about its replicas and its eviction policy.
INFO_INTERVAL = 1.0
RUN = re.compile(rb"run_id:(\w+).*uptime_in_seconds:(\d+)", re.DOTALL)
#: Our records have no Redis expiry, which keeps them from the volatile-* policies.
EVICTING = re.compile(rb"maxmemory_policy:(allkeys\S+)")

#: Bytes and strings, but no numbers: hiredis crashes if a signal handler raises while it is
#: formatting one.
Command = tuple[Any, ...]


class Run:
    """One run of one server. Nothing learnt about it holds for its successor, or after a restart.

    `about` is its INFO server. Where that is forbidden, all that we know of it is its address.
    """

    def __init__(
        self, config: Config, address: Address | None = None, about: object = None
    ) -> None:
        self._config = config
        self.address = address
        found = RUN.search(about) if isinstance(about, bytes) else None
        self.id = found[1].decode() if found else ""
        # Uptime is the difference of two whole seconds.
        self.started = now() - max(int(found[2]) - 1, 0) if found else -math.inf
        #: How many replicas we count on, and how many have to acknowledge a write.
        self.replicas, self.needed = 0, config.replicas or 0
        #: Its eviction policy, if that could drop a held lock.
        self.eviction = ""
        self.info_due = -math.inf if config.needs_info else math.inf

    def note(self, online: int, memory: bytes, waited: bool) -> None:
        """Take in the number of replicas online, and INFO memory.

        A replica that has left may be the new primary, and the old one is the last to hear. So
        fewer are counted on only when we have `waited` for them in vain.
        """
        config = self._config
        policy = EVICTING.search(memory)
        self.eviction = policy[1].decode() if policy and config.checks_storage else ""
        self.replicas = online if waited else max(online, self.replicas)
        self.needed = self.replicas if config.replicas is None else config.replicas
        self.info_due = now() + INFO_INTERVAL


class Connection:
    """redis-py's client would send a command twice behind our back, and costs twice as much."""

    run: Run

    def __init__(self, connection: Any) -> None:
        self.raw = connection
        connection.connect()

    def send(self, commands: list[Command]) -> tuple[Run, list[Any]]:
        """One round trip. Return who answered, and the replies. An error is a reply too."""
        raw, replies, sent = self.raw, [], now()
        try:
            packed = b"".join(map(pack_command, commands))
            raw.send_packed_command([packed], False)
            for _ in commands:
                try:
                    replies.append(raw.read_response())
                except STALE:
                    raise
                except exceptions.ResponseError as error:
                    replies.append(error)
        except exceptions.TimeoutError as error:
            # redis-py takes any TimeoutError for its socket's, even one from a signal handler.
            if error.__context__ and now() - sent < 0.9 * raw.socket_timeout:
                raise error.__context__ from None
            raise
        return self.run, replies

    def close(self) -> None:
        self.raw.disconnect()
