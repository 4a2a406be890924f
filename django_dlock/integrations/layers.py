"""What stands behind a callable that other decorators have wrapped."""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any


def layers(function: Any) -> Iterator[Any]:
    """A callable, and all that it says that it passes its calls on to."""
    pending, seen = [function], set()
    while pending:
        layer = pending.pop()
        if id(layer) in seen or not callable(layer):
            continue
        seen.add(id(layer))
        yield layer
        if isinstance(layer, functools.partial):
            pending.append(layer.func)
        elif inspect.ismethod(layer):
            pending.append(layer.__func__)
        elif wrapped := getattr(layer, "__dict__", {}).get("__wrapped__"):
            pending.append(wrapped)
        elif not inspect.isfunction(layer):
            pending.append(type(layer).__call__)


def reaches(outer: Any, inner: Any) -> bool:
    return outer is inner or any(layer is inner for layer in layers(outer))


def is_locked(function: Any) -> bool:
    """For a task's body. An async one runs on another thread, where no task is known."""
    found = [layer for layer in layers(function) if hasattr(layer, "dlock_locked")]
    return bool(found) and not any(map(inspect.iscoroutinefunction, found))


def bound_method(function: Any) -> MethodType | None:
    """The method behind what `method_decorator` hands to a decorator, on every request."""
    while type(function) is FunctionType:
        function = function.__dict__.get("__wrapped__")
    if type(function) is functools.partial and type(function.func) is MethodType:
        return None if function.args or function.keywords else function.func
    return None


def view_class_of(function: Any) -> type | None:
    """The class behind what `as_view()` returns."""
    cls = getattr(function, "view_class", None) or getattr(function, "cls", None)
    return cls if isinstance(cls, type) else None


def dotted_path(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    if cls := view_class_of(target):  # as_view() names every view alike.
        return f"{cls.__module__}.{cls.__name__}"
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__}"


def method_path(method: MethodType) -> str:
    """Name the class that `method_decorator` was applied to, which may only inherit the method."""
    function, name = method.__func__, getattr(method, "__name__", "")
    for cls in type(method.__self__).__mro__:
        own = vars(cls).get(name)
        if own is not function and reaches(own, function):
            return f"{dotted_path(cls)}.{name}"
    return dotted_path(function)
