"""A view's lock lasts until its response has no work left, however that comes about."""

import asyncio
import gc
import io
from contextlib import suppress

import pytest
from django.core.cache import cache
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.views.decorators.cache import cache_page
from django.views.decorators.gzip import gzip_page
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_dlock import LockLost, current_lease, distributed_lock
from lab import wait_until
from tests.db.support import committed, expire, write
from tests.integrations.views.support import (
    Visit,
    async_stream,
    eventually,
    held,
    page,
    rows,
    stream,
)
from tests.support.locks import is_free

pytestmark = pytest.mark.usefixtures("memory_store", "no_collector")

lock = distributed_lock("export", wait=0)


def until_freed():
    wait_until(lambda: not held(), "the lock to be freed", 5)


def test_a_view_may_call_locked_views_and_render_or_drop_their_responses(route, client):
    inner = lock(page)

    def outer(request, pk):
        inner(request)
        return inner(request).render()

    route(outer)
    assert client.get("/7").content == b"export"
    until_freed()


def test_a_stream_is_held_until_it_is_consumed(rf):
    response = lock(stream)(rf.get("/"))
    chunks = iter(response)
    assert next(chunks) == b"export;"
    assert current_lease() is None
    assert not is_free("export")
    assert list(chunks) == [b"export;"]
    assert held() == []


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("view", [stream, async_stream])
def test_either_kind_of_stream_is_held_under_either_kind_of_server(route, client, view):
    async def over_asgi():
        visit = Visit()
        await visit.task
        return visit.body

    route(lock(view))
    assert b"".join(client.get("/7")) == asyncio.run(over_asgi()) == b"export;export;"
    assert held() == []


@pytest.mark.parametrize("view", [stream, async_stream, page])
def test_closing_an_unread_response_frees_the_lock(rf, view):
    response = lock(view)(rf.get("/"))
    assert held() == ["export"]
    response.close()
    assert held() == []


@pytest.mark.parametrize("view", [stream, async_stream, page])
def test_dropping_an_unread_response_frees_the_lock(rf, view):
    request = rf.get("/")
    lock(view)(request)
    if view is page:
        gc.collect()  # It refers to itself, so that `view(request).render()` works.
    until_freed()


@pytest.mark.parametrize("view", [stream, async_stream, page])
def test_a_response_that_is_dropped_in_a_reference_cycle_frees_the_lock_when_collected(rf, view):
    response = distributed_lock("export", ttl=0.6)(view)(rf.get("/"))
    response.cycle = response
    del response
    gc.collect()
    until_freed()


def test_a_closed_stream_does_no_more_work(rf):
    response = lock(lambda request: StreamingHttpResponse(iter("ab")))(rf.get("/"))
    response.close()
    assert list(response) == []


@pytest.mark.parametrize("end", ["close", "drop"])
def test_the_clean_up_of_a_half_read_stream_runs_inside_the_lock(rf, end):
    seen = []

    def tidy_rows():
        try:
            yield "row"
        finally:
            seen.append(current_lease().name)

    response = lock(lambda request: StreamingHttpResponse(tidy_rows()))(rf.get("/"))
    next(iter(response))
    if end == "close":
        response.close()
    del response
    until_freed()
    assert seen == ["export"]


def test_a_stream_that_raises_frees_the_lock(rf):
    response = lock(lambda request: StreamingHttpResponse(1 / n for n in [0]))(rf.get("/"))
    with pytest.raises(ZeroDivisionError):
        list(response)
    assert held() == []


def test_a_stream_that_has_lost_its_lock_cannot_query(rf, sqlite):
    def stale_rows():
        expire(current_lease())
        yield write("stale")

    response = lock(lambda request: StreamingHttpResponse(stale_rows()))(rf.get("/"))
    with pytest.raises(LockLost):
        list(response)
    assert committed() == []


def test_a_stream_that_another_decorator_wraps_is_still_held(route, client):
    route(gzip_page(lock(stream)))
    response = client.get("/7", headers={"accept-encoding": "gzip"})
    assert (response["Content-Encoding"], held()) == ("gzip", ["export"])
    list(response)
    assert held() == []


def test_a_stream_that_the_test_client_never_reads_goes_with_the_response(route, client):
    route(distributed_lock("export", ttl=0.6)(stream))
    client.get("/7")
    gc.collect()
    until_freed()


def test_a_file_still_goes_through_the_servers_file_wrapper(route, rf):
    route(lock(lambda request, pk: FileResponse(io.BytesIO(b"report"))))
    environ = {**rf.get("/7").environ, "wsgi.file_wrapper": lambda file, size: file}
    file = WSGIHandler()(environ, lambda status, headers: None)
    assert (file.read(), held()) == (b"report", ["export"])
    file.close()
    assert (file.closed, held()) == (True, [])


