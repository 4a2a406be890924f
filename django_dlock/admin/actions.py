"""Revoking and force-releasing the holders that an operator was shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from django_dlock import display
from django_dlock.admin.visibility import listing_for, object_id
from django_dlock.core.listing import LockInfo, force_release, revoke
from django_dlock.errors import LockUnavailable
from django_dlock.history.recorder import write_now
from django_dlock.models import Lock
from django_dlock.parking.listing import ParkedInfo

MOST_NAMED = 10
GONE = _("Left alone, as the holder that you chose has gone: %s")


@dataclass(frozen=True)
class Action:
    #: In its URL.
    slug: str
    operation: Callable[[LockInfo, str], bool]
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


def still_held(request: HttpRequest) -> list[LockInfo]:
    """The chosen holders that are still listed. The operator is told of each of the others."""
    listing, chosen = listing_for(request), set(request.POST.getlist("_selected_action"))
    locks = [info for info in listing.locks if info.id in chosen]
    gone, unknown = list[str](), list[str]()
    for holder_id in chosen - {info.id for info in locks}:
        alias, _tab, name = request.POST.get(f"holder-{holder_id}", "").partition("\t")
        could_be_there = alias in listing.failures if alias else listing.failures
        (unknown if could_be_there else gone).append(name or "?")
    if not chosen:
        messages.warning(request, _("Select a lock first."))
    _tell(request, messages.ERROR, _("Left alone, as the store cannot be read: %s"), unknown)
    _tell(request, messages.WARNING, GONE, gone)
    return locks


def perform(request: HttpRequest, action: Action, locks: list[LockInfo]) -> None:
    done, gone, revoked = 0, list[str](), list[str]()
    try:
        for info in locks:
            name = display.name(info.name, display.LONGEST_NAME)
            if info.revoked and action.slug == "revoke":
                revoked.append(name)
            elif action.operation(info, operator(request)):
                done += 1
                log(request, info, action.logged % {"holder": f"{info.holder} ({info.fence})"})
            else:
                gone.append(name)
    except LockUnavailable as error:
        text = _("Stopped at “%(name)s”, which may or may not have been changed. %(error)s")
        messages.error(request, text % {"name": name, "error": display.printable(error)})
    if done:
        messages.success(request, action.done % done)
        write_now()  # Another process may serve the next page.
    _tell(request, messages.INFO, _("Already revoked: %s"), revoked)
    _tell(request, messages.WARNING, GONE, gone)


def operator(request: Any) -> str:
    return f"{request.user.get_username()} (admin)"


def _tell(request: HttpRequest, level: int, text: Any, names: list[str]) -> None:
    if names:
        listed = [f"“{name}”" for name in sorted(names)[:MOST_NAMED]]
        more = [f"+{len(names) - MOST_NAMED}"] if len(names) > MOST_NAMED else []
        messages.add_message(request, level, text % ", ".join(listed + more))


def log(request: Any, info: LockInfo | ParkedInfo, message: str) -> None:
    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=get_content_type_for_model(Lock),
        object_id=object_id(info),
        object_repr=display.name(info.name)[:200],
        action_flag=CHANGE,
        change_message=display.printable(message),
    )
