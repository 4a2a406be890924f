"""Signals about this process's locks. The sender is the backend's class.

Every signal carries `name` and `using`. Times are in seconds.
"""

import logging
from typing import Any

from django.dispatch import Signal

__all__ = ["lock_acquired", "lock_busy", "lock_lost", "lock_released"]

#: Also carries `fence` and `waited`.
lock_acquired = Signal()
#: Also carries `fence` and `held`.
lock_released = Signal()
#: Also carries `waited`.
lock_busy = Signal()
#: Also carries `fence` and `held`.
lock_lost = Signal()

#: Not public: for the history. See `Alias.report`.
trouble = Signal()

logger = logging.getLogger("django_dlock")


def announce(signal: Signal, sender: type, **details: Any) -> None:
    """Send a signal so that no receiver can disturb the lock."""
    try:
        signal.send_robust(sender, **details)
    except Exception:
        # send_robust() itself fails on an async receiver in a thread that has an event loop, and
        # while it logs the error of a receiver that has no __qualname__.
        logger.exception("A lock signal was not delivered. Receivers must be plain functions.")
