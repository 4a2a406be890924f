"""Keeping a delivery that does not run from writing over the result of the one that does."""

import functools
from typing import Any


def store_nothing_more(task: Any) -> None:
    """Celery stores STARTED, and before 5.7 RETRY, whatever the request says."""
    _heed_silence(task.backend.__class__)
    task.request.dlock_silent = True


@functools.cache
def _heed_silence(backend_class: Any) -> None:
    original = backend_class.store_result

    @functools.wraps(original)
    def store_result(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(kwargs.get("request"), "dlock_silent", False):
            return original(backend, *args, **kwargs)
        return None

    backend_class.store_result = store_result
