"""Locks in words, for the admin and the command line."""

import re

from django.utils.translation import gettext, gettext_lazy, ngettext, pgettext_lazy

from django_dlock.core.listing import LockInfo
from django_dlock.history.incident import Incident

MODES = {
    "exclusive": gettext_lazy("Exclusive"),
    "shared": gettext_lazy("Shared"),
    "semaphore": gettext_lazy("Semaphore"),
}
KINDS = {
    "view": pgettext_lazy("kind of code", "View"),
    "task": pgettext_lazy("kind of code", "Task"),
    "command": pgettext_lazy("kind of code", "Command"),
    "function": pgettext_lazy("kind of code", "Function"),
    "ticket": pgettext_lazy("kind of code", "Handed on"),
    "finished": pgettext_lazy("kind of code", "Finished"),
}
#: By the attribute of LockInfo that says so.
STATES = {
    "long_held": gettext_lazy("Held long"),
    "revoked": gettext_lazy("Revoked"),
    "running_out": gettext_lazy("Running out"),
}
INCIDENTS = {
    "contention": gettext_lazy("Contention"),
    "lost": gettext_lazy("Lease lost"),
    "died": gettext_lazy("Holder died"),
    "revoked": gettext_lazy("Revoked"),
    "released": gettext_lazy("Force-released"),
    "discarded": gettext_lazy("Tasks discarded"),
    "outage": gettext_lazy("Store outage"),
    "grace": gettext_lazy("Grace period"),
}
#: Of a name in a table.
LONGEST_NAME = 90

_NEEDS_CARE = re.compile(r"[ ␣\\]")
_JOINERS = re.compile("[\u200c\u200d\U000e0020-\U000e007f]")
_LOOKS_ESCAPED = re.compile(r"\\(?=[\\xuUntr])")


def printable(value: object) -> str:
    """Escape what a terminal would obey, or a page could not encode. Names come from users."""
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode()
        for each in str(value)
    )


def name(value: str, longest: int = 0) -> str:
    """A lock's name, so that it reads as it was written and two different ones look different."""
    if 0 < longest < len(value):
        value = f"{value[: longest * 2 // 3]}…{value[-longest // 3 :]}"
    if value.isprintable() and not _NEEDS_CARE.search(value):
        return value
    value = _LOOKS_ESCAPED.sub(r"\\\\", value)
    return "".join(_character(value, at) for at in range(len(value)))


def _character(text: str, at: int) -> str:
    before, it, after = text[max(at - 1, 0) : at], text[at], text[at + 1 : at + 2]
    if it in " \u3000" and before.strip() and after.strip():
        return it
    if (
        _JOINERS.match(it) and not before.isascii()
    ):  # They shape emoji, and scripts such as Persian.
        return it
    return {" ": "␣", "␣": r"\u2423"}.get(it) or printable(it)


def kind_of_incident(incident: Incident) -> str:
    return str(INCIDENTS.get(incident.kind, incident.kind))


def what_happened(incident: Incident) -> str:
    """What its kind does not say."""
    count, by = incident.events, printable(incident.detail)
    match incident.kind:
        case "contention":
            return contention(count, incident.refusals, incident.waited)
        case "outage":
            failed = ngettext("%d call failed.", "%d calls failed.", count) % count
            return f"{failed} {by}".strip()
        case "grace":
            return gettext("The store had forgotten its locks, and waited for their holders.")
        case "discarded":
            tasks = ngettext("%d task", "%d tasks", count) % count
            return gettext("%(tasks)s, by %(who)s") % {"tasks": tasks, "who": by} if by else tasks
    if not incident.name:
        return ngettext("%d lock", "%d locks", count) % count
    return gettext("By %(who)s") % {"who": by} if by else ""


def contention(events: int, refusals: int, waited: float) -> str:
    text = gettext("%(refusals)s refused, %(waits)s kept waiting, %(time)s of waiting in all")
    return text % {
        "refusals": f"{refusals:,}",
        "waits": f"{events - refusals:,}",
        "time": duration(waited),
    }


def subject(incident: Incident, longest: int = 0) -> str:
    if incident.name:
        return name(incident.name, longest)
    is_store = incident.kind in ("outage", "grace")
    return gettext("(the whole store)") if is_store else gettext("(other names)")


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return gettext("%(seconds)s s") % {"seconds": f"{seconds:.1f}"}
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        template = gettext("%(days)s d %(hours)s h")
    elif hours:
        template = gettext("%(hours)s h %(minutes)s min")
    elif minutes:
        template = gettext("%(minutes)s min %(seconds)s s")
    else:
        template = gettext("%(seconds)s s")
    return template % {"days": days, "hours": hours, "minutes": minutes, "seconds": whole_seconds}


def mode(info: LockInfo) -> str:
    """With the places that are taken, where there is a limit: "Semaphore 2/3"."""
    places = f" {info.holders}/{info.limit}" if info.limit > 1 else ""
    return f"{MODES[info.mode]}{places}"


def states(info: LockInfo) -> dict[str, str]:
    return {state: str(label) for state, label in STATES.items() if getattr(info, state)}
