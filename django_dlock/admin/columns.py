"""The cells of a lock's row, on every page."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from django_dlock import display
from django_dlock.admin.changelist import Row
from django_dlock.core.holder import Holder

Column = Callable[[Row], str]

EXPLANATIONS = {
    "long_held": _("Held for far longer than its ttl. The holder is alive, but may be stuck."),
    "revoked": _("No longer renewed. It is free once the holder lets go or its time runs out."),
    "running_out": _("Not renewed lately. The holder has died, or has finished or detached it."),
}


def column(title: Any, ordering: str) -> Callable[[Callable[[Row], object]], Column]:
    """`ordering` lists attributes of LockInfo. A cell repeats its title for narrow screens."""

    def decorate(content: Callable[[Row], object]) -> Column:
        @admin.display(description=title, ordering=ordering)
        def cell(row: Row) -> str:
            return format_html('<div data-label="{}">{}</div>', capfirst(title), content(row))

        cell.__name__ = content.__name__
        return cell

    return decorate


def who(holder: Holder) -> str:
    parts = display.printable(holder.source).split(".")
    return format_html(
        '{} <span class="dlock-place">{} · <span class="dlock-process">{}</span></span>',
        format_html_join(mark_safe(".<wbr>"), "{}", zip(parts)),  # It may wrap after a dot.
        display.printable(f"{display.KINDS.get(holder.kind, holder.kind)} {holder.detail}".strip()),
        display.printable(f"{holder.host}:{holder.pid}"),
    )


@column(_("name"), "name")
def lock(row: Row) -> str:
    badges = format_html_join(
        "",
        ' <span class="dlock-badge dlock-{}" title="{}">{}</span>',
        ((state, EXPLANATIONS[state], label) for state, label in display.states(row.info).items()),
    )
    link = format_html(
        '<a href="{}" data-key="{}"><bdi>{}</bdi></a>{}', row.url, row.pk, row.name, badges
    )
    if tenant := row.info.scope or row.info.holder.tenant:
        label = _("Tenant %(name)s") % {"name": display.printable(tenant)}
        return format_html('{} <span class="dlock-place">{}</span>', link, label)
    return link


@column(_("alias"), "using")
def alias(row: Row) -> str:
    return row.info.using


@column(_("mode"), "mode")
def mode(row: Row) -> str:
    return display.mode(row.info)


@column(_("holder"), "holder.source holder.host holder.pid")
def holder(row: Row) -> str:
    return who(row.info.holder)


@column(_("held for"), "held_for")
def held_for(row: Row) -> str:
    return display.duration(row.info.held_for)


@column(_("time left"), "remaining")
def time_left(row: Row) -> str:
    return display.duration(row.info.remaining)


@column(_("waiters"), "waiters")
def waiters(row: Row) -> str:
    count = row.info.waiters
    return format_html("<strong>{}</strong>", count) if count else "0"


@column(_("fence"), "fence")
def fence(row: Row) -> int:
    return row.info.fence


@admin.display(
    description=mark_safe('<input type="checkbox" id="action-toggle" autocomplete="off">')
)
def tick(row: Row) -> str:
    """With autocomplete, Back would restore the ticks by position, on to other holders."""
    return format_html(
        '<input type="checkbox" class="action-select" name="_selected_action" value="{}" '
        'autocomplete="off" aria-label="{}">{}',
        row.pk,
        _("Select this holder"),
        row.remembered,
    )


COLUMNS = (lock, alias, mode, holder, held_for, time_left, waiters, fence)


def table(rows: list[Row], with_ticks: bool = False) -> dict[str, Any]:
    """What holders.html needs, on the pages that have no changelist."""
    shown = (tick, *COLUMNS) if with_ticks else COLUMNS
    return {
        "titles": [each.short_description for each in shown],  # type: ignore[attr-defined]
        "rows": [(row, [(each.__name__, each(row)) for each in shown]) for row in rows],
    }
