"""Wait for a state of another process that it has no way to announce."""

import time
from collections.abc import Callable


def wait_until[T](condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Return the first true result of `condition`, or raise a `TimeoutError` naming `what`."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return result
