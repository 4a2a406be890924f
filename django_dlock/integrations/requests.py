"""A request's user and session, which Django reads before a view's lock and saves after it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.messages.storage.session import SessionStorage
from django.contrib.sessions.backends.base import SessionBase
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.utils.functional import LazyObject

from django_dlock.core.lease import Lease
from django_dlock.db import snapshots
from django_dlock.db.patches import SAVE_SESSION
from django_dlock.integrations import views
from django_dlock.integrations.pending import PendingCall

#: Where Django's request keeps a user. DRF puts its own there too.
USER_ATTRIBUTES = ("user", "_cached_user", "_acached_user")
#: Where django-ninja keeps its user. DRF keeps a token there.
AUTH = "auth"


class Serving:
    """Stands around the work that a lease does for a request, if there is one."""

    __slots__ = ("_is_drf", "_lease", "_request")

    def __init__(self, lease: Lease, request: Any) -> None:
        self._lease = lease
        self._is_drf = views.is_drf_request(request)
        self._request: Any = views.djangos_own(request) if lease.guards_sql else None

    def read_again(self) -> None:
        for read in self._stale():
            read()

    async def aread_again(self) -> None:
        if self._stale():
            await sync_to_async(self.read_again)()

    def __enter__(self) -> Serving:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An exception may become a 404, which saves the session too. A cancellation does not.
        if (
            _will_save_session(self._request)
            and (kind is None or issubclass(kind, Exception))
            and not self._lease.released
        ):
            _Saving(self._lease, self._request, SAVE_SESSION, self._request)  # It attaches itself.

    def _stale(self) -> list[Callable[[], None]]:
        if self._request is None:
            return []
        users, attributes = {}, vars(self._request)
        for name in USER_ATTRIBUTES if self._is_drf else (*USER_ATTRIBUTES, AUTH):
            user: Any = attributes.get(name)
            while issubclass(type(user), LazyObject):  # isinstance() would load it.
                user = user._wrapped
            if _is_stored(user):
                users[id(user)] = user
        reads: list[Callable[[], None]] = [partial(_read_user, user) for user in users.values()]
        session = _loaded_session(self._request)
        if session is not None and session.session_key:
            reads.append(partial(_read_session, session))
        return reads


class _Saving(PendingCall):
    """Keeps the lock until the session middleware has done its work."""

    __slots__ = ()

    def run(self, call: Callable[[], Any]) -> Any:
        if self.lease.released:  # The request is over.
            return call()
        with self.lease:
            return call()


def discard_changes(request: Any) -> None:
    """For work that was given up. Django saves a session after a 409, and not after a 500."""
    if (session := _loaded_session(request)) is not None:
        del session._session_cache
        session.modified = False
    if (messages := vars(request).get("_messages")) is not None:
        messages._queued_messages = []


def _will_save_session(request: Any) -> bool:
    if not (hasattr(request, "session") and request.resolver_match):
        return False  # No middleware has seen this request.
    messages: Any = getattr(request, "_messages", None)
    if isinstance(messages, SessionStorage) and (messages.added_new or messages.used):
        return True  # They get into the session only after the view.
    session = _loaded_session(request)
    if session is None or session.is_empty():
        return False
    return bool(session.modified or settings.SESSION_SAVE_EVERY_REQUEST)


def _loaded_session(request: Any) -> Any:
    session = getattr(request, "session", None)
    is_loaded = isinstance(session, SessionBase) and hasattr(session, "_session_cache")
    return session if is_loaded else None


def _is_stored(value: Any) -> bool:
    return issubclass(type(value), Model) and not value._state.adding and value.pk is not None


def _read_session(session: Any) -> None:
    data, stored = session._session_cache, snapshots.stored_session(session)
    if stored is None:  # This request has made it, or has cleared it unread.
        return
    key = session.session_key
    fresh = session.load()
    session._session_key = key  # If it has been deleted, saving it has to fail as it would have.
    for name in {*data, *fresh}:
        if not snapshots.is_changed(data, stored, name):
            if name in fresh:
                data[name] = fresh[name]
            else:
                del data[name]
    snapshots.note_session(session, fresh)


def _read_user(user: Any) -> None:
    snapshots.track_user_model(type(user))
    attached = user._state.fields_cache
    loaded = list(attached)  # Django drops an object from it when the foreign key changes.
    if not _read_fields(user):
        # The view's save() would bring it back.
        raise PermissionDenied("The user was deleted while the request waited for its lock.")
    # Everything is loaded now, because an async view could not do it later.
    for name in loaded:
        other = attached.get(name)
        if other is None or (_is_stored(other) and not _read_fields(other)):
            attached.pop(name, None)
            getattr(user, name, None)
    prefetched = getattr(user, "_prefetched_objects_cache", {})
    for name, rows in prefetched.items():
        if isinstance(rows, QuerySet):
            prefetched[name] = rows.all()
            len(prefetched[name])


def _read_fields(instance: Model) -> bool:
    """Update the fields that the request has not changed. False if the row is gone."""
    rows = type(instance)._base_manager.db_manager(hints={"instance": instance})
    fresh = rows.filter(pk=instance.pk).first()
    if fresh is None:
        return False
    values, stored = vars(instance), snapshots.stored_fields(instance)
    loaded = [field.attname for field in instance._meta.concrete_fields if field.attname in values]
    for name in loaded:
        getattr(fresh, name)  # The manager may have deferred it.
        is_ours = stored is not None and snapshots.is_changed(values, stored, name)
        if not is_ours and snapshots.is_changed(values, snapshots.take(vars(fresh), [name]), name):
            setattr(instance, name, vars(fresh)[name])
    instance._state.db = fresh._state.db
    snapshots.note_fields(instance, vars(fresh))
    return True
