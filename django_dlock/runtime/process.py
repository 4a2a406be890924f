"""The process's clock, and state that a forked child does not share."""

# A first connection imports this. A fork during that import would leave its lock held in the child.
import encodings.idna  # noqa: F401
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

#: A monotonic clock. Linux's usual one stops while the machine sleeps; a store's does not.
now: Callable[[], float] = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)


def per_process[T](factory: Callable[[], T]) -> Callable[[], T]:
    """Return a getter for one lazily made instance per process.

    It goes by pid because uWSGI forks without running Python's fork hooks. The parent's
    instance stays referenced, so that the child never finalises the parent's connections.
    """
    instances: dict[int, T] = {}

    def get() -> T:
        try:
            return instances[os.getpid()]
        except KeyError:
            return instances.setdefault(os.getpid(), factory())

    return get


def spawn(name: str, target: Callable[..., object], *args: Any) -> None:
    threading.Thread(target=target, args=args, name=f"dlock-{name}", daemon=True).start()


def new_token() -> str:
    return os.urandom(16).hex()
