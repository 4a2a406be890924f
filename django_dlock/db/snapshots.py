"""What a user or a session was when it was last read or written.

With that, a locked view can read it again and still keep what the request has changed.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.core.files import File
from django.db.models import Model

Snapshot = dict[str, Any]

_IMMUTABLE = (str, int, type(None), date, float, Decimal, UUID, time, timedelta, bytes)
_user_models: set[type[Model]] = set()


def take(values: Mapping[str, Any], names: Iterable[str]) -> Snapshot:
    return {name: _frozen(values[name]) for name in names if name in values}


def is_changed(values: Mapping[str, Any], stored: Snapshot, name: str) -> bool:
    if name in values and name in stored:
        return bool(_frozen(values[name]) != stored[name])
    return name in values or name in stored


def _frozen(value: Any) -> Any:
    """A stand-in that can be compared and pickled, and that a change in place does not reach."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, File):
        return value.name
    if isinstance(value, memoryview):
        return bytes(value)
    if isinstance(value, set):
        return frozenset(value)
    return repr(value.tolist() if hasattr(value, "tolist") else value)  # NumPy's repr is cut short.


def stored_fields(instance: Model) -> Snapshot | None:
    stored = getattr(instance._state, "dlock_stored", None)
    return stored and dict(zip(*stored, strict=True))


def _store_fields(instance: Model, names: Collection[str], values: Iterable[Any]) -> None:
    # No dict, because every row of a long list pays for this, and those rows share their names.
    instance._state.dlock_stored = names, tuple(values)  # type: ignore[attr-defined]


def note_fields(instance: Model, values: Mapping[str, Any], names: Any = None) -> None:
    """The database has these values for the named fields, or for all of them."""
    attributes = _attributes(type(instance))
    if names is None:
        stored = take(values, attributes.values())
    else:
        noted = take(values, (attributes.get(name, name) for name in names))
        stored = {**(stored_fields(instance) or {}), **noted}
    _store_fields(instance, tuple(stored), stored.values())


def stored_session(session: Any) -> Snapshot | None:
    key, stored = getattr(session, "_dlock_stored", (None, None))
    return stored if key == session.session_key else None


def note_session(session: Any, data: Mapping[str, Any]) -> None:
    session._dlock_stored = session.session_key, take(data, data)


@functools.cache
def _attributes(model: type[Model]) -> dict[str, str]:
    return {field.name: field.attname for field in model._meta.concrete_fields}


def track_user_model(user_model: type[Model]) -> None:
    """Take snapshots of users, and of what can hang on one: `user.profile`, `user.team`."""
    if user_model not in _user_models:
        _user_models.add(user_model)
        _track(user_model)
        for field in user_model._meta.get_fields():
            if (field.one_to_one or field.many_to_one) and isinstance(field.related_model, type):
                _track(field.related_model)


def _track(model: Any) -> None:
    if hasattr(model.save_base, "dlock_tracks"):
        return
    own = dict(vars(model))

    def original(name: str, subject: Any, cls: type) -> Any:
        # super(), because a subclass may put a mixin between the model and its bases.
        if name in own:
            return own[name].__get__(subject, cls)
        return getattr(super(model, subject), name)

    @functools.wraps(model.from_db.__func__)
    def from_db(cls: type[Model], db: Any, field_names: Any, *args: Any, **kwargs: Any) -> Any:
        instance = original("from_db", cls, cls)(db, field_names, *args, **kwargs)
        _store_fields(instance, field_names, map(_frozen, map(vars(instance).get, field_names)))
        return instance

    @functools.wraps(model.refresh_from_db)
    def refresh_from_db(self: Model, *args: Any, **kwargs: Any) -> Any:
        result = original("refresh_from_db", self, type(self))(*args, **kwargs)
        note_fields(self, vars(self), args[1] if len(args) > 1 else kwargs.get("fields"))
        return result

    @functools.wraps(model.save_base)
    def save_base(self: Model, *args: Any, **kwargs: Any) -> Any:
        result = original("save_base", self, type(self))(*args, **kwargs)
        note_fields(self, vars(self), kwargs.get("update_fields"))
        return result

    save_base.dlock_tracks = True  # type: ignore[attr-defined]
    model.from_db = classmethod(from_db)
    model.refresh_from_db, model.save_base = refresh_from_db, save_base
