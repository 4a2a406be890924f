"""How a store tells the waiters in this process that their turn has come."""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from django_dlock.backends.rules import Bid
from django_dlock.runtime.process import new_token, now, per_process, spawn
from django_dlock.signals import logger

#: How long a listener outlives the last waiter.
LINGER = 10.0
RETRY_PAUSE = 1.0

#: Yields the tokens that arrive: first when it has subscribed, then at least twice a second.
Subscription = Generator[Iterable[str], None, None]


class Inbox:
    def __init__(self) -> None:
        self.address = new_token()[:12]
        #: The bids being made, by token.
        self.bids: dict[str, Bid] = {}

    def ring(self, token: str) -> None:
        bid = self.bids.get(token)
        if bid:
            bid.ring()


inbox = per_process(Inbox)


class Listener:
    """One thread and one connection that serve any number of waiters, while there are any.

    It only saves time: a waiter whose message is lost asks again by itself.
    """

    def __init__(self, subscribe: Callable[[str], Subscription]) -> None:
        self._subscribe = subscribe
        self._dormant = [True]  # A list, so that exactly one thread can pop it.
        self._live = False
        self._wanted_until = -math.inf
        self._not_before = -math.inf

    def listening(self) -> bool:
        """Say whether messages arrive, and see to it that they will."""
        self._wanted_until = now() + LINGER
        if not self._live and now() > self._not_before:
            try:
                self._dormant.pop()
            except IndexError:
                return False
            try:
                spawn("listener", self._listen)
            except RuntimeError:  # No thread to be had just now.
                self._dormant.append(True)
        return self._live

    def close(self) -> None:
        self._wanted_until = -math.inf

    def _listen(self) -> None:
        local = inbox()
        try:
            with closing(self._subscribe(local.address)) as subscription:
                for tokens in subscription:
                    # At first ring everybody, since a message may have gone by.
                    was_live, self._live = self._live, True
                    for token in tokens if was_live else list(local.bids):
                        local.ring(token)
                    if now() > self._wanted_until:
                        break
        except Exception as error:
            logger.debug("Waiters poll, because listening failed: %r", error)
            self._not_before = now() + RETRY_PAUSE
        finally:
            self._live = False
            self._dormant.append(True)
