"""This process's bids that have not been granted yet, and how a store wakes them."""

import math
import threading
from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from itertools import islice

from django_dlock.runtime.events import Event
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import new_token, now, per_process, spawn
from django_dlock.runtime.workers import BACKGROUND, never_blocks, on_behalf_of
from django_dlock.signals import logger

#: So many of a process's waiters for one name stand in the store's queue. The others wait in the
#: process, and join it by the time at which they first asked.
MOST_QUEUED = 8
#: How long a listener outlives the last waiter.
LINGER = 10.0
RETRY_PAUSE = 1.0

#: Wakes the waiters whose tokens arrive. Yields once it has subscribed, then at least every second.
Subscription = Generator[None]


class Waiters:
    def __init__(self) -> None:
        #: Where stores send the tokens of this process's waiters.
        self.inbox = new_token()[:12]
        self.events: dict[str, Event] = {}
        #: For each lock, the same events in arrival order.
        self.lines: dict[Hashable, dict[str, Event]] = {}
        self._mutex = Mutex(reentrant=True)

    def join(self, lock: Hashable, token: str) -> Event:
        with self._mutex:
            event = self.lines.setdefault(lock, {})[token] = self.events[token] = Event()
        return event

    def has_place(self, lock: Hashable, token: str) -> bool:
        line = self.lines.get(lock, ())
        if len(line) <= MOST_QUEUED:
            return True
        with self._mutex:
            return token in islice(line, MOST_QUEUED)

    def leave(self, lock: Hashable, token: str) -> None:
        """It is safe to repeat."""
        with self._mutex:
            self.events.pop(token, None)
            line = self.lines.get(lock, {})
            line.pop(token, None)
            if not line:
                self.lines.pop(lock, None)
            elif len(line) >= MOST_QUEUED:
                next(islice(line.values(), MOST_QUEUED - 1, None)).set()

    def wake(self, token: str) -> None:
        if event := self.events.get(token):
            event.set()


waiters = per_process(Waiters)


class Listener:
    """One thread that keeps a subscription for all of a store's waiters, while there are any.

    It only saves time: a waiter whose message is lost asks again by itself.
    """

    def __init__(self, subscribe: Callable[[], Subscription]) -> None:
        self._subscribe = subscribe
        self._running = threading.Lock()
        self._live = False
        self._wanted_until = self._next_start = -math.inf

    def listening(self) -> bool:
        """Say whether messages arrive, and see to it that they will."""
        self._wanted_until = now() + LINGER
        if not self._running.locked() and now() > self._next_start:
            self._next_start = now() + RETRY_PAUSE
            spawn("listener", self._listen)
        return self._live

    def close(self) -> None:
        self._wanted_until = -math.inf

    def _listen(self) -> None:
        on_behalf_of.set(BACKGROUND)
        never_blocks.set(True)
        if not self._running.acquire(blocking=False):
            return
        try:
            with closing(self._subscribe()) as subscription:
                for _ in subscription:
                    self._set_live(True)
                    if now() > self._wanted_until:
                        break
        except Exception as error:
            logger.debug("Waiters poll, because listening failed: %r", error)
        finally:
            self._running.release()
            self._set_live(False)

    def _set_live(self, live: bool) -> None:
        if live != self._live:
            self._live = live
            for token in list(waiters().events):  # A message may have gone by.
                waiters().wake(token)
