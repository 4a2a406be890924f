"""Help for testing code that takes locks. It works on every backend, in sync and async tests."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django_dlock.backends.rules import UNLIMITED, Bid
from django_dlock.core.acquire import wait_for
from django_dlock.core.grant import Grant, drop_remainders, registry
from django_dlock.core.holder import describe
from django_dlock.core.keys import literal_names
from django_dlock.core.lease import Lease
from django_dlock.core.listing import force_release, list_locks
from django_dlock.core.scopes import current_scope, stored_name
from django_dlock.core.settings import get_backend
from django_dlock.errors import LockBusy
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import new_token
from django_dlock.signals import lock_acquired

__all__ = ["assert_locks_taken", "capture_locks", "clear_locks", "held_by_other", "lose_lock"]


@contextmanager
def held_by_other(
    key: object, *, using: str = "default", limit: int = 1, shared: bool = False
) -> Iterator[None]:
    """Grant a key as another process would: with no re-entry, no signal and no transaction."""
    backend, holder = get_backend(using), describe("function", f"{__name__}.held_by_other")
    places = UNLIMITED if shared and limit == 1 else limit
    lease = Lease()
    with ExitStack() as stack:
        for name in _stored_names(key, using):
            bid = Bid(name, new_token(), backend.alias.ttl, holder, shared, places)
            grant = Grant(backend, bid, lease)
            stack.callback(backend.release, bid)
            stack.callback(grant.hand_on)
            try:
                run(wait_for(grant, give_up=-math.inf))
            except LockBusy:  # The test may be expecting that from the code under test.
                raise AssertionError(f"The lock {grant.name!r} is held already.") from None
        yield


def lose_lock(key: object, *, using: str = "default") -> None:
    """Take a lease, or this process's hold on a key, away. Its holder knows at once."""
    for grant in key.grants if isinstance(key, Lease) else _own_grants(key, using):
        grant.report_loss()
        grant.backend.release(grant.bid)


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
    """Free every lock that this process took. `min_hold` and `detach` outlast a test's rollback."""
    drop_remainders()
    listing = list_locks(using, scope="")
    for info in listing.locks:
        if info.holder.is_this_process:
            force_release(info)
    for error in listing.failures.values():
        raise error


def _stored_names(key: object, using: str) -> list[str]:
    scope = current_scope(get_backend(using).alias)
    return [stored_name(scope, name) for name in literal_names(key)]


def _own_grants(key: object, using: str) -> list[Grant]:
    names = _stored_names(key, using)
    held = [g for g in registry().grants.copy().values() if g.due < math.inf and g.users()]
    grants = [g for g in held if g.bid.name in names and g.backend.alias.name == using]
    if missing := set(literal_names(key)) - {grant.name for grant in grants}:
        raise AssertionError(f"This process does not hold {sorted(missing)} on {using!r}.")
    return grants
