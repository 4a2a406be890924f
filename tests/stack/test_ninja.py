from __future__ import annotations

import asyncio
from functools import wraps
from types import ModuleType

import pytest
from django.contrib.auth.models import User
from django.urls import path
from ninja import NinjaAPI, Schema
from ninja.testing import TestAsyncClient, TestClient

from django_dlock import LockBusy, LockLost, current_lease, distributed_lock
from django_dlock.testing import held_by_other, lose_lock
from tests.app.models import Event
from tests.support.docs import sample_files

BUSY = {"detail": "This is being worked on. Please try again in a moment."}
MIDDLEWARE = "django_dlock.middleware.LockMiddleware"


class Purchase(Schema):
    product: int


def buy(request, purchase: Purchase):
    return {"held": current_lease().name}


async def buy_async(request, purchase: Purchase):
    return {"held": current_lease().name}


def block(request):
    Event.objects.create(label="before the lock")
    with distributed_lock("stock:7", wait=0):
        return {}


async def block_async(request):
    async with distributed_lock("stock:7", wait=0):
        return {}


both_kinds = pytest.mark.parametrize("operation", [buy, buy_async])


def locked(operation, **terms):
    return distributed_lock("stock:{purchase.product}", wait=0, **terms)(operation)


@pytest.fixture
def api():
    return NinjaAPI()


@pytest.fixture
def post(memory_store, client, settings):
    def post(api, url="/"):
        settings.ROOT_URLCONF = urls = ModuleType("urls")
        urls.urlpatterns = [path("", api.urls)]
        return client.post(url, {"product": 7}, content_type="application/json")

    return post


def test_the_sample_is_locked(post, aliases, memory):
    aliases(default={**memory, "WAIT": 0})
    sample = {}
    exec(
        compile(sample_files("docs/views.md")["shop/api.py"], "", "exec", dont_inherit=True), sample
    )
    assert post(sample["api"], "/purchases").json() == {"bought": 7}
    with held_by_other("stock:7"):
        assert post(sample["api"], "/purchases").status_code == 409


@both_kinds
@pytest.mark.parametrize("debug", [False, True])
def test_an_operation_is_a_view_with_no_set_up(api, post, settings, operation, debug):
    settings.DEBUG = debug
    api.post("/")(locked(operation))
    assert post(api).json() == {"held": "stock:7"}
    with held_by_other("stock:7"):
        response = post(api)
    assert (response.status_code, response.json(), response["Retry-After"]) == (409, BUSY, "1")


@both_kinds
def test_skipping_is_a_204(api, post, operation):
    api.post("/")(locked(operation, on_busy="skip"))
    with held_by_other("stock:7"):
        response = post(api)
    assert (response.status_code, response.content) == (204, b"")


@both_kinds
def test_a_dead_store_is_a_503(api, post, aliases, dead_alias, operation):
    aliases(default=dead_alias)
    api.post("/")(locked(operation))
    response = post(api)
    assert (response.status_code, response["Retry-After"]) == (503, "5")


@both_kinds
def test_ninjas_own_test_client_gets_the_same_answer(api, memory_store, operation):
    api.post("/")(locked(operation))
    with held_by_other("stock:7"):
        if operation is buy:
            response = TestClient(api).post("/", json={"product": 7})
        else:
            response = asyncio.run(TestAsyncClient(api).post("/", json={"product": 7}))
    assert (response.status_code, response.json()) == (409, BUSY)


def test_an_operation_need_not_take_the_request_first(api, post):
    """django-ninja-extra gives its controller in that place."""
    method = distributed_lock("stock:7", wait=0)(lambda request: "sold")
    api.post("/")(wraps(method)(lambda request: method(object())))
    assert post(api).json() == "sold"
    with held_by_other("stock:7"):
        assert post(api).status_code == 409


def test_the_projects_own_handler_wins(api, post):
    api.post("/")(locked(buy))
    api.add_exception_handler(
        LockBusy, lambda request, _: api.create_response(request, 0, status=429)
    )
    with held_by_other("stock:7"):
        assert post(api).status_code == 429


@pytest.mark.parametrize("debug", [False, True])
def test_a_busy_block_is_a_409_and_rolls_the_request_back(api, post, use_database, settings, debug):
    use_database("sqlite", ATOMIC_REQUESTS=True)
    settings.MIDDLEWARE, settings.DEBUG = [MIDDLEWARE], debug
    api.post("/")(block)
    with held_by_other("stock:7"):
        response = post(api)
    assert (response.status_code, response.json()) == (409, BUSY)
    assert not Event.objects.exists()


def test_a_block_needs_the_middleware(api, post, client, settings):
    api.post("/")(block_async)
    with held_by_other("stock:7"):
        with pytest.raises(LockBusy):
            post(api)
        settings.MIDDLEWARE = [MIDDLEWARE]
        client.handler.load_middleware()
        assert post(api).status_code == 409


def test_a_lost_lock_stays_an_error(api, post, settings):
    settings.MIDDLEWARE = [MIDDLEWARE]

    @api.post("/")
    @distributed_lock("stock:7")
    def lose(request):
        lose_lock("stock:7")

    with pytest.raises(LockLost):
        post(api)


def test_the_authenticated_user_is_read_again(api, post, sqlite):
    def authenticate(request):
        user = User.objects.get()
        User.objects.update(first_name="changed by the previous holder")
        return user

    User.objects.create_user("buyer")

    @api.post("/", auth=authenticate)
    @distributed_lock("user:{request.auth.pk}")
    def rename(request):
        return request.auth.first_name

    assert post(api).json() == "changed by the previous holder"
