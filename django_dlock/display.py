"""Locks in words, for the admin and the command line."""

from django.utils.translation import gettext, gettext_lazy, pgettext_lazy

from django_dlock.core.listing import LockInfo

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


def printable(value: object) -> str:
    """Escape what a terminal would obey, or a page could not encode. Names come from users."""
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode()
        for each in str(value)
    )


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
