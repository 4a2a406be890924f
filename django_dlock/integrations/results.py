"""Keeping a lock while a function's result still has work to do.

Django does not always close a response. So its lock also ends with the request, and when nothing
refers to the response any more.
"""

from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from contextlib import AsyncContextDecorator, ContextDecorator, suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from django.http import StreamingHttpResponse
from django.template.response import SimpleTemplateResponse

from django_dlock.core.lease import Lease
from django_dlock.integrations import views
from django_dlock.integrations.pending import PendingCall, end_with_request
from django_dlock.integrations.requests import Serving
from django_dlock.integrations.routines import Inside, aiterate, drop, iterate, prolong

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
            _Rendering(lease, result, request)
        return result
    if isinstance(result, StreamingHttpResponse):
        _hold_while_streaming(prolong(lease), result, request)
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
        return _await(prolong(lease), result, request)
    return (iterate if isinstance(result, GeneratorType) else aiterate)(prolong(lease), result)


async def _await(lease: Lease, coroutine: Awaitable[Any], request: Any) -> Any:
    async with lease:
        with Serving(lease, request):
            return extend(lease, await coroutine, request)


class _Rendering(PendingCall):
    __slots__ = ()

    def __init__(self, lease: Lease, response: Any, request: Any) -> None:
        PendingCall.__init__(self, lease, response, "render", request)
        response._resource_closers.append(self.close)

    def run(self, call: Callable[[], Any]) -> Any:
        with suppress(ValueError):  # The response has been closed.
            self.target._resource_closers.remove(self.close)
        with self.lease, Serving(self.lease, self.request):
            return call()

    def close(self) -> None:
        drop(self.lease)


def _hold_while_streaming(lease: Lease, response: Any, request: Any) -> None:
    if request is not None:
        end_with_request(lease, views.djangos_own(request))
    # Setting streaming_content would keep a FileResponse from using the server's sendfile().
    if response.is_async:
        response._iterator = aiterate(lease, _aread(lease, response._iterator))
    else:
        response._iterator = iterate(lease, _read(lease, response._iterator))
    closers = response._resource_closers
    closers[:] = [partial(_close_stream, lease, closers.copy())]


def _read(lease: Lease, chunks: Iterable[Any]) -> Generator[Any]:
    iterator = iter(chunks)
    try:
        while not lease.released and (chunk := next(iterator, _END)) is not _END:
            yield chunk
    except GeneratorExit:
        if isinstance(iterator, GeneratorType):
            iterator.close()
        raise


async def _aread(lease: Lease, chunks: AsyncIterable[Any]) -> AsyncGenerator[Any]:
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
