"""The admin's search, filters, sorting and pages, over a list of locks and not a queryset."""

from operator import attrgetter
from typing import Any

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.utils import quote
from django.contrib.admin.views.main import ChangeList
from django.http import HttpRequest
from django.urls import reverse
from django.utils.functional import cached_property
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.translation import gettext_lazy as _

from django_dlock import display
from django_dlock.admin.visibility import listing_for, name_in_url, object_id
from django_dlock.core.listing import LockInfo
from django_dlock.models import Lock


class Row:
    """As much of a model instance as the admin's table needs."""

    _meta = Lock._meta

    def __init__(self, info: LockInfo, site_name: str, query: str = "") -> None:
        self.info = info
        self.pk = info.id
        self.name = display.name(info.name, display.LONGEST_NAME)
        page = "admin:django_dlock_lock_change"
        self.url = reverse(page, args=[quote(object_id(info))], current_app=site_name)
        if parts := list(filter(None, (urlencode(name_in_url(info)), query.lstrip("?")))):
            self.url += f"?{'&'.join(parts)}"

    @property
    def remembered(self) -> str:
        """Goes with its id, so that an action can say what became of a holder that has gone."""
        label = f"{self.info.using}\t{self.name}"
        return format_html('<input type="hidden" name="holder-{}" value="{}">', self.pk, label)

    def __str__(self) -> str:
        return self.name


class LockFilter(SimpleListFilter):
    attribute: str
    labels: dict[str, Any]

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return list(self.labels.items())

    def keeps(self, info: LockInfo) -> bool:
        return bool(attrgetter(self.attribute)(info) == self.value())


class AliasFilter(LockFilter):
    title, parameter_name, attribute = _("alias"), "alias", "using"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        aliases = listing_for(request).aliases
        return [(alias, alias) for alias in aliases] if len(aliases) > 1 else []


class ModeFilter(LockFilter):
    title, parameter_name, attribute, labels = _("mode"), "mode", "mode", display.MODES


class KindFilter(LockFilter):
    title, parameter_name, attribute, labels = _("holder"), "kind", "holder.kind", display.KINDS


class StateFilter(LockFilter):
    title, parameter_name = _("state"), "state"
    labels = {"waiters": _("Has waiters"), **display.STATES}

    def keeps(self, info: LockInfo) -> bool:
        return self.value() in self.labels and bool(getattr(info, str(self.value())))


class LockChangeList(ChangeList):
    @cached_property
    def kept_filters(self) -> str:
        """The query string that leads back to this search from another page."""
        return f"?{self.preserved_filters}" if self.preserved_filters else ""

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.filter_specs, self.has_filters, _, _, self.has_active_filters = self.get_filters(
            request
        )
        self.clear_all_filters_qs = self.get_query_string(remove=self.get_filters_params())
        locks = list(listing_for(request).locks)
        for spec in self.filter_specs:
            if isinstance(spec, LockFilter) and spec.value():
                locks = list(filter(spec.keeps, locks))
        if words := self.query.casefold().split():
            locks = _search(locks, words)
        # Sorting is stable, so the least significant column goes first.
        columns = dict(enumerate(self.list_display))
        for index, direction in reversed(self.get_ordering_field_columns().items()):
            if fields := getattr(columns.get(index), "admin_order_field", ""):
                locks.sort(key=attrgetter(*fields.split()), reverse=direction == "desc")
        return locks

    def get_results(self, request: HttpRequest) -> None:
        self.paginator = self.model_admin.get_paginator(request, self.queryset, self.list_per_page)
        # Not an error if the page has gone: the list shrinks while it is being watched.
        page = self.paginator.get_page(self.page_num)
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.result_count = self.paginator.count
        self.full_result_count = len(listing_for(request).locks)
        self.show_full_result_count = True
        self.can_show_all = self.result_count <= self.list_max_show_all
        shown: Any = self.queryset if self.show_all and self.can_show_all else page
        site_name = self.model_admin.admin_site.name
        self.result_list = [Row(info, site_name, self.kept_filters) for info in shown]


def _search(locks: list[LockInfo], words: list[str]) -> list[LockInfo]:
    """A name is found as it is written, and as it is shown."""
    queues = {id(info.queue): info.queue for info in locks}  # A name's holders share one.
    waiters = {key: " ".join(str(each.holder) for each in queue) for key, queue in queues.items()}

    def text(info: LockInfo) -> str:
        names = f"{info.name} {display.name(info.name)} {info.scope} {info.using}"
        return f"{names} {info.holder} {info.fence} {waiters[id(info.queue)]}".casefold()

    return [info for info in locks if all(map(text(info).__contains__, words))]
