"""Every kind of Django view takes its lock, and answers for itself when it cannot."""

import asyncio

import pytest
from asgiref.sync import async_to_sync
from django import forms
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.db import connection
from django.http import HttpResponse
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.generic import FormView

from django_dlock import LockBusy, LockLost, current_lease, distributed_lock, held_locks
from django_dlock.core.settings import MEMORY
from lab.ports import PortClaim
from tests.db.support import committed, expire, write
from tests.integrations.views.kinds import (
    VIEWS,
    Async,
    Plain,
    coroutine,
    function,
    lock,
    on,
    subclass,
)
from tests.integrations.views.support import Visit, busy, eventually, held, report
from tests.support.stores import redis_alias


@pytest.fixture(autouse=True)
def _impatient(route, settings):
    settings.DLOCK = {"default": {"BACKEND": MEMORY, "WAIT": 0}}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_runs_inside_its_lock_or_answers_409(route, client, async_client, kind):
    route(VIEWS[kind])
    for get in (client.get, async_to_sync(async_client.get)):
        assert get("/7").content == b"item:7"
        assert held() == []
        with busy("item:7"):
            response = get("/7")
        assert (response.status_code, response["Retry-After"]) == (409, "1")


@pytest.mark.parametrize("kind", [kind for kind in VIEWS if "async" in kind])
def test_an_async_view_waits_without_blocking_the_event_loop(route, kind, settings):
    route(VIEWS[kind])
    settings.DLOCK = {"default": {"BACKEND": MEMORY, "WAIT": 20}}

    async def main():
        with busy("item:7"):
            visit = Visit()
            await eventually(lambda: held_locks()[0].waiters)
        await visit.task
        return visit.body

    assert asyncio.run(main()) == b"item:7"


def test_the_busy_response_is_not_cached_and_names_neither_lock_nor_holder(route, client):
    route(lock(function))
    with busy("item:7"):
        response = client.get("/7")
    assert "no-store" in response["Cache-Control"]
    assert not any(word in response.serialize() for word in (b"item", b"tests.", b"busy"))


def test_a_store_that_is_down_is_a_503(route, client, settings, stack, caplog):
    route(lock(function))
    nobody = PortClaim()
    stack.callback(nobody.release)
    settings.DLOCK = {"default": redis_alias(f"redis://127.0.0.1:{nobody.number}/1")}
    response = client.get("/7")
    assert (response.status_code, response["Retry-After"]) == (503, "5")
    assert b"item" not in response.content
    assert "item:7" in caplog.text


@pytest.mark.parametrize("value", ["", "x" * 2001])
def test_a_name_that_the_request_makes_empty_or_too_long_is_a_400(route, client, value):
    route(distributed_lock("{request.GET[q]}")(function))
    response = client.get("/7", {"q": value})
    assert response.status_code == 400
    assert "Retry-After" not in response


@pytest.mark.parametrize("target", [function, coroutine, Plain])
def test_only_the_listed_methods_are_locked(route, client, target):
    post_only = distributed_lock("item:{pk}", wait=0, methods=["post"])
    route(post_only(subclass(Plain)).as_view() if target is Plain else post_only(target))
    assert (client.get("/7").content, client.post("/7").content) == (b"", b"item:7")
    with busy("item:7"):
        assert (client.get("/7").status_code, client.post("/7").status_code) == (200, 409)


def test_locking_get_locks_head(route, client):
    route(distributed_lock("item:{pk}", wait=0, methods=["GET"])(subclass(Plain)).as_view())
    with busy("item:7"):
        assert client.head("/7").status_code == 409


def test_methods_without_a_request_is_an_error():
    with pytest.raises(TypeError, match="methods is for views"):
        distributed_lock("item", methods=["POST"])(lambda: None)()


@lock
def helper(request, pk):
    return "a result"


def without_wraps(function):
    """Nothing tells this decorator from a factory whose view calls a helper."""
    return lambda request, **kwargs: function(request=request, **kwargs)


class WithHelpers(View):
    @lock
    def update(self, pk):
        return "a result"

    def get(self, request, pk):
        return HttpResponse(self.update(pk))


@pytest.mark.parametrize(
    "view",
    [
        lambda request, pk: HttpResponse(helper(request, pk)),
        lambda request, pk: HttpResponse(helper(pk=pk, request=request)),
        distributed_lock("other")(lambda request, pk: HttpResponse(helper(request, pk))),
        WithHelpers.as_view(),
        without_wraps(helper),
    ],
)
def test_a_helper_that_takes_the_request_raises(route, client, view):
    route(view)
    with busy("item:7"), pytest.raises(LockBusy):
        client.get("/7")


