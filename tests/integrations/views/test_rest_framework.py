"""Django REST framework's views answer in its own error format."""

import pytest
from django.utils.decorators import method_decorator
from rest_framework import exceptions, viewsets
from rest_framework.decorators import action, api_view
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView, exception_handler

from django_dlock import LockBusy, distributed_lock
from tests.db.support import committed, write
from tests.integrations.views.support import busy, held

lock = distributed_lock("item:{pk}", wait=0)


def function(request, pk):
    return Response(held())


class Api(APIView):
    def get(self, request, pk):
        return Response(held())


class Items(viewsets.ViewSet):
    def retrieve(self, request, pk):
        return Response(held())


def subclass(base, **attributes):
    return type("Child", (base,), attributes)


GET = {"get": "retrieve"}
#: The lock comes after DRF's authentication, permissions and throttles.
INSIDE = {
    "below api_view": api_view()(lock(function)),
    "class": lock(subclass(Api)).as_view(),
    "subclass": subclass(lock(subclass(APIView)), get=Api.get).as_view(),
    "method": subclass(Api, get=lock(Api.get)).as_view(),
    "method_decorator on get": method_decorator(lock, "get")(subclass(Api)).as_view(),
    "viewset": lock(subclass(Items)).as_view(GET),
    "viewset method": subclass(Items, retrieve=lock(Items.retrieve)).as_view(GET),
}
OUTSIDE = {
    "above api_view": lock(api_view()(function)),
    "as_view": lock(Api.as_view()),
    "dispatch": method_decorator(lock, "dispatch")(subclass(Api)).as_view(),
    "viewset as_view": lock(Items.as_view(GET)),
    "viewset dispatch": method_decorator(lock, "dispatch")(subclass(Items)).as_view(GET),
}
VIEWS = INSIDE | OUTSIDE


def with_code(exception, context):
    response = exception_handler(exception, context)
    response.data["code"] = exception.get_codes()
    return response


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_runs_inside_its_lock_or_answers_through_the_exception_handler(
    route, client, settings, kind
):
    route(VIEWS[kind])
    assert client.get("/7").json() == ["item:7"]
    assert held() == []
    with busy("item:7"):
        response = client.get("/7")
        assert (response.status_code, response["Retry-After"]) == (409, "1")
        assert list(response.json()) == ["detail"]
        assert b"item" not in response.content
        settings.REST_FRAMEWORK = {"EXCEPTION_HANDLER": with_code}
        assert client.get("/7").json()["code"] == "lock_busy"


@pytest.mark.parametrize("kind", INSIDE)
def test_a_request_that_drf_turns_away_takes_no_lock(route, client, monkeypatch, kind):
    monkeypatch.setattr(route(INSIDE[kind]).cls, "permission_classes", [IsAuthenticated])
    with busy("item:7"):
        assert client.get("/7").status_code == 403


def test_a_method_that_the_class_lacks_takes_no_lock(route, client):
    route(INSIDE["class"])
    with busy("item:7"):
        assert client.delete("/7").status_code == 405


def test_extra_actions_are_locked_whichever_decorator_comes_first(route, client):
    class Orders(viewsets.ViewSet):
        @action(detail=True, methods=["post"])
        @lock
        def pay(self, request, pk):
            return Response(held())

        @lock
        @action(detail=True, methods=["post"])
        def ship(self, request, pk):
            return Response(held())

    router = SimpleRouter()
    router.register("orders", Orders, basename="order")
    route(function, *router.urls)
    for name in ("pay", "ship"):
        assert client.post(f"/orders/7/{name}/").json() == ["item:7"]
        with busy("item:7"):
            assert client.post(f"/orders/7/{name}/").status_code == 409


def test_a_mixin_method_that_a_handler_calls_answers_409_and_a_helper_raises(route, client):
    class Generic(APIView):
        retrieve = lock(Items.retrieve)
        reserve = lock(lambda self, request, pk: "a result")

        def get(self, request, pk):
            return self.retrieve(request, pk)

        def post(self, request, pk):
            return Response(self.reserve(request, pk))

    route(Generic.as_view())
    with busy("item:7"):
        assert client.get("/7").status_code == 409
        with pytest.raises(LockBusy):
            client.post("/7")


def test_a_key_can_read_the_parsed_body_and_a_bad_one_is_a_400(route, client):
    route(api_view(["POST"])(distributed_lock("{request.data[sku]}")(function)))
    assert client.post("/7", {"sku": "hat"}, "application/json").json() == ["hat"]
    response = client.post("/7", {"sku": ""}, "application/json")
    assert (response.status_code, list(response.json())) == (400, ["detail"])


def test_a_key_over_a_viewsets_as_view_can_read_the_request(route, client):
    route(distributed_lock("{request.method}:{pk}")(Items.as_view(GET)))
    assert client.get("/7").json() == ["GET:7"]


@pytest.mark.parametrize("above", [False, True])
def test_an_error_that_drf_handles_rolls_a_guarded_view_back(route, client, sqlite, above):
    def order(request, pk):
        write(f"order {pk}")
        if pk == 13:
            raise exceptions.ValidationError
        return Response()

    guarded = distributed_lock("item:{pk}", atomic=True)
    route(guarded(api_view()(order)) if above else api_view()(guarded(order)))
    assert (client.get("/7").status_code, client.get("/13").status_code) == (200, 400)
    assert (committed(), held()) == (["order 7"], [])
