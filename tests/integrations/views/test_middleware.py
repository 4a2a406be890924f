"""LockMiddleware and refusal(): a block in a view gets the decorator's answer."""

import pytest
from asgiref.sync import async_to_sync
from django.contrib import messages
from django.contrib.auth.models import Group
from django.db import transaction
from django.http import HttpResponse
from django.test import TestCase
from rest_framework import generics, serializers
from rest_framework.views import exception_handler

from django_dlock import LockBusy, LockError, LockLost, distributed_lock
from django_dlock.testing import held_by_other, lose_lock
from django_dlock.views import refusal
from tests.app.models import Event
from tests.integrations.views.support import page

MIDDLEWARE = "django_dlock.middleware.LockMiddleware"
lock = distributed_lock("stock", wait=0)


@pytest.fixture(autouse=True)
def _installed(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, MIDDLEWARE]


def block(request, pk):
    with lock:
        return HttpResponse("Sold.")


async def async_block(request, pk):
    async with lock:
        return HttpResponse("Sold.")


def template_that_locks(request, pk):
    return page(request, call=lock(lambda: "Sold."))


def write_first(request, pk):
    Event.objects.create(label="before the lock")
    return block(request, pk)


def handle_it_here(request, pk):
    try:
        return write_first(request, pk)
    except LockError as error:
        return refusal(request, error)


def handler_with_refusal(error, context):
    if isinstance(error, LockError):
        return refusal(context["request"], error)
    return exception_handler(error, context)


class Groups(generics.CreateAPIView):
    class serializer_class(serializers.ModelSerializer):  # noqa: N801
        class Meta:
            model = Group
            fields = ()

    def perform_create(self, serializer):
        write_first(self.request, 7)


class HandledGroups(Groups):
    def get_exception_handler(self):
        return handler_with_refusal


def summary(response):
    headers = [response.get(name) for name in ("Content-Type", "Retry-After", "Cache-Control")]
    return response.status_code, headers, response.text


@pytest.mark.parametrize("view", [block, async_block, template_that_locks])
@pytest.mark.parametrize("accept", ["*/*", "text/html"])
@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_the_answer_is_the_decorators(route, client, async_client, view, accept, server):
    get = client.get if server == "wsgi" else async_to_sync(async_client.get)
    with held_by_other("stock"):
        route(lock(block))
        expected = summary(get("/7", headers={"Accept": accept}))
        route(view)
        assert summary(get("/7", headers={"Accept": accept})) == expected
    assert (expected[0], get("/7").text) == (409, "Sold.")


def test_a_dead_store_is_a_503(route, client, aliases, dead_alias):
    route(block)
    aliases(default=dead_alias)
    response = client.get("/7")
    assert (response.status_code, response["Retry-After"]) == (503, "5")


@pytest.mark.parametrize("view", [Groups.as_view(), HandledGroups.as_view()])
def test_drf_answers_in_its_own_format(route, client, sqlite, view):
    route(view)
    with held_by_other("stock"):
        response = client.post("/7")
    assert (response.status_code, response["Retry-After"]) == (409, "1")
    assert response.data["detail"].code == "lock_busy"
    assert list(response.json()) == ["detail"]


@pytest.mark.parametrize(
    "view", [write_first, handle_it_here, Groups.as_view(), HandledGroups.as_view()]
)
@pytest.mark.parametrize("in_test_case", [False, True])
def test_the_requests_transaction_rolls_back(
    route, client, use_database, stack, view, in_test_case
):
    use_database("postgres", ATOMIC_REQUESTS=True)
    route(view)
    if in_test_case:
        stack.callback(TestCase._rollback_atomics, TestCase._enter_atomics())
    with held_by_other("stock"):
        assert client.post("/7").status_code == 409
    assert not Event.objects.exists()
    with transaction.atomic():
        assert client.post("/7").status_code in (200, 201)
        assert Event.objects.exists()


@pytest.mark.parametrize("handled", [False, True])
def test_a_lost_lock_stays_an_error(route, client, handled):
    @route
    def view(request, pk):
        try:
            with lock:
                lose_lock("stock")
        except LockLost as error:
            if handled:
                return refusal(request, error)
            raise

    with pytest.raises(LockLost):
        client.get("/7")


def test_a_refusal_after_the_commit_invites_no_second_try(route, client, use_database):
    use_database("postgres", ATOMIC_REQUESTS=True)

    @route
    def view(request, pk):
        Event.objects.create()
        transaction.on_commit(lock(print))
        return HttpResponse()

    with held_by_other("stock"), pytest.raises(LockBusy):
        client.post("/7")
    assert Event.objects.exists()


@pytest.mark.parametrize("every_request", [False, True])
def test_the_session_and_messages_roll_back_too(route, client, user, settings, every_request):
    settings.SESSION_SAVE_EVERY_REQUEST = every_request

    @route
    def view(request, pk):
        request.session["basket"] = pk
        messages.success(request, f"Order {pk} is placed.")
        return block(request, pk)

    client.post("/1")
    with held_by_other("stock"):
        assert client.post("/2").status_code == 409
    assert client.session["basket"] == 1
    said = messages.get_messages(client.post("/3").wsgi_request)
    assert list(map(str, said)) == ["Order 1 is placed.", "Order 3 is placed."]


def test_a_helper_in_a_view_from_a_factory_raises(route, client, settings):
    def make_view(charge):
        def view(request, **kwargs):
            charge(request)
            return HttpResponse("Paid.")

        return view

    route(make_view(lock(lambda request: None)))
    with held_by_other("stock"):
        assert client.post("/7").status_code == 409
        settings.MIDDLEWARE = []
        client.handler.load_middleware()
        with pytest.raises(LockBusy):
            client.post("/7")