def test_a_request_factory_gets_a_409_only_from_a_routed_view(route, rf):
    routed = lock(function)
    route(function, path("shop/", include([path("<int:pk>", never_cache(routed))])))
    with busy("item:7"):
        assert routed(rf.get("/"), 7).status_code == 409
        with pytest.raises(LockBusy):
            lock(function)(rf.get("/"), 7)


def test_form_valid_answers_409(route, client):
    class Order(FormView):
        form_class = forms.Form

        @distributed_lock("item:{self.kwargs[pk]}", wait=0)
        def form_valid(self, form):
            return report()

    route(Order.as_view())
    assert client.post("/7").content == b"item:7"
    with busy("item:7"):
        assert client.post("/7").status_code == 409


@pytest.mark.parametrize(
    "apply",
    [
        lambda lock: lock(subclass(Plain)).as_view(),
        lambda lock: on("dispatch", Plain, lock).as_view(),
        lambda lock: on("get", Plain, lock).as_view(),
        lambda lock: lock(on("dispatch", Plain, csrf_exempt).as_view()),
    ],
)
def test_keys_and_callbacks_of_a_class_get_a_function_views_arguments(route, client, apply):
    def refuse(error, request, pk):
        return HttpResponse(f"{error.name} {request.path} {pk}", status=429)

    for key in (lambda request, pk: f"{request.method}:{pk}", "{request.method}:{pk}"):
        route(apply(distributed_lock(key, wait=0, on_busy=refuse)))
        with busy("GET:7"):
            assert client.get("/7").content == b"GET:7 /7 7"


def test_classes_that_inherit_dispatch_do_not_share_a_default_key(route, client):
    for name in ("One", "Two"):
        cls = method_decorator(distributed_lock(), name="dispatch")(
            type(name, (Plain,), {"__module__": "shop"})
        )
        route(subclass(cls).as_view())
        assert client.get("/7").content.decode() == f"shop.{name}.dispatch"


def test_the_default_key_of_a_class_is_its_path(route, client):
    @distributed_lock
    class Bare(Plain):
        __module__, __qualname__ = "shop", "Bare"

    route(Bare.as_view())
    assert client.get("/7").content == b"shop.Bare"
    route(distributed_lock()(Plain.as_view()))
    assert client.get("/7").content == b"tests.integrations.views.kinds.Plain"


@pytest.mark.parametrize("view", [function, coroutine])
def test_a_key_can_read_the_logged_in_user(route, client, sqlite, view):
    route(distributed_lock("cart:{request.user.pk}")(view))
    user = User.objects.create()
    client.force_login(user)
    assert client.get("/7").content.decode() == f"cart:{user.pk}"


def test_a_decorator_above_the_lock_turns_a_visitor_away_first(route, client):
    route(login_required(lock(function)))
    with busy("item:7"):
        assert client.get("/7").status_code == 302


def test_a_busy_view_can_skip_or_raise(route, client):
    with busy("item"):
        route(distributed_lock("item", wait=0, on_busy="skip")(function))
        assert client.get("/7").status_code == 204
        for on_busy in ("raise", "retry"):
            route(distributed_lock("item", wait=0, on_busy=on_busy)(function))
            with pytest.raises(LockBusy):
                client.get("/7")


def test_a_lost_lock_is_a_server_error_and_rolls_the_request_back(route, client, use_database):
    @route
    @lock
    def view(request, pk):
        write("stale")
        expire(current_lease())
        return HttpResponse()

    use_database("sqlite", ATOMIC_REQUESTS=True)
    client.raise_request_exception = False
    response = client.get("/7")
    assert (response.status_code, response.exc_info[0]) == (500, LockLost)
    assert "Retry-After" not in response
    assert (committed(), held(), connection.in_atomic_block) == ([], [], False)


def test_the_holder_is_listed_with_its_view_and_path(route, client):
    route(lock(lambda request, pk: HttpResponse(str(held_locks()[0].holder))))
    assert client.get("/7").content.endswith(b"<lambda> /7")


def test_atomic_on_an_async_dispatch_is_refused(route, client):
    route(on("dispatch", Async, distributed_lock("item", atomic=True)).as_view())
    with pytest.raises(TypeError, match="atomic needs a sync"):
        client.get("/7")
