"""A mutex that an exception from a signal handler cannot leave locked."""

import threading
from operator import attrgetter
from typing import Any


class Mutex:
    """Python 3.14 may run a handler between a plain lock's `__enter__` and the `with` block.

    See https://github.com/python/cpython/issues/148874. Handlers run when a Python function
    starts and when a call of a built-in one returns, so neither may happen at the block's edges.
    """

    __slots__ = ("__weakref__", "lock")

    def __init__(self, reentrant: bool = False) -> None:
        self.lock: Any = threading.RLock() if reentrant else threading.Lock()

    def __enter__(self) -> None:
        (_,) = map(self.lock.acquire, (True,))

    __exit__: Any = property(attrgetter("lock.__exit__"))
