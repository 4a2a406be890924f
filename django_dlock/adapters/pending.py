"""Keeping a lock for a step that Django takes after the view has returned."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from django_dlock.adapters import views
from django_dlock.adapters.routines import Heir, drop, mark_idle
from django_dlock.policy.lease import Lease


class PendingCall:
    """Stands in for an object's method, once, and runs it inside a lease that then ends."""

    __slots__ = ("_inner", "lease", "method", "request", "target")

    def __init__(self, lease: Lease, target: Any, method: str, request: Any) -> None:
        self.lease = heir = Heir(lease)
        self.target = target
        self.method = method
        self.request = request = views.djangos_own(request)
        self._inner = vars(target).get(method)  # Another lock's.
        setattr(target, method, self)
        if request is not None and request.resolver_match:
            end_with_request(heir, request)
        # Whoever called the view may take the name again before the call, or never make it.
        heir.parked = True
        heir.step_in()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Rendering may pickle the response for a cache, so nothing of ours can stay on it.
        if self._inner:
            setattr(self.target, self.method, self._inner)
        else:
            delattr(self.target, self.method)
        lease = self.lease
        lease.step_out()
        lease.parked = False
        mark_idle(lease, math.inf)
        return self.run(partial(getattr(self.target, self.method), *args, **kwargs))

    def run(self, call: Callable[[], Any]) -> Any:
        raise NotImplementedError


def end_with_request(lease: Lease, request: Any) -> None:
    """Django closes the request with whichever response it sends, even if that is not ours."""
    request.close = partial(_close_request, request, request.close, weakref.ref(lease))


def _close_request(request: Any, close: Any, reference: weakref.ref[Lease]) -> None:
    vars(request).pop("close", None)  # It refers back to the request.
    if (lease := reference()) and not lease.released:
        drop(lease)
    close()
