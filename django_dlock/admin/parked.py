"""The table of parked tasks on the lock pages, and discarding them."""

from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.http import HttpRequest
from django.utils.translation import gettext, ngettext

from django_dlock import display
from django_dlock.admin.actions import log, operator
from django_dlock.admin.visibility import object_id, parked_for
from django_dlock.errors import LockUnavailable
from django_dlock.history.recorder import write_now
from django_dlock.parking.listing import ParkedInfo, discard

MOST_SHOWN = 100


class ParkedRow:
    def __init__(self, info: ParkedInfo) -> None:
        self.info = info
        self.lock_id = object_id(info)
        self.name = display.name(info.name, display.LONGEST_NAME)
        self.tenant = display.printable(info.scope or info.tenant)
        self.oldest = display.duration(info.oldest)


def section(request: HttpRequest, lock_id: str = "") -> dict[str, Any]:
    """For parked.html: one lock's lines, or the longest of those that the search finds."""
    try:
        found = parked_for(request)
    except LockUnavailable as error:
        text = gettext("The parked tasks cannot be read. %(error)s") % {"error": error}
        return {"parked": [], "parked_failure": display.printable(text)}
    if lock_id:
        found = [info for info in found if object_id(info) == lock_id]
    for word in request.GET.get("q", "").replace("␣", " ").casefold().split():
        found = [each for each in found if word in f"{each.name} {each.scope}".casefold()]
    found.sort(key=lambda info: -info.tasks)
    shown = list(map(ParkedRow, found[:MOST_SHOWN]))
    return {"parked": shown, "parked_unshown": len(found) - len(shown)}


def discard_shown(request: HttpRequest, rows: list[ParkedRow], last: int) -> None:
    """`last` spares the tasks that were parked after the operator was asked."""
    try:
        count = sum(discard(replace(row.info, last=last), operator(request)) for row in rows)
    except LockUnavailable as error:
        text = gettext("Some of the tasks may not have been discarded. %(error)s")
        messages.error(request, display.printable(text % {"error": error}))
        return
    text = ngettext("Discarded %d parked task.", "Discarded %d parked tasks.", count) % count
    write_now()
    log(request, rows[0].info, text)
    messages.success(request, text)
