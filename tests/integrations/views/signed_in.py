"""Views and helpers for requests that have a user and a session."""

from asgiref.sync import sync_to_async
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.http import HttpResponse

from django_dlock import distributed_lock

lock = distributed_lock("wallet:{request.user.pk}", wait=60)


def stored_session():
    return Session.objects.get().get_decoded()


def change_stored_session(**values):
    session = SessionStore(Session.objects.get().pk)
    session.update(values)
    session.save()


def count_in_session(request, pk):
    request.session["count"] = request.session.get("count", 0) + 1
    return HttpResponse()


def asynchronous(view):
    async def async_view(request, pk):
        return await sync_to_async(view)(request, pk)

    return async_view


def visit(client, route, before, inside):
    """Run `before` on the way to the lock, and return what `inside` gives under it."""
    results = []

    def view(request, pk):
        before(request)
        results.append(lock(inside)(request))
        return HttpResponse()

    route(view)
    response = client.get("/7")
    return results[0] if results else response.status_code
