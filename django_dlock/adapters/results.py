"""Keeping a lock while a function's result still has work to do.

Django does not always close a response. So its lock also ends with the request, and when nothing
refers to the response any more.
"""

import math
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Generator, Iterable
from contextlib import AsyncContextDecorator, ContextDecorator, suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from django.http import StreamingHttpResponse
from django.template.response import SimpleTemplateResponse

from django_dlock.adapters import views
from django_dlock.adapters.routines import Heir, Inside, aiterate, drop, iterate, mark_idle
from django_dlock.policy.lease import Lease

_ROUTINES = (CoroutineType, GeneratorType, AsyncGeneratorType)
_MANAGERS = (ContextDecorator, AsyncContextDecorator)
_LAZY = (SimpleTemplateResponse, StreamingHttpResponse, *_ROUTINES, *_MANAGERS)
_END = object()


def extend(lease: Lease, result: Any, request: Any) -> Any:
    """Give an unfinished result a lease of its own on the same locks."""
    if not issubclass(type(result), _LAZY) or lease.released:
        return result
    if isinstance(result, SimpleTemplateResponse):
        if not result.is_rendered:
            _Rendering(Heir(lease), result, request)
        return result
    if isinstance(result, StreamingHttpResponse):
        _hold_while_streaming(Heir(lease), result, request)
        return result
    if isinstance(result, _MANAGERS):
        if not hasattr(result, "gen"):
            return result
        raise TypeError(
            "@distributed_lock must stand below @contextmanager, directly above the generator. "
            "Above it, the block would run unlocked."
        )
    if lease.guard:
        raise TypeError("atomic cannot guard a function that returns a coroutine or generator.")
    if isinstance(result, CoroutineType):
        return _await(Heir(lease), result, request)
    return (iterate if isinstance(result, GeneratorType) else aiterate)(Heir(lease), result)


async def _await(lease: Lease, coroutine: Awaitable[Any], request: Any) -> Any:
    mark_idle(lease, math.inf)
    async with lease:
        return extend(lease, await coroutine, request)


def _end_with_request(lease: Lease, request: Any) -> None:
    """Django closes the request with whichever response it sends, even if that is not ours."""
    request.close = partial(_close_request, request, request.close, weakref.ref(lease))


def _close_request(request: Any, close: Any, reference: weakref.ref[Lease]) -> None:
    vars(request).pop("close", None)  # It refers back to the request.
    if (lease := reference()) and not lease.released:
        drop(lease)
    close()


class _Rendering:
    """Stands in for a response's render(), once."""

    __slots__ = ("_inner", "_lease", "_response")

    def __init__(self, lease: Heir, response: Any, request: Any) -> None:
        self._lease = lease
        self._response = response
        self._inner = response.__dict__.get("render")  # Another lock's.
        response.render = self.render
        response._resource_closers.append(self.close)
        request = views.djangos_own(request)
        if request is not None and request.resolver_match:
            _end_with_request(lease, request)
        # Whoever called the view may take the name again before rendering, or never render.
        lease.parked = True
        lease.step_in()

    def render(self) -> Any:
        response = self._response
        # Rendering may pickle the response for a cache, so nothing of ours can stay on it.
        if self._inner:
            response.render = self._inner
        else:
            del response.render
        with suppress(ValueError):  # The response has been closed.
            response._resource_closers.remove(self.close)
        lease = self._lease
        lease.step_out()
        lease.parked = False
        mark_idle(lease, math.inf)
        with lease:
            return response.render()

    def close(self) -> None:
        drop(self._lease)


def _hold_while_streaming(lease: Lease, response: Any, request: Any) -> None:
    if request is not None:
        _end_with_request(lease, views.djangos_own(request))
    # Setting streaming_content would keep a FileResponse from using the server's sendfile().
    if response.is_async:
        response._iterator = aiterate(lease, _aread(lease, response._iterator))
    else:
        response._iterator = iterate(lease, _read(lease, response._iterator))
    closers = response._resource_closers
    closers[:] = [partial(_close_stream, lease, closers.copy())]


def _read(lease: Lease, chunks: Iterable[Any]) -> Generator[Any, None, None]:
    iterator = iter(chunks)
    try:
        while not lease.released and (chunk := next(iterator, _END)) is not _END:
            yield chunk
    except GeneratorExit:
        if isinstance(iterator, GeneratorType):
            iterator.close()
        raise


async def _aread(lease: Lease, chunks: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    iterator = aiter(chunks)
    try:
        while not lease.released and (chunk := await anext(iterator, _END)) is not _END:
            yield chunk
    except GeneratorExit:
        if isinstance(iterator, AsyncGeneratorType):
            await iterator.aclose()
        raise


def _close_stream(lease: Lease, closers: list[Any]) -> None:
    """Closing runs the `finally` of the response's generator, which is part of the work."""
    try:
        with Inside(lease):
            for close in closers:
                with suppress(Exception):  # As Django does.
                    close()
    finally:
        drop(lease)
