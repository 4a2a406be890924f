"""Loopback ports that stay ours even while their server is down.

Binding port 0 and closing it would leave the number free for another test process, or for any
outgoing connection, to take. So numbers come from below the kernel's ephemeral range, and each
is claimed by binding the UDP port of the same number, which the kernel frees when we exit.
"""

import random
import socket

HOST = "127.0.0.1"
CLUSTER_BUS_OFFSET = 10_000
_CANDIDATES = range(12_000, 22_000)


class PortClaim:
    """A free TCP port, and the one above it that a Redis Cluster node would use as its bus."""

    def __init__(self) -> None:
        # Not the shared generator: test processes often seed it alike.
        for number in random.SystemRandom().sample(_CANDIDATES, 200):
            self._marker = socket.socket(type=socket.SOCK_DGRAM)
            try:
                self._marker.bind((HOST, number))
                for tcp_port in (number, number + CLUSTER_BUS_OFFSET):
                    with socket.socket() as probe:
                        probe.bind((HOST, tcp_port))
            except OSError:
                self._marker.close()
            else:
                self.number = number
                return
        raise OSError(f"No free loopback port in {_CANDIDATES}.")

    def release(self) -> None:
        self._marker.close()
