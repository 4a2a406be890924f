"""Sentinels that learn of each other quickly."""

from contextlib import suppress

from redis import ResponseError

from lab import SentinelGroup
from tests.faults.operations import ask


def hurry(sentinel, period):
    with suppress(ResponseError):  # Before Redis 7 the test only takes longer.
        ask(sentinel, "SENTINEL", "DEBUG", period, 100)


class QuickGroup(SentinelGroup):
    def _assemble(self):
        super()._assemble()
        for sentinel in self.sentinels:
            hurry(sentinel, "PUBLISH-PERIOD")
