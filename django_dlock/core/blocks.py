"""Giving each `with` statement its own lease, although many may share one lock object.

Python looks `__exit__` up before it calls `__enter__`, and keeps the result until the statement
ends. So each lookup makes a new callable, and `__enter__` puts its lease into that. The block is
then over exactly when nothing refers to the callable, even if a signal cut its exit short.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from django_dlock.core.lease import Lease

_last_lookup = threading.local()


class Exit:
    """Decorates `method(self, leases, *exc_info)`. `leases` has the statement's lease, if any."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, lock: object, owner: object = None) -> Callable[..., Any]:
        if lock is None:  # ExitStack takes it from the class.
            return lambda lock, *exc_info: self._method(lock, [], *exc_info)
        # Not a bound method: Python drops one of those before it calls the function inside.
        leave = partial(self._method, lock, [])
        _last_lookup.leave = ref(leave)
        return leave


def bind_to_statement(lock: object, lease: Lease) -> bool:
    """Call it first thing in `__enter__`. It returns False if no `with` statement is calling."""
    reference = _last_lookup.__dict__.pop("leave", None)
    leave = reference and reference()
    if not leave or leave.args[0] is not lock:
        return False
    leave.args[1].append(lease)
    lease.end_with(leave)
    return True
