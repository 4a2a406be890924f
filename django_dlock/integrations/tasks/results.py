"""The result backend, where a delivery that does not run must not write over one that does."""

import functools
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded


def has_ended(task_or_app: Any, task_id: str) -> bool:
    try:
        return bool(task_or_app.AsyncResult(task_id).ready())
    except SoftTimeLimitExceeded:
        raise
    except Exception:  # There is no result backend, or it is down.
        return False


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
