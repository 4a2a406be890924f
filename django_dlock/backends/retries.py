"""Releases that are left to the background, and repeated until the store answers."""

from collections import deque
from collections.abc import Callable

from django_dlock.backends.rules import Bid
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import now
from django_dlock.signals import logger

#: A release is repeated for its lock's ttl, within these limits. Then the lock expires by itself.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 6.0, 300.0


class RetryQueue:
    """The renewer drains it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], object], str, float, float]] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, bid: Bid, release: Callable[[], object], delay: float = 0) -> None:
        patience = min(max(bid.ttl, SHORTEST_PATIENCE), LONGEST_PATIENCE)
        self._queue.append((release, bid.name, now() + delay, now() + patience))

    def drain(self) -> None:
        for _ in range(len(self._queue)):
            release, name, not_before, not_after = item = self._queue.popleft()
            try:
                if now() < not_before:
                    self._queue.append(item)
                elif now() < not_after:
                    release()
            except LockUnavailable:
                self._queue.append(item)
                return
            except Exception as error:
                logger.warning("Could not release the lock %r: %r", name, error)
