"""A locked view sees the user and the session as the last holder left them."""

import pickle
from threading import Barrier

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import Group, User
from django.contrib.sessions.models import Session
from django.db import connection
from django.db.models import Prefetch, prefetch_related_objects
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from rest_framework.authentication import BasicAuthentication
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.views import APIView

from django_dlock import distributed_lock
from django_dlock.integrations import requests
from tests.app.models import Wallet
from tests.integrations.views.signed_in import (
    asynchronous,
    change_stored_session,
    count_in_session,
    lock,
    stored_session,
    visit,
)
from tests.integrations.views.support import held
from tests.support.children import in_thread

pytestmark = pytest.mark.usefixtures("user")

CLIENTS, VISITS = 4, 10


def stored_user():
    return User.objects.get()


def race(client, view, route, visits=VISITS, before_lock=None):
    """Four browsers with one login. In each round, all load the user before any has the lock."""
    loaded = Barrier(CLIENTS, timeout=60)

    def key(request, pk):
        name = f"wallet:{request.user.pk}"
        if before_lock:
            before_lock(request)
        loaded.wait()
        return name

    route(view(distributed_lock(key, wait=60)))

    def browse():
        own = Client(headers={"Authorization": "Basic YnV5ZXI6c2VjcmV0"})
        own.cookies.load({name: each.value for name, each in client.cookies.items()})
        return [own.post("/7").status_code for _ in range(visits)]

    browsers = [in_thread(browse) for _ in range(CLIENTS)]
    return sorted(status for each in browsers for status in each.result(100))


def count_on_user(request, pk):
    request.user.last_name = str(int(request.user.last_name) + 1)
    request.user.save()
    return HttpResponse()


def in_a_class(view):
    return type("Api", (APIView,), {"post": lambda self, request, pk: view(request, pk)})


def without_a_session(view):
    return api_view(["POST"])(authentication_classes([BasicAuthentication])(view))


def kinds(view):
    return {
        "function": lambda lock: lock(view),
        "login_required": lambda lock: login_required(lock(view)),
        "async": lambda lock: lock(asynchronous(view)),
        "api_view": lambda lock: api_view(["POST"])(lock(view)),
        "DRF class": lambda lock: lock(in_a_class(view)).as_view(),
        "helper": lambda lock: lambda request, pk: lock(view)(request, pk=pk),
    }


ON_USER = kinds(count_on_user) | {"basic auth": lambda lock: without_a_session(lock(count_on_user))}
IN_SESSION = kinds(count_in_session)


@pytest.mark.parametrize("kind", ON_USER)
def test_no_change_to_the_user_is_lost(client, route, kind):
    assert set(race(client, ON_USER[kind], route)) == {200}
    assert stored_user().last_name == "40"


@pytest.mark.parametrize("kind", IN_SESSION)
def test_no_change_to_the_session_is_lost(client, route, kind):
    assert set(race(client, IN_SESSION[kind], route)) == {200}
    assert (stored_session()["count"], held()) == (40, [])


@pytest.mark.parametrize("engine", ["cache", "cached_db", "file"])
def test_every_session_store_on_the_server_works(client, route, settings, user, tmp_path, engine):
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
    settings.SESSION_FILE_PATH = str(tmp_path)
    client.force_login(user)
    race(client, IN_SESSION["function"], route)
    assert client.session["count"] == 40


def spend_token(request, pk):
    return HttpResponse(status=201 if request.session.pop("token", None) else 403)


def test_a_token_in_the_session_is_spent_once(client, route):
    change_stored_session(token="once")
    assert race(client, lambda lock: lock(spend_token), route, 1) == [201, 403, 403, 403]


def test_no_change_to_what_hangs_on_the_user_is_lost(client, route):
    def earn(request, pk):
        request.user.wallet.coins += 1
        request.user.wallet.save()
        return HttpResponse()

    race(client, lambda lock: lock(earn), route, before_lock=lambda request: request.user.wallet)
    assert Wallet.objects.get().coins == 40


def test_without_reading_again_updates_are_lost_and_a_token_is_spent_twice(
    client, route, monkeypatch
):
    monkeypatch.setattr(requests.Serving, "read_again", lambda self: None)
    race(client, ON_USER["function"], route)
    assert int(stored_user().last_name) < 40
    change_stored_session(token="once")
    assert race(client, lambda lock: lock(spend_token), route, 1) == [201] * 4


def test_what_the_request_has_changed_on_the_user_is_kept(client, route):
    def before(request):
        request.user.first_name, request.user.country = "ours", "not a field"
        request.user.wallet.notes["ours"] = True
        User.objects.update(first_name="theirs", last_name="theirs")
        Wallet.objects.update(coins=5)

    def inside(request):
        user = request.user
        return user.first_name, user.last_name, user.country, user.wallet.notes, user.wallet.coins

    expected = "ours", "theirs", "not a field", {"ours": True}, 5
    assert visit(client, route, before, inside) == expected


