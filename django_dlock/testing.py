"""Help for testing code that takes locks. It works on every backend, in sync and async tests."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django_dlock.backends.rules import UNLIMITED, Bid, Refusal
from django_dlock.policy.conf import get_backend
from django_dlock.policy.hold import Hold
from django_dlock.policy.holder import describe
from django_dlock.policy.inspection import force_release, held_locks
from django_dlock.policy.keeper import keeper
from django_dlock.policy.keys import literal_names
from django_dlock.policy.lease import Lease
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import new_token, now
from django_dlock.signals import lock_acquired

__all__ = ["assert_locks_taken", "capture_locks", "clear_locks", "held_by_other", "lose_lock"]


@contextmanager
def held_by_other(
    key: object, *, using: str = "default", limit: int = 1, shared: bool = False
) -> Iterator[None]:
    """Hold a key as another process would: with no re-entry, no signal and no transaction."""
    backend, holder = get_backend(using), describe("function", f"{__name__}.held_by_other")
    ttl = backend.alias.ttl
    places = UNLIMITED if shared and limit == 1 else limit
    with ExitStack() as stack:
        for name in literal_names(key):
            bid, sent = Bid(name, new_token(), ttl, holder, shared, places), now()
            stack.callback(run, backend.release(bid))
            answer = run(backend.acquire(bid))
            if isinstance(answer, Refusal):
                # Not LockBusy, which the test may be expecting from the code under test.
                raise AssertionError(f"The lock {name!r} is held already.")
            bid.fence = answer
            hold = Hold(backend, bid, ttl, sent)
            stack.callback(hold.end)
        yield


def lose_lock(key: object, *, using: str = "default") -> None:
    """Take a lease, or this process's hold on a key, away. Its holder knows at once."""
    holds = key.holds if isinstance(key, Lease) else _own_holds(literal_names(key), using)
    for hold in holds:
        hold.report_loss()
        run(hold.backend.release(hold.bid))


@contextmanager
def capture_locks(using: str | None = None) -> Iterator[list[str]]:
    """Collect the names that this process is granted, in order. Re-entry is no grant."""
    names: list[str] = []

    def collect(name: str, **details: Any) -> None:
        if using in (None, details["using"]):
            names.append(name)

    lock_acquired.connect(collect)
    try:
        yield names
    finally:
        lock_acquired.disconnect(collect)


@contextmanager
def assert_locks_taken(*keys: object, using: str | None = None) -> Iterator[None]:
    """Fail unless the block takes exactly these keys, in this order."""
    expected = [name for key in keys for name in literal_names(key)]
    with capture_locks(using) as taken:
        yield
    if taken != expected:
        raise AssertionError(f"Expected the locks {expected}, but {taken} were taken.")


def clear_locks(using: str | None = None) -> None:
    """Free every lock, whoever holds it. `min_hold` and `detach` outlast a test's rollback."""
    for info in held_locks(using):
        force_release(info)


def _own_holds(names: tuple[str, ...], using: str) -> tuple[Hold, ...]:
    live = filter(None, [reference() for reference in keeper().holds.copy().values()])
    holds = tuple(h for h in live if h.bid.name in names and h.backend.alias.name == using)
    if missing := set(names) - {hold.bid.name for hold in holds}:
        raise AssertionError(f"This process does not hold {sorted(missing)} on {using!r}.")
    return holds
