"""Revoking and force-releasing the holders that an operator was shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext, ngettext_lazy

from django_dlock.admin.visibility import object_id
from django_dlock.core.listing import LockInfo, force_release, revoke
from django_dlock.display import printable
from django_dlock.errors import LockUnavailable
from django_dlock.models import Lock
from django_dlock.parking.listing import ParkedInfo


@dataclass(frozen=True)
class Action:
    #: In its URL.
    slug: str
    operation: Callable[[LockInfo], bool]
    title: Any
    logged: Any
    done: Any


ACTIONS = (
    Action(
        "revoke",
        revoke,
        _("Revoke"),
        _("Revoked from %(holder)s."),
        ngettext_lazy(
            "Revoked %d lock. It is free once its holder lets go or its time runs out.",
            "Revoked %d locks. Each is free once its holder lets go or its time runs out.",
        ),
    ),
    Action(
        "release",
        force_release,
        _("Force release"),
        _("Force-released from %(holder)s."),
        ngettext_lazy(
            "Released %d lock. Its holder may work on until it notices.",
            "Released %d locks. Their holders may work on until they notice.",
        ),
    ),
)


def perform(request: HttpRequest, action: Action, locks: list[LockInfo]) -> None:
    done = gone = 0
    try:
        for info in locks:
            if action.operation(info):
                done += 1
                log(request, info, action.logged % {"holder": f"{info.holder} ({info.fence})"})
            else:
                gone += 1
    except LockUnavailable as error:
        text = _("Stopped at “%(name)s”, which may or may not have been changed. %(error)s")
        messages.error(request, printable(text % {"name": info.name, "error": error}))
    if done:
        messages.success(request, action.done % done)
    report_gone(request, gone)


def report_gone(request: HttpRequest, count: int) -> None:
    if count:
        text = ngettext(
            "%d selected holder is no longer listed, so its lock was left alone.",
            "%d selected holders are no longer listed, so their locks were left alone.",
            count,
        )
        messages.warning(request, text % count)


def history(lock_id: str) -> Any:
    entries = LogEntry.objects.filter(content_type=get_content_type_for_model(Lock))
    return entries.filter(object_id=lock_id).select_related("user")


def log(request: Any, info: LockInfo | ParkedInfo, message: str) -> None:
    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=get_content_type_for_model(Lock),
        object_id=object_id(info),
        object_repr=printable(info.name)[:200],
        action_flag=CHANGE,
        change_message=printable(message),
    )