@pytest.mark.parametrize(
    "settle",
    [
        lambda user: user.save(),
        lambda user: user.save(update_fields=["last_name"]),
        lambda user: [User.objects.update(last_name="ours"), user.refresh_from_db()],
        lambda user: [
            User.objects.update(last_name="2"),
            user.refresh_from_db(None, ["last_name"]),
        ],
    ],
)
def test_a_change_that_was_saved_before_the_lock_is_not_kept_over_a_later_one(
    client, route, settle
):
    def before(request):
        request.user.last_name = "ours"
        settle(request.user)
        User.objects.update(last_name="later")

    assert visit(client, route, before, lambda request: request.user.last_name) == "later"


def test_what_the_request_has_changed_in_the_session_is_kept(client, route):
    change_stored_session(set=0, removed=0, grown=[], theirs=0)

    def before(request):
        request.session["set"] = "ours"
        del request.session["removed"]
        request.session["grown"].append("ours")
        change_stored_session(set="theirs", theirs=1, added=1)

    visit(client, route, before, lambda request: None)
    data = {name: value for name, value in stored_session().items() if not name.startswith("_")}
    assert data == {"set": "ours", "grown": ["ours"], "theirs": 1, "added": 1}


def test_an_async_view_gets_fresh_data_without_touching_the_database(client, route):
    @distributed_lock("wallet")
    async def inner(request):
        user = await request.auser()
        return HttpResponse(f"{user.last_name} {request.session['count']}")

    async def view(request, pk):
        await request.auser()
        await User.objects.aupdate(last_name="new")
        await sync_to_async(change_stored_session)(count=3)
        return await inner(request)

    route(view)
    assert client.get("/7").text == "new 3"


def test_a_user_who_was_deleted_meanwhile_is_refused_and_not_brought_back(client, route):
    def before(request):
        User.objects.filter(pk=request.user.pk).delete()

    assert visit(client, route, before, lambda request: request.user.save()) == 403
    assert (User.objects.count(), held()) == (0, [])


def test_a_session_that_was_deleted_meanwhile_is_empty_and_not_brought_back(client, route):
    def view(request, pk):
        assert request.user.is_authenticated
        Session.objects.all().delete()
        return lock(count_in_session)(request, pk)

    route(view)
    assert (client.get("/7").status_code, Session.objects.count(), held()) == (400, 0, [])


def test_a_related_object_that_has_come_or_gone_meanwhile_is_seen(client, route, user):
    def has_wallet(request):
        return hasattr(request.user, "wallet")

    def remove(request):
        assert has_wallet(request)
        Wallet.objects.all().delete()

    def add(request):
        assert not has_wallet(request)
        Wallet.objects.create(user_id=user.pk)

    assert not visit(client, route, remove, has_wallet)
    assert visit(client, route, add, has_wallet)


def test_an_async_view_finds_a_prefetched_list_loaded_fresh_and_still_filtered(rf, user):
    @distributed_lock("wallet")
    async def view(request):
        return [group.name for group in request.user.groups.all()]

    request = rf.get("/")
    request.user = stored_user()
    prefetch_related_objects([request.user], Prefetch("groups", Group.objects.exclude(name="b")))
    user.groups.set(Group.objects.create(name=name) for name in "ab")
    assert async_to_sync(view)(request) == ["a"]


def test_an_async_view_finds_the_object_that_a_changed_foreign_key_leads_to(rf):
    @distributed_lock("wallet")
    async def view(request):
        return request.user.user.username

    request = rf.get("/")
    request.user = Wallet.objects.select_related("user").get()  # DRF lets any model be the user.
    Wallet.objects.update(user=User.objects.create_user("heir"))
    assert async_to_sync(view)(request) == "heir"


@pytest.mark.parametrize(
    ("locked", "queries"),
    [
        (distributed_lock("wallet"), 0),
        (lock, 4),
        (distributed_lock("wallet:{request.user.pk}", on_lost="log"), 2),
    ],
    ids=["not loaded", "loaded", "log"],
)
def test_only_what_was_loaded_is_read_again(client, route, locked, queries):
    route(locked(lambda request, pk: HttpResponse()))
    with CaptureQueriesContext(connection) as log:
        client.get("/7")
    assert len(log) == queries


def test_a_user_from_a_cache_or_without_a_row_is_fine(rf, memory_store):
    view = distributed_lock("wallet")(lambda request: request.user.last_name)
    request = rf.get("/")
    request.user = pickle.loads(pickle.dumps(stored_user()))
    User.objects.update(last_name="new")
    assert view(request) == "new"
    request.user = User(pk=404, last_name="unsaved")
    assert view(request) == "unsaved"
