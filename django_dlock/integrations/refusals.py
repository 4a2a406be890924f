"""What a view answers when it cannot have its lock. No answer names the lock or its holder."""

from http import HTTPStatus
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.template import TemplateDoesNotExist, loader
from django.template.backends.django import DjangoTemplates
from django.template.response import TemplateResponse
from django.urls import get_script_prefix
from django.utils.cache import add_never_cache_headers, patch_vary_headers
from django.utils.translation import gettext_lazy as _

from django_dlock.core.keys import BadName
from django_dlock.core.ownership import running_loop
from django_dlock.errors import LockBusy, LockUnavailable
from django_dlock.integrations import views
from django_dlock.integrations.layers import layers
from django_dlock.integrations.requests import discard_changes
from django_dlock.signals import logger

#: Set on a request whose exception a NinjaAPI is handling.
NINJA_API = "_dlock_ninja_api"
TEMPLATES = Path(__file__).parents[1] / "templates"


class Answer(NamedTuple):
    status: int
    #: DRF's error code.
    code: str
    message: Any
    retry_after: int = 0
    template: str = ""


ANSWERS = {
    LockBusy: Answer(
        HTTPStatus.CONFLICT.value,
        "lock_busy",
        _("This is being worked on. Please try again in a moment."),
        retry_after=1,
        template="django_dlock/busy.html",
    ),
    LockUnavailable: Answer(
        HTTPStatus.SERVICE_UNAVAILABLE.value,
        "lock_unavailable",
        _("The service is unavailable. Please try again in a moment."),
        retry_after=5,
        template="django_dlock/unavailable.html",
    ),
    BadName: Answer(
        HTTPStatus.BAD_REQUEST.value,
        "invalid",
        _("A value in the request is missing, empty or too long."),
    ),
}


def is_refusal(error: Exception) -> bool:
    """An on_commit callback's error is none: the work is done, and must not be tried again."""
    follows_commit = frame_of(error, "BaseDatabaseWrapper.run_and_clear_commit_hooks")
    return isinstance(error, LockBusy | LockUnavailable | BadName) and not follows_commit


def frame_of(error: Exception, function: str) -> FrameType | None:
    """The call of that function which the error has come through, if any."""
    frames = (frame for frame, _line in walk_tb(error.__traceback__))
    return next((frame for frame in frames if frame.f_code.co_qualname == function), None)


def refusal(request: HttpRequest, error: Exception) -> HttpResponse:
    """The answer to LockBusy or LockUnavailable. Any other error is raised again.

    The request's transaction, if it is still open, rolls back.
    """
    if not is_refusal(error):
        raise error
    answer, request = answer_to(error), views.djangos_own(request)
    discard_changes(request)
    intact = [each for each in _in_atomic_request() if not each.needs_rollback]
    if api := vars(request).get(NINJA_API):
        response = _as_ninja(answer, api, request)
    else:
        routed = layers(getattr(request.resolver_match, "func", None))
        response = _respond(answer, next(filter(views.drf_class_of, routed), None), None, request)
    for connection in intact:
        # A TestCase's transaction is not the request's, though DRF takes it for that.
        connection.set_rollback(not connection.atomic_blocks[-1]._from_testcase)
    return response


def of_view(error: Exception, function: Any, instance: Any, request: Any) -> HttpResponse:
    """For the decorator, which knows the view."""
    return _respond(answer_to(error), function, instance, request)


def answer_to(error: Exception) -> Answer:
    if isinstance(error, LockUnavailable):
        logger.error("A view could not have the lock %r: %r", error.name, str(error))
    for kind, answer in ANSWERS.items():
        if isinstance(error, kind):
            return answer
    raise error


def wants_page(request: HttpRequest) -> bool:
    return request.get_preferred_type(["text/plain", "text/html"]) == "text/html"


def _in_atomic_request() -> list[Any]:
    known = connections.all(initialized_only=True)
    return [
        each for each in known if each.in_atomic_block and each.settings_dict["ATOMIC_REQUESTS"]
    ]


def _respond(answer: Answer, function: Any, instance: Any, request: Any) -> HttpResponse:
    if view_class := views.drf_class_of(function):
        instance = view_class(**function.initkwargs)
        instance.action_map = getattr(function, "actions", {})
    if views.is_drf_request(request) or views.is_drf_class(type(instance)):
        return _as_drf(answer, instance, request)  # type: ignore[no-any-return]
    if answer.template and wants_page(request):
        response = _as_page(answer, request)
    else:
        text = "text/plain; charset=utf-8"
        response = HttpResponse(str(answer.message), status=answer.status, content_type=text)
    patch_vary_headers(response, ["Accept"])
    return _with_headers(response, answer)


def _with_headers(response: HttpResponse, answer: Answer) -> HttpResponse:
    if answer.retry_after:
        response["Retry-After"] = str(answer.retry_after)
    add_never_cache_headers(response)
    return response


def _as_page(answer: Answer, request: HttpRequest) -> HttpResponse:
    template: Any
    try:
        template = loader.get_template(answer.template)
    except TemplateDoesNotExist:  # The project does not load apps' templates.
        engine = {"NAME": "django_dlock", "DIRS": [TEMPLATES], "APP_DIRS": False, "OPTIONS": {}}
        template = DjangoTemplates(engine).get_template(answer.template)
    context = {"safe_to_repeat": request.method in ("GET", "HEAD"), "home": get_script_prefix()}
    response = TemplateResponse(request, template, context, status=answer.status)
    # A project's template may query the database. After an async view, Django renders in a thread.
    return response if running_loop() else response.render()


def _as_drf(answer: Answer, view: Any, request: Any) -> Any:
    """Let the project's exception handler and renderers make the response."""
    from rest_framework.exceptions import APIException

    exception: Any = APIException(str(answer.message), answer.code)
    exception.status_code, exception.wait = answer.status, answer.retry_after
    if views.is_drf_request(request):
        raise exception
    # We stand outside DRF's dispatch(), so do the little of it that an error needs.
    match = request.resolver_match
    view.args, view.kwargs = (match.args, match.kwargs) if match else ((), {})
    view.format_kwarg = view.get_format_suffix(**view.kwargs)
    view.request = request = view.initialize_request(request)
    view.headers = view.default_response_headers
    return view.finalize_response(request, view.handle_exception(exception))


def _as_ninja(answer: Answer, api: Any, request: HttpRequest) -> HttpResponse:
    from ninja.errors import HttpError

    response = api.on_exception(request, HttpError(answer.status, str(answer.message)))
    return _with_headers(response, answer)
