"""One private connection to Redis, and what the server at its end has told us about itself."""

import hashlib
import math
import re
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis import exceptions

from django_dlock.backends.grace import GRACE, LOOK_INTERVAL
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.sentinels import Address
from django_dlock.backends.rules import micros
from django_dlock.runtime.process import now

SCRIPT = "".join(
    files(__package__).joinpath(each).read_text() for each in ("mark.lua", "rules.lua")
)

#: Errors that a new connection may cure: it looks the primary up and loads the script again.
STALE = (exceptions.ReadOnlyError, exceptions.MasterDownError, exceptions.NoScriptError)

#: How long we trust what a server said about its replicas and about being the primary.
INFO_INTERVAL = LOOK_INTERVAL
RUN_ID = re.compile(rb"run_id:(\w+)")
#: It changes whenever a replica is promoted, which may happen twice to one process.
PROMOTION = re.compile(rb"master_replid2:(\w+)")
#: A replica is listed as online while it still loads its snapshot, but has acknowledged nothing.
FOLLOWER = re.compile(rb"state=online,offset=[1-9]")
WITHHELD = re.compile(
    r"(?i)no permissions|unknown (redis )?(sub)?command|can't run this|ACL failure"
)

#: A command, or a call of the script, which begins with its key in bytes. Neither has numbers:
#: hiredis crashes if a signal handler raises while it is formatting one.
Command = tuple[Any, ...]


class Run:
    """One server's time as the primary. Nothing learnt about it holds for the next one.

    `about` is its INFO. Where that is forbidden, all that we know of it is its address.
    """

    def __init__(self, config: Config, address: Address | None = None, about: bytes = b"") -> None:
        self._config = config
        self.address = address
        self.promotion = promotion_in(about)
        process = RUN_ID.search(about)
        self.id = f"{process[1][:16].decode()}.{self.promotion}" if process else ""
        # With the run in its text, the script cannot be used for another run by mistake.
        self.script = f"local RUN, GRACE = '{self.id or '-'}', {micros(GRACE)}\n{SCRIPT}".encode()
        sha = hashlib.sha1(self.script, usedforsecurity=False).hexdigest()
        self.evalsha = b"EVALSHA", sha.encode(), b"1"
        #: How many replicas we count on, and how many have to acknowledge a write.
        self.replicas, self.needed = 0, config.replicas or 0
        self.has_wait = True
        self.info_due = -math.inf

    def count_followers(self, replication: bytes) -> int:
        return len(FOLLOWER.findall(replication)) if self.has_wait else 0

    def note(self, followers: int, waited: bool) -> None:
        """Take in the number of replicas that follow.

        A replica that has left may be the new primary, and the old one is the last to hear. So
        fewer are counted on only when we have `waited` for them in vain.
        """
        wanted = self._config.replicas
        self.replicas = followers if waited else max(followers, self.replicas)
        self.needed = self.replicas if wanted is None else wanted
        self.info_due = now() + INFO_INTERVAL


def promotion_in(info: bytes) -> str:
    found = PROMOTION.search(info)
    return found[1][:16].decode() if found else ""


def is_withheld(reply: object) -> bool:
    """Whether the server forbids a command or lacks it, be it inside the script or not."""
    return isinstance(reply, exceptions.ResponseError) and bool(WITHHELD.search(str(reply)))


class Connection:
    """redis-py's client would send a command twice behind our back, and costs twice as much."""

    def __init__(self, connection: Any, run: Run) -> None:
        self.raw = connection
        self.run = run
        connection.connect()

    def send(self, commands: list[Command]) -> tuple[Run, list[Any]]:
        """One round trip. Return who answered, and the replies. An error is a reply too."""
        raw, replies, sent, evalsha = self.raw, [], now(), self.run.evalsha
        try:
            packed = b""
            for command in commands:
                whole: Any = evalsha + command if type(command[0]) is bytes else command
                packed += pack_command(whole)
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