kept = []


def replacing(get_response):
    def middleware(request):
        kept.append(get_response(request))
        return HttpResponse("replaced")

    return middleware


def test_a_stream_that_middleware_replaces_and_keeps_ends_with_the_request(route, client, settings):
    settings.MIDDLEWARE = [f"{__name__}.replacing"]
    route(distributed_lock("other")(lock(stream)))
    assert client.get("/7").content == b"replaced"
    assert held() == []
    assert kept.pop().streaming


@pytest.mark.parametrize("fail_at", ["http.response.start", "http.response.body"])
def test_a_send_that_raises_under_asgi_frees_the_lock(route, fail_at):
    route(distributed_lock("export", ttl=0.6)(async_stream))

    async def main():
        visit = Visit(fail_at=fail_at)
        with suppress(ConnectionResetError):
            await visit.task
        visit.hang_up()
        await eventually(lambda: not held())

    asyncio.run(main())


def test_an_async_stream_that_raises_frees_the_lock(route):
    async def failing_rows():
        yield "row"
        raise KeyError

    async def main():
        with pytest.raises(KeyError):
            await Visit().task
        assert held() == []

    route(lock(lambda request, pk: StreamingHttpResponse(failing_rows())))
    asyncio.run(main())


def test_a_template_is_rendered_inside_the_lock(route, client):
    route(distributed_lock("other")(lock(page)))
    assert client.get("/7").content == b"export,other"
    assert held() == []


def test_the_template_of_an_async_view_is_rendered_inside_the_lock(route):
    @route
    @lock
    async def view(request, pk):
        return page(request, call=lambda: current_lease().name)

    async def main():
        visit = Visit()
        await visit.task
        return visit.body

    assert (asyncio.run(main()), held()) == (b"export", [])


def test_drfs_data_is_rendered_inside_the_lock(route, client):
    route(api_view()(lock(lambda request, pk: Response(rows()))))
    assert (client.get("/7").json(), held()) == (["export;", "export;"], [])


def test_a_test_that_calls_a_view_and_never_renders_does_not_lock_itself_out(rf, sqlite):
    view = api_view()(lock(lambda request: Response(rows())))
    first, second = view(rf.get("/")), view(rf.get("/"))
    assert (second.status_code, current_lease(), is_free("export")) == (200, None, False)
    assert first.render().content == second.render().content == b'["export;","export;"]'
    assert held() == []


def test_a_response_that_lost_its_lock_is_not_rendered_and_stops_nothing_else(rf, sqlite):
    response = lock(lambda request: page(request, call=current_lease()))(rf.get("/"))
    expire(response.context_data["call"])
    write("unrelated")
    with pytest.raises(LockLost):
        response.render()
    assert held() == []


def test_a_response_that_the_view_has_rendered_is_not_held(rf):
    response = lock(lambda request: page(request).render())(rf.get("/"))
    assert (response.content, held()) == (b"export", [])


def test_a_template_that_raises_frees_the_lock(rf):
    response = lock(page)(rf.get("/"), call=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        response.render()
    assert held() == []


@pytest.mark.parametrize("view", [page, api_view()(lambda request, pk: Response(held()))])
@pytest.mark.parametrize("cache_first", [True, False])
def test_a_lazy_response_can_be_cached(route, client, view, cache_first):
    cache.clear()
    calls = []
    counted = distributed_lock("other")(lambda request, pk: calls.append(pk) or view(request, pk))
    route(cache_page(60)(lock(counted)) if cache_first else lock(cache_page(60)(counted)))
    first, second = client.get("/7"), client.get("/7")
    assert b"export" in first.content
    assert (second.content, calls, held()) == (first.content, [7], [])


def test_a_failed_commit_frees_the_lock_of_a_response_that_is_never_rendered(
    route, client, use_database
):
    @route
    @api_view()
    @lock
    def view(request, pk):
        connection.cursor().execute("INSERT INTO auth_user_groups VALUES (1, 404, 404)")
        return Response()

    use_database("sqlite", ATOMIC_REQUESTS=True)
    client.raise_request_exception = False
    assert (client.get("/7").status_code, held()) == (500, [])


def test_a_guarded_view_that_has_committed_says_so_even_if_the_lock_then_goes(rf, sqlite):
    response = distributed_lock("export", atomic=True)(page)(
        rf.get("/"), call=lambda: expire(current_lease()) or "sold"
    )
    assert response.render().content == b"sold"
