"""Putting a lock on a function, a method or a view class."""

import functools
import inspect
from types import MethodType
from typing import Any

from django.views import View

from django_dlock.core.keys import names_from_call, signature_of
from django_dlock.core.options import Options
from django_dlock.integrations import ninja, views, wrappers
from django_dlock.integrations.call import Locked
from django_dlock.integrations.layers import bound_method, dotted_path, method_path, view_class_of
from django_dlock.integrations.placement import refuse_if_registered
from django_dlock.integrations.tasks.current import join_celery

#: (self, request, *args, **kwargs), which is all that is known of a view class's arguments.
_DISPATCH = inspect.signature(View.dispatch)

#: method_decorator decorates anew for every request, so what can be kept is. An entry refers to
#: its key and options, which keeps their ids from being used again.
_methods: dict[tuple[object, ...], tuple[Locked, wrappers.Wrap]] = {}
MOST_METHODS = 4096


def decorate(target: Any, key: object, options: Options) -> Any:
    if method := bound_method(target):
        return _lock_bound_method(target, method, key, options)
    refuse_if_registered(target)
    join_celery()
    if isinstance(target, staticmethod | classmethod):
        return type(target)(decorate(target.__func__, key, options))
    if isinstance(target, type):
        return _lock_view_class(target, key, options)
    if not callable(target):
        raise TypeError(f"distributed_lock(...) decorates a function or a view, not {target!r}.")
    return _lock_function(target, key, options)


def _lock_function(function: Any, key: object, options: Options) -> Any:
    # as_view() may take on the signature of dispatch(), with a `self` that it does not have.
    signature = _without_self(_DISPATCH) if view_class_of(function) else signature_of(function)
    locked = _describe(function, dotted_path(function), signature, key, options)
    locked.innermost = not getattr(function, "dlock_locked", False)
    wrap = _choose_wrap(function, locked)
    wrapper = locked.wrapper = wrap(locked, function, None)
    functools.update_wrapper(wrapper, function)
    wrapper.dlock_locked = True
    # Celery checks the arguments of delay() without following __wrapped__. method_decorator
    # would copy the signature of the dummy that it tries us on to the real method.
    if inspect.isfunction(function) and function.__module__ != "django.utils.decorators":
        wrapper.__signature__ = signature
        if wrap not in (wrappers.wrap_generator, wrappers.wrap_async_generator):
            ninja.prepare(wrapper, lambda: setattr(locked, "is_operation", True))
    return wrapper


def _lock_bound_method(target: Any, method: MethodType, key: object, options: Options) -> Any:
    function, bound = method.__func__, method.__self__
    identity = function, type(bound), getattr(target, "__code__", None), id(key), id(options)
    known = _methods.get(identity)
    if known is None:
        locked = _describe_method(function, method_path(method), key, options)
        if len(_methods) >= MOST_METHODS:
            _methods.clear()
        known = _methods[identity] = locked, _choose_wrap(target, locked)
    locked, wrap = known
    wrapper = wrap(locked, target, bound)
    # What functools.update_wrapper does, without the costly part that no request needs.
    wrapper.__dict__.update(target.__dict__, __wrapped__=target)
    wrapper.__name__ = locked.name
    return wrapper


def _lock_view_class(cls: Any, key: object, options: Options) -> Any:
    if not issubclass(cls, View):
        raise TypeError(f"{cls.__name__} is not a view class: decorate one of its methods.")
    if options.atomic and cls.view_is_async:
        raise TypeError(f"atomic needs a sync view, and {cls.__name__} is async.")
    locked = _describe_method(View.dispatch, dotted_path(cls), key, options)

    if views.is_drf_class(cls):
        # Lock the handler, so that only requests that pass DRF's checks take the lock.
        initial = cls.initial

        @functools.wraps(initial)
        def locking_initial(view: Any, request: Any, *args: Any, **kwargs: Any) -> None:
            initial(view, request, *args, **kwargs)
            name = request.method.lower()
            if name in view.http_method_names and (handler := getattr(view, name, None)):
                is_async = views.is_async_view(view)
                wrap = wrappers.wrap_coroutine if is_async else wrappers.wrap_function
                setattr(view, name, wrap(locked, handler, view))

        cls.initial = locking_initial
    else:
        dispatch = cls.dispatch
        wrap = _choose_wrap(dispatch, locked)

        @functools.wraps(dispatch)
        def locking_dispatch(view: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrap(locked, MethodType(dispatch, view), view)(*args, **kwargs)

        cls.dispatch = locking_dispatch
    return cls


def _describe_method(function: Any, source: str, key: object, options: Options) -> Locked:
    """For a method whose `self` is bound already. A key function does not get it."""
    signature = signature_of(function)
    signature = _without_self(signature) if callable(key) else signature
    locked = _describe(function, source, signature, key, options)
    locked.wrapper = function
    return locked


def _describe(
    function: Any, source: str, signature: inspect.Signature, key: object, options: Options
) -> Locked:
    template = source.replace("{", "{{").replace("}", "}}") if key is None else key
    name = getattr(function, "__name__", "")
    return Locked(options, key, names_from_call(template, signature), source, name)


def _choose_wrap(function: Any, locked: Locked) -> wrappers.Wrap:
    wrap = wrappers.choose(function)
    if locked.options.atomic and wrap is not wrappers.wrap_function:
        raise TypeError(
            f"atomic needs a plain sync function, and {locked.source} is async or a generator. "
            "Move the transaction into a sync function, and lock that."
        )
    return wrap


def _without_self(signature: inspect.Signature) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    takes_it_among_others = parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    return signature if takes_it_among_others else signature.replace(parameters=parameters[1:])
