"""A refusal in the admin, which is a message on the page that the user came from."""

import copy
from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from django.utils.http import url_has_allowed_host_and_scheme

from django_dlock.errors import LockBusy, LockUnavailable
from django_dlock.integrations.refusals import answer_to, frame_of
from django_dlock.integrations.requests import discard_changes


def admin_refusal(request: Any, error: Exception) -> HttpResponse | None:
    """None if the request is not for a page of the admin, or no page could show the message."""
    match = request.resolver_match
    is_script = request.headers.get("Sec-Fetch-Dest") == "empty"
    if match.app_names[-1:] != ["admin"] or is_script or not (back := _way_back(request)):
        return None
    message = str(answer_to(error).message)
    discard_changes(request)
    form_view = frame_of(error, "ModelAdmin._changeform_view")
    if form_view and request.method == "POST":
        with suppress(LockBusy, LockUnavailable):  # Even showing the form needs the lock.
            return _form_again(form_view.f_locals, message)
    messages.error(request, message)
    return HttpResponseRedirect(back)


def _way_back(request: Any) -> str | None:
    back = request.headers.get("Referer")
    if not url_has_allowed_host_and_scheme(back, request.get_host()):
        back = reverse("admin:index", current_app=request.resolver_match.namespace)
    here = request.build_absolute_uri()
    return None if request.method == "GET" and request.build_absolute_uri(back) == here else back


def _form_again(call: dict[str, Any], message: str) -> HttpResponse:
    """Show the form as if it were invalid, so that nothing that was typed is lost.

    Only Django's own view runs again. What a project has put around it may write.
    """
    from django.contrib.admin import ModelAdmin

    def refuse(_form: object) -> None:
        raise ValidationError(message)

    def get_form(*args: Any, **kwargs: Any) -> type:
        form = call["self"].get_form(*args, **kwargs)
        return type(form)(form.__name__, (form,), {"clean": refuse})  # type: ignore[no-any-return]

    model_admin = copy.copy(call["self"])
    model_admin.get_form = get_form
    arguments = (call[name] for name in ("request", "object_id", "form_url", "extra_context"))
    response: HttpResponse = vars(ModelAdmin)["_changeform_view"](model_admin, *arguments)
    add_never_cache_headers(response)
    return response
