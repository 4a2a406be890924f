"""`LockMiddleware`: a lock that is refused anywhere in a view gets the decorator's answer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse
from django.template.response import SimpleTemplateResponse

from django_dlock.errors import LockError
from django_dlock.integrations import ninja
from django_dlock.integrations.admin_refusals import admin_refusal
from django_dlock.integrations.refusals import is_refusal, refusal

__all__ = ["LockMiddleware"]


class LockMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)
        with suppress(ImportError):  # The project has no django-ninja.
            ninja.answer_refusals()

    def __call__(self, request: HttpRequest) -> Any:
        setattr(request, ninja.WANTS_ANSWER, True)
        return self.get_response(request)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """The error has left the request's transaction by now, and so has rolled it back."""
        if not (isinstance(error, LockError) and is_refusal(error)):
            return None
        response = admin_refusal(request, error) or refusal(request, error)
        # Django would not render it if the error came from rendering the view's own.
        return response.render() if isinstance(response, SimpleTemplateResponse) else response
