"""The lock lasts until a changed session has been saved."""

import copy

import pytest
from asgiref.sync import async_to_sync
from django.contrib import messages
from django.contrib.sessions.backends.db import SessionStore
from django.http import Http404, HttpResponse
from django.test import AsyncClient
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_dlock import LockLost, current_lease, distributed_lock
from django_dlock.integrations import requests
from django_dlock.testing import lose_lock
from tests.integrations.views.signed_in import (
    asynchronous,
    count_in_session,
    lock,
    stored_session,
)
from tests.integrations.views.support import held, page

pytestmark = pytest.mark.usefixtures("user")


@pytest.fixture
def held_at_save(monkeypatch):
    seen, save = [], SessionStore.save

    def saving(session, *args, **kwargs):
        seen.append(current_lease() and current_lease().name)
        return save(session, *args, **kwargs)

    monkeypatch.setattr(SessionStore, "save", saving)
    return seen


def change_and_fail(request, pk):
    count_in_session(request, pk)
    raise Http404


def change_while_rendering(request, pk):
    return page(request, call=lambda: count_in_session(request, pk))


def change_in_drf(request, pk):
    count_in_session(request, pk)
    return Response()


SAVED = {
    "function": lock(count_in_session),
    "async": lock(asynchronous(count_in_session)),
    "404": lock(change_and_fail),
    "template": lock(change_while_rendering),
    "DRF": api_view()(lock(change_in_drf)),
    "atomic": distributed_lock("wallet:{request.user.pk}", atomic=True)(count_in_session),
    "two locks": distributed_lock("shop")(lock(count_in_session)),
}


@pytest.mark.parametrize("asgi", [False, True], ids=["wsgi", "asgi"])
@pytest.mark.parametrize("kind", SAVED)
@pytest.mark.usefixtures("no_collector")
def test_a_changed_session_is_saved_under_the_lock(client, route, user, held_at_save, kind, asgi):
    route(SAVED[kind])
    async_client = AsyncClient()
    async_client.cookies = client.cookies
    response = async_to_sync(async_client.get)("/7") if asgi else client.get("/7")
    assert "sessionid" in response.cookies
    assert held_at_save in ([f"wallet:{user.pk}"], ["shop"] * (kind == "two locks"))
    assert (stored_session()["count"], held()) == (1, [])


def test_without_the_wait_a_session_is_saved_after_the_lock(
    client, route, held_at_save, monkeypatch
):
    monkeypatch.setattr(requests, "_Saving", lambda *args: None)
    route(SAVED["function"])
    client.get("/7")
    assert held_at_save == [None]


def test_a_session_that_is_saved_at_every_request_is_saved_under_the_lock(
    client, route, settings, user, held_at_save
):
    settings.SESSION_SAVE_EVERY_REQUEST = True
    route(lock(lambda request, pk: HttpResponse()))
    client.get("/7")
    assert held_at_save == [f"wallet:{user.pk}"]


@pytest.mark.parametrize("changes", [False, True])
def test_only_a_changed_session_keeps_the_lock_after_the_view(client, route, user, changes):
    view = lock(count_in_session if changes else lambda request, pk: None)
    route(lambda request, pk: [view(request, pk), HttpResponse("".join(held()))][1])
    assert client.get("/7").text == f"wallet:{user.pk}" * changes


@pytest.mark.usefixtures("no_collector")
def test_a_session_that_is_never_saved_does_not_keep_the_lock(client, route):
    route(lock(lambda request, pk: count_in_session(request, pk) and HttpResponse(status=500)))
    session = client.get("/7").wsgi_request.session
    assert ("count" in stored_session(), held()) == (False, [])
    session.save()
    assert stored_session()["count"] == 1


def test_a_holder_that_loses_its_lock_after_the_view_does_not_save_its_session(client, route, user):
    def view(request, pk):
        response = lock(count_in_session)(request, pk)
        lose_lock(f"wallet:{user.pk}")
        return response

    route(view)
    with pytest.raises(LockLost):
        client.get("/7")
    assert "count" not in stored_session()


def test_a_message_that_goes_into_the_session_is_saved_under_the_lock(
    client, route, settings, user, held_at_save
):
    settings.MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
    route(lock(lambda request, pk: messages.info(request, "Paid.") or HttpResponse()))
    client.get("/7")
    assert (held_at_save, held()) == ([f"wallet:{user.pk}"], [])


def test_other_code_may_copy_and_save_the_session_before_the_middleware_does(
    client, route, user, held_at_save
):
    def view(request, pk):
        response = lock(count_in_session)(request, pk)
        assert copy.deepcopy(request.session)["count"] == 1
        request.session.save()
        return response

    route(view)
    client.get("/7")
    assert (held_at_save[-1], held()) == (f"wallet:{user.pk}", [])


def own_session_middleware(get_response):
    def middleware(request):
        request.session = SessionStore()
        response = get_response(request)
        response["Held"] = "".join(held())
        return response

    return middleware


@pytest.mark.usefixtures("no_collector")
def test_under_another_session_middleware_the_lock_lasts_for_the_request(client, route, settings):
    settings.MIDDLEWARE = [f"{__name__}.own_session_middleware"]
    route(distributed_lock("cart")(count_in_session))
    assert (client.get("/7")["Held"], held()) == ("cart", [])
