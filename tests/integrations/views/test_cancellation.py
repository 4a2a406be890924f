"""A cancelled view keeps its lock for as long as the work that it began goes on."""

import asyncio
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.http import HttpResponse, StreamingHttpResponse

from django_dlock import distributed_lock
from tests.integrations.views.support import Visit, eventually, held, page, stream

pytestmark = pytest.mark.usefixtures("memory_store", "no_collector")

lock = distributed_lock("export", wait=0)


class Work:
    """Sync work that goes on until it is told to finish."""

    def __init__(self):
        self.began, self.finish = threading.Event(), threading.Event()
        self.held_at_the_end = None

    def __call__(self):
        self.began.set()
        self.finish.wait(20)
        self.held_at_the_end = held()

    async def abandon(self, again=False):
        visit = Visit()
        await eventually(self.began.is_set)
        visit.hang_up()
        await asyncio.sleep(0.05)  # Time for the lock to go too early.
        if again:
            for task in asyncio.all_tasks():
                if "process_request" in repr(task.get_coro()) or task is visit.task:
                    task.cancel()
            await asyncio.sleep(0.05)
        self.finish.set()
        await asyncio.wait([visit.task])
        await eventually(lambda: self.held_at_the_end is not None and not held())
        assert self.held_at_the_end == ["export"]


WAYS = {
    "sync_to_async": lambda work: sync_to_async(work)(),
    "another thread": lambda work: sync_to_async(work, thread_sensitive=False)(),
    "to_thread": asyncio.to_thread,
    "gather": lambda work: asyncio.gather(asyncio.sleep(20), sync_to_async(work)()),
    "shield": lambda work: asyncio.shield(sync_to_async(work)()),
}


@pytest.mark.parametrize("middleware", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_cancelled_view_is_held_until_its_sync_work_ends(route, settings, way, middleware):
    settings.MIDDLEWARE = settings.MIDDLEWARE if middleware else []
    work = Work()

    @route
    @lock
    async def view(request, pk):
        await WAYS[way](work)

    asyncio.run(work.abandon())


def test_a_block_that_is_cancelled_twice_is_held_until_its_sync_work_ends(route):
    work = Work()

    @route
    async def view(request, pk):
        async with lock:
            await WAYS["gather"](work)

    asyncio.run(work.abandon(again=True))


def test_a_timeout_in_a_loop_that_a_sync_view_runs_does_not_wait_for_that_view(route):
    async def impatient():
        with suppress(TimeoutError):
            async with lock, asyncio.timeout(0):
                await asyncio.sleep(20)
        return HttpResponse("done")

    async def main():
        visit = Visit()
        await visit.task
        return visit.body

    route(lambda request, pk: asyncio.run(impatient()))
    assert (asyncio.run(main()), held()) == (b"done", [])


def test_a_cancelled_stream_is_held_until_its_sync_work_ends(route):
    work = Work()

    async def slow_rows():
        yield await sync_to_async(work)()

    route(lock(lambda request, pk: StreamingHttpResponse(slow_rows())))
    asyncio.run(work.abandon())


@pytest.mark.parametrize("respond", [stream, page])
def test_a_sync_view_whose_client_has_hung_up_frees_the_lock(route, respond):
    work = Work()
    route(distributed_lock("export", ttl=1.5)(lambda request, pk: work() or respond(request)))
    asyncio.run(work.abandon())
