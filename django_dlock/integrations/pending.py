"""Keeping a lock for a step that Django takes after the view has returned."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from django_dlock.core.lease import Lease
from django_dlock.db.patches import asgi_request
from django_dlock.integrations import views
from django_dlock.integrations.routines import drop, prolong


class PendingCall:
    """Stands in for an object's method, once, and runs it inside a lease that then ends."""

    __slots__ = ("_inner", "lease", "method", "request", "target")

    def __init__(self, lease: Lease, target: Any, method: str, request: Any) -> None:
        self.lease = rest = prolong(lease)
        self.target = target
        self.method = method
        self.request = request = views.djangos_own(request)
        self._inner = vars(target).get(method)  # Another lock's.
        setattr(target, method, self)
        if request is not None and request.resolver_match:
            end_with_request(rest, request)
        # Whoever called the view may take the name again before the call, or never make it.
        rest.parked = True
        rest.step_in()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Rendering may pickle the response for a cache, so nothing of ours can stay on it.
        if self._inner:
            setattr(self.target, self.method, self._inner)
        else:
            delattr(self.target, self.method)
        lease = self.lease
        lease.step_out()
        lease.parked = False
        return self.run(partial(getattr(self.target, self.method), *args, **kwargs))

    def run(self, call: Callable[[], Any]) -> Any:
        raise NotImplementedError


def end_with_request(lease: Lease, request: Any) -> None:
    """Django closes the request with whichever response it sends, even if that is not ours."""
    request.close = partial(_close_request, request, request.close, weakref.ref(lease))
    # Under ASGI it closes nothing if the client has gone.
    if served := asgi_request.get():
        served.add_done_callback(partial(_drop_if_idle, weakref.ref(lease)))


def _drop_if_idle(reference: weakref.ref[Lease], _served: object) -> None:
    if (lease := reference()) and (lease.parked or lease.owner is None):
        drop(lease)


def _close_request(request: Any, close: Any, reference: weakref.ref[Lease]) -> None:
    vars(request).pop("close", None)  # It refers back to the request.
    if (lease := reference()) and not lease.released:
        drop(lease)
    close()
