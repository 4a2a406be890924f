"""A TCP proxy that fails on request, the ways a network does."""

import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from .ports import HOST, PortClaim

#: For `blackhole_at`. On MySQL, django_dlock commits under a short lease by turning autocommit on.
COMMIT = rb"\bCOMMIT\b|autocommit = IF\(UTC"


@dataclass(eq=False)
class _Link:
    client: socket.socket
    server: socket.socket
    lost_replies: bool = False
    severed: bool = False

    def sever(self) -> None:
        self.severed = True
        _shut_down(self.client)
        _shut_down(self.server)


def _shut_down(connection: socket.socket) -> None:
    # Unlike close(), this wakes a blocked reader, and works though a forked child has a copy.
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards its own `port` to the loopback `target_port`. Faults last until `heal()`."""

    host = HOST

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._claim = PortClaim()
        self.port = self._claim.number
        self._changed = threading.Condition()
        self._listener: socket.socket | None = None
        self._acceptor: threading.Thread | None = None
        self._links: set[_Link] = set()
        self._delay = 0.0
        self._silent = False
        self._dropping_replies = False
        self._last_request: tuple[bytes, threading.Event] | None = None
        #: How many times clients have sent something.
        self.requests = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> Self:
        with self._changed:
            if self._listener is None:
                self._listener = socket.create_server((HOST, self.port), backlog=512)
                self._listener.settimeout(0.2)  # Only Linux wakes accept() on shutdown.
                self._acceptor = threading.Thread(
                    target=self._accept, args=[self._listener], name="proxy", daemon=True
                )
                self._acceptor.start()
        return self

    def close(self) -> None:
        self.cut()
        self._claim.release()

    def cut(self) -> None:
        """Close every connection and refuse new ones. What was held back is lost."""
        with self._changed:
            if self._listener:
                _shut_down(self._listener)
            self._listener = None
            for link in self._links:
                link.sever()
            self._changed.notify_all()
        if self._acceptor:
            self._acceptor.join()

    def blackhole(self) -> None:
        """Pass nothing either way. As with TCP's retransmissions, it arrives after `heal()`."""
        self._silent = True

    def blackhole_at(self, request: bytes) -> threading.Event:
        """Go silent just before a request that matches this pattern. The event says when."""
        self._last_request = request, (reached := threading.Event())
        return reached

    def delay(self, seconds: float) -> None:
        """Hold what passes, in each direction: a round trip grows by twice `seconds`."""
        self._delay = seconds

    def drop_replies(self) -> None:
        """Deliver requests, those held back too, and discard the answers."""
        with self._changed:
            self._dropping_replies, self._silent = True, False
            self._changed.notify_all()

    def heal(self) -> None:
        """End all faults. A connection that lost a reply is closed, since TCP never skips bytes."""
        with self._changed:
            self._delay, self._last_request = 0, None
            self._silent = self._dropping_replies = False
            for link in self._links:
                if link.lost_replies:
                    link.sever()
            self._changed.notify_all()
        self.start()

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while self._listener is listener:
                with suppress(OSError):
                    client, _ = listener.accept()
                    threading.Thread(
                        target=self._serve, args=[client, listener], name="proxy", daemon=True
                    ).start()

    def _serve(self, client: socket.socket, listener: socket.socket) -> None:
        link = _Link(client, socket.socket())
        with link.client, link.server, suppress(OSError):
            try:
                link.server.connect((HOST, self.target_port))
                for end in (link.client, link.server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._changed:
                    if self._listener is not listener:  # Cut while we were connecting.
                        return
                    self._links.add(link)
                replies = threading.Thread(
                    target=self._pump, args=[link, link.server, client], name="proxy", daemon=True
                )
                replies.start()
                self._pump(link, client, link.server)
                replies.join()
            finally:
                with self._changed:
                    self._links.discard(link)
                link.sever()

    def _see_request(self, data: bytes) -> None:
        self.requests += 1
        if self._last_request and re.search(self._last_request[0], data):
            self._silent = True
            self._last_request[1].set()

    def _pump(self, link: _Link, source: socket.socket, sink: socket.socket) -> None:
        try:
            while True:
                data = source.recv(1 << 16)
                if self._delay:
                    time.sleep(self._delay)
                with self._changed:
                    if data and source is link.client:
                        self._see_request(data)
                    self._changed.wait_for(lambda: link.severed or not self._silent)
                    if link.severed:
                        return
                    if data and source is link.server and self._dropping_replies:
                        link.lost_replies = True
                        continue
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)
        except OSError:
            link.sever()
