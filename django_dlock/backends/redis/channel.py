"""One Redis connection that serves threads and any event loop.

redis-py opens it: addresses, TLS, credentials, Sentinel. After that hiredis packs and parses
straight on its socket. That is much faster than a client call, never sends anything twice behind
our back, and needs no second set of connections for each event loop.
"""

import asyncio
import select
import socket
import struct
from contextlib import suppress
from typing import Any, cast

from hiredis import ProtocolError, Reader, ReplyError
from redis.connection import AbstractConnection

from django_dlock.backends.pool import Connection
from django_dlock.backends.redis.server import RedisServer
from django_dlock.runtime.flows import Flow, Step, settle

#: Errors that a new connection may cure: it looks the primary up and loads the script again.
STALE = ("READONLY", "UNBLOCKED", "MASTERDOWN", "NOSCRIPT")
DRAIN_TIMEOUT = 0.25


class Channel(Connection, Step):
    """Also the step that reads the replies to the last `request`. Errors come back as values."""

    server: RedisServer

    def __init__(self, connection: AbstractConnection) -> None:
        connection.connect()  # type: ignore[no-untyped-call]
        self._connection = connection
        self._socket: Any = cast("Any", connection)._sock
        self._reader = Reader()
        self._usual_timeout = float(self._socket.gettimeout())
        self.patience = 0.9 * self._usual_timeout
        # Neither TLS nor gevent. The kernel's timeouts then save a poll() before every call.
        self._plain = type(self._socket).__module__ == "socket"
        self._limit_to(self._usual_timeout)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._error: OSError | None = None
        self._blocks_for = 0.0
        self._expected = 0
        self._replies: list[Any] = []

    def request(self, commands: bytes, count: int, blocks_for: float = 0) -> "Channel":
        """Send `count` packed commands. The server may take `blocks_for` on purpose."""
        if blocks_for > self._blocks_for:
            self._blocks_for = blocks_for
            self._limit_to(self._usual_timeout + blocks_for)
        self._expected, self._replies = count, []
        self._socket.sendall(commands)
        return self

    def run(self, once: bool = False) -> Any:
        """With `once`, read the socket once, and return None if more is to come."""
        reader, replies = self._reader, self._replies
        if self._error:
            raise self._error
        while len(replies) != self._expected:
            try:
                data = self._socket.recv(16384)
            except BlockingIOError:
                raise TimeoutError("timed out") from None
            if not data:
                raise ConnectionResetError("the server closed the connection")
            reader.feed(data)
            while (reply := reader.gets()) is not False:
                if type(reply) is ReplyError and str(reply).startswith(STALE):
                    raise ConnectionAbortedError(str(reply))
                replies.append(reply)
                if len(replies) == self._expected:
                    return replies
            if once:
                return None
        return replies

    async def arun(self) -> list[Any]:
        loop = asyncio.get_running_loop()
        descriptor = self._socket.fileno()
        while True:
            woken: asyncio.Future[None] = loop.create_future()
            loop.add_reader(descriptor, settle, woken)
            timer = loop.call_later(self._timeout, settle, woken)
            try:
                await woken
            finally:
                timer.cancel()
                loop.remove_reader(descriptor)
                if self._plain:
                    self._socket.setblocking(True)  # uvloop has changed that.
            if loop.time() >= timer.when() - 0.02 and not self._poll.poll(0):
                raise TimeoutError("timed out")
            if self.run(once=True):
                return self._replies

    def ready(self, timeout: float) -> bool:
        try:
            while len(self._replies) != self._expected:
                if not self._poll.poll(timeout * 1000):
                    return False
                self.run(once=True)
        except OSError as error:
            self._error = error
        return True

    def drain(self) -> Flow[None]:
        """Hang up our half. The server runs what it has, drops what is blocked, and closes."""
        with suppress(OSError, ProtocolError):
            self._socket.shutdown(socket.SHUT_WR)
            self._limit_to(DRAIN_TIMEOUT)
            self._expected = -1
            while True:
                with suppress(asyncio.CancelledError):  # The first one is still on its way.
                    yield self

    def close(self) -> None:
        self._connection.disconnect()  # type: ignore[no-untyped-call]

    def _limit_to(self, timeout: float) -> None:
        self._timeout = timeout
        if self._plain:
            self._socket.setblocking(True)
            limit = struct.pack("ll", *divmod(int(timeout * 1e6), 1_000_000))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, limit)
        else:
            self._socket.settimeout(timeout)
