"""A refusal in the admin, which is a message on the page that the user came from."""

import copy
from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from django_dlock.errors import LockBusy, LockUnavailable
from django_dlock.integrations.refusals import answer_to

FORM_VIEWS = ("add_view", "change_view")


def admin_refusal(request: Any, error: Exception) -> HttpResponse | None:
    """None if the request is not for a page of the admin, or no page could show the message."""
    match = request.resolver_match
    is_script = request.headers.get("Sec-Fetch-Dest") == "empty"
    if match.app_names[-1:] != ["admin"] or is_script or not (back := _way_back(request)):
        return None
    message = str(answer_to(error).message)
    is_form = hasattr(match.func, "model_admin") and match.func.__name__ in FORM_VIEWS
    if is_form and request.method == "POST":
        with suppress(LockBusy, LockUnavailable):  # The lock stands around the whole view.
            return _form_again(request, message)
    messages.error(request, message)
    return HttpResponseRedirect(back)


def _way_back(request: Any) -> str | None:
    back = request.headers.get("Referer")
    if not url_has_allowed_host_and_scheme(back, request.get_host()):
        back = reverse("admin:index", current_app=request.resolver_match.namespace)
    here = request.build_absolute_uri()
    return None if request.method == "GET" and request.build_absolute_uri(back) == here else back


def _form_again(request: Any, message: str) -> HttpResponse:
    """Show the form as if it were invalid, so that nothing that was typed is lost."""
    match = request.resolver_match
    model_admin = copy.copy(match.func.model_admin)

    def refuse(_form: object) -> None:
        raise ValidationError(message)

    def get_form(*args: Any, **kwargs: Any) -> type:
        form = match.func.model_admin.get_form(*args, **kwargs)
        return type(form)(form.__name__, (form,), {"clean": refuse})  # type: ignore[no-any-return]

    model_admin.get_form = get_form
    view = model_admin.admin_site.admin_view(getattr(model_admin, match.func.__name__))
    return view(request, *match.args, **match.kwargs)  # type: ignore[no-any-return]
