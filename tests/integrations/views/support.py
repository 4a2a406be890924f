import asyncio
from contextlib import contextmanager

from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import TemplateResponse

from django_dlock import current_lease, distributed_lock, held_locks


def held():
    return sorted(info.name for info in held_locks())


def report():
    """A response that says which locks were held while it was made."""
    return HttpResponse(",".join(held()))


def rows():
    for _ in range(2):
        yield f"{current_lease().name};"


async def async_rows():
    for row in rows():
        await asyncio.sleep(0)
        yield row


def stream(request, pk=7):
    return StreamingHttpResponse(rows())


def async_stream(request, pk=7):
    return StreamingHttpResponse(async_rows())


def page(request, pk=7, call=lambda: ",".join(held())):
    return TemplateResponse(request, engines["django"].from_string("{{ call }}"), {"call": call})


@contextmanager
def busy(name):
    lease = distributed_lock(name).acquire()
    try:
        yield
    finally:
        lease.release()


async def eventually(condition):
    async with asyncio.timeout(5):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Visit:
    """One request to Django's ASGI handler, from a client that can hang up or fail."""

    def __init__(self, path="/7", fail_at=None):
        self.body = b""
        self._fail_at = fail_at
        self._incoming = asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": path, "headers": []}
        self.task = asyncio.create_task(ASGIHandler()(scope, self._incoming.get, self._send))

    def hang_up(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def _send(self, message):
        if message["type"] == self._fail_at:
            raise ConnectionResetError
        self.body += message.get("body", b"")
