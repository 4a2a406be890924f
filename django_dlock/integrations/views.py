"""Telling a view from a helper, and what a view answers when it cannot have its lock."""

import functools
from http import HTTPStatus
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.urls import get_resolver, get_urlconf
from django.utils.cache import add_never_cache_headers
from django.utils.translation import gettext as _
from django.views import View

from django_dlock.errors import LockBusy, LockUnavailable
from django_dlock.integrations.layers import layers, reaches
from django_dlock.signals import logger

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
        layer is function or _is_api_view_of(_drf_class(layer), function)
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


def _drf_class(function: Any) -> Any:
    cls = getattr(function, "cls", None)
    return cls if is_drf_class(cls) else None


def answers_an_exception(response: object) -> bool:
    """Whether DRF has turned an exception into this response, out of a transaction's sight."""
    return isinstance(response, HttpResponse) and getattr(response, "exception", None) is True


def refuse(error: Exception, function: Any, instance: Any, request: Any) -> Any:
    """The response. It names neither the lock nor its holder."""
    if isinstance(error, LockBusy):
        status, code, retry_after = HTTPStatus.CONFLICT, "lock_busy", 1
        message = _("This is being worked on. Please try again in a moment.")
    elif isinstance(error, LockUnavailable):
        logger.error("A view could not have the lock %r: %r", error.name, str(error))
        status, code, retry_after = HTTPStatus.SERVICE_UNAVAILABLE, "lock_unavailable", 5
        message = _("The service is unavailable. Please try again in a moment.")
    else:
        status, code, retry_after = HTTPStatus.BAD_REQUEST, "invalid", 0
        message = _("A value in the request is missing, empty or too long.")

    if view_class := _drf_class(function):
        instance = view_class(**function.initkwargs)
        instance.action_map = getattr(function, "actions", {})
    if is_drf_request(request) or is_drf_class(type(instance)):
        return _refuse_as_drf(instance, request, status, code, message, retry_after)
    response = HttpResponse(message, status=status, content_type="text/plain; charset=utf-8")
    if retry_after:
        response["Retry-After"] = str(retry_after)
    add_never_cache_headers(response)
    return response


def _refuse_as_drf(
    view: Any, request: Any, status: int, code: str, message: str, retry_after: int
) -> Any:
    """Let the project's exception handler and renderers make the response."""
    from rest_framework.exceptions import APIException

    exception: Any = APIException(message, code)
    exception.status_code, exception.wait = int(status), retry_after
    if is_drf_request(request):
        raise exception
    # The lock stands outside DRF's dispatch(), so do the little of it that an error needs.
    match = request.resolver_match
    view.args, view.kwargs = (match.args, match.kwargs) if match else ((), {})
    view.format_kwarg = view.get_format_suffix(**view.kwargs)
    view.request = request = view.initialize_request(request)
    view.headers = view.default_response_headers
    return view.finalize_response(request, view.handle_exception(exception))
