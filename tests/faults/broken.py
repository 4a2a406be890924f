"""A lock with deliberate flaws, to show that the checker finds them."""

from django_dlock.backends.redis import RedisBackend
from django_dlock.backends.rules import Refusal
from tests.faults.topologies import Single


class BrokenBackend(RedisBackend):
    forgets = False

    def acquire(self, bid):
        if bid.name.startswith("long:"):
            bid.ttl *= 1000  # Seconds taken for milliseconds.
        answer = super().acquire(bid)
        # A refusal taken for a grant, with a fence to match.
        return 1 if isinstance(answer, Refusal) and bid.name.startswith("brief:") else answer

    def release(self, bid):
        super().release(bid)
        return True

    def renew(self, bids):
        return [True] * len(bids)


class Broken(Single):
    """Its clients also leave out the guard of atomic=True."""

    guarding = False

    def start(self):
        super().start()
        self.dlock["default"]["BACKEND"] = f"{__name__}.BrokenBackend"
