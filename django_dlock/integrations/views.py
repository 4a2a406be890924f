"""Telling a view from a helper, and Django's requests and views from DRF's."""

import functools
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.urls import get_resolver, get_urlconf
from django.views import View

from django_dlock.integrations.layers import layers, reaches

#: Besides the handlers, the methods of generic views whose result goes back as the response.
RESPONDERS = frozenset({"dispatch", "form_valid"})
DRF_RESPONDERS = frozenset({"list", "create", "retrieve", "update", "partial_update", "destroy"})


class _Roles(dict[type, str]):
    """What the instances of a class are to us. By class, so that a lazy object stays unread."""

    def __missing__(self, cls: type) -> str:
        if len(self) > 1000:  # Mocks, for one, make a class for each instance.
            self.clear()
        role = "request" if issubclass(cls, HttpRequest) else ""
        if any(base.__module__ == "rest_framework.request" for base in cls.__mro__):
            role = "drf request"
        elif issubclass(cls, View):
            role = "async view" if cls.view_is_async else "view"
        self[cls] = role
        return role


_roles = _Roles()


def find_request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Django's request or DRF's, where a view or a view's method has it."""
    for each in args[:2]:
        if role := _roles[type(each)]:
            request = getattr(each, "request", None) if "view" in role else each
            if request is not None:
                return request
    request = kwargs.get("request")
    return request if request is not None and _roles[type(request)] else None


def is_drf_request(value: object) -> bool:
    return _roles[type(value)] == "drf request"


def djangos_own(request: Any) -> Any:
    return request._request if _roles[type(request)] == "drf request" else request


def is_async_view(instance: object) -> bool:
    return _roles[type(instance)] == "async view"


def is_view(function: Any, instance: object, request: Any) -> bool:
    """A view is what a URL leads to. A helper's caller would mistake a 409 for a result."""
    if isinstance(instance, View):
        names = {*RESPONDERS, *instance.http_method_names}
        if is_drf_class(type(instance)):
            names |= DRF_RESPONDERS
        handler = getattr(instance, str(request.method).lower(), None)
        return getattr(function, "__name__", "") in names or reaches(handler, function)
    match = getattr(request, "resolver_match", None)
    if match and _leads_to(match.func, function):
        return True
    routed = _callbacks(get_resolver(get_urlconf())) if hasattr(settings, "ROOT_URLCONF") else ()
    return any(_leads_to(callback, function) for callback in routed)


def _leads_to(callback: Any, function: Any) -> bool:
    return any(
        layer is function or _is_api_view_of(drf_class_of(layer), function)
        for layer in layers(callback)
    )


def _is_api_view_of(cls: Any, function: Any) -> bool:
    """@api_view hides the function in a class, and gives that class the function's name."""
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return cls is not None and (cls.__module__, cls.__name__) == name


@functools.lru_cache(maxsize=16)
def _callbacks(resolver: Any) -> list[Any]:
    return [
        callback
        for each in resolver.url_patterns
        for callback in (
            _callbacks.__wrapped__(each) if hasattr(each, "url_patterns") else [each.callback]
        )
    ]


def is_drf_class(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, View) and hasattr(cls, "finalize_response")


def drf_class_of(function: Any) -> Any:
    cls = getattr(function, "cls", None)
    return cls if is_drf_class(cls) else None


def answers_an_exception(response: object) -> bool:
    """Whether DRF has turned an exception into this response, out of a transaction's sight."""
    return isinstance(response, HttpResponse) and getattr(response, "exception", None) is True
