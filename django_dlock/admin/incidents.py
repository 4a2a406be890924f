"""The Incidents page, and a lock's own history."""

import time
from datetime import datetime
from typing import Any

from django import forms
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.timezone import get_current_timezone
from django.utils.translation import gettext, gettext_lazy

from django_dlock import display
from django_dlock.admin import chart
from django_dlock.admin.base import ReadOnlyAdmin
from django_dlock.admin.columns import who
from django_dlock.admin.visibility import own_history
from django_dlock.core.holder import Holder
from django_dlock.core.settings import configured
from django_dlock.errors import LockUnavailable
from django_dlock.history.incident import Incident
from django_dlock.history.reading import COSTLIEST, bring_up_to_date

PER_PAGE, ON_A_LOCKS_PAGE = 50, 10
#: By its hours, a period's label and the seconds of each bar in its chart.
PERIODS = {
    "1": (gettext_lazy("Last hour"), 60),
    "24": (gettext_lazy("Last 24 hours"), 1800),
    "168": (gettext_lazy("Last 7 days"), 3 * 3600),
    "720": (gettext_lazy("Last 30 days"), 12 * 3600),
    "8784": (gettext_lazy("Last year"), 6 * 86400),
}


class Filters(forms.Form):
    q = forms.CharField(required=False, label=gettext_lazy("Search"), widget=forms.SearchInput)
    hours = forms.ChoiceField(
        required=False,
        label=gettext_lazy("Period"),
        choices=[(hours, label) for hours, (label, _) in PERIODS.items()],
    )
    kind = forms.ChoiceField(
        required=False,
        label=gettext_lazy("Kind"),
        choices=[("", gettext_lazy("All")), *display.INCIDENTS.items()],
    )
    alias = forms.ChoiceField(required=False, label=gettext_lazy("alias"))
    lock = forms.RegexField(r"^\w+$", required=False, widget=forms.HiddenInput)

    def __init__(self, query: dict[str, Any]) -> None:
        super().__init__({"hours": "24", **query})
        choices = [("", gettext("All")), *((alias, alias) for alias in configured())]
        self.fields["alias"].choices = choices  # type: ignore[attr-defined]
        self.full_clean()  # A value that is wrong selects all.

    def get(self, name: str) -> str:
        return str(self.cleaned_data.get(name) or "")


class IncidentRow:
    def __init__(self, incident: Incident) -> None:
        self.incident = incident
        self.at = datetime.fromtimestamp(incident.at, get_current_timezone())
        self.kind = display.kind_of_incident(incident)
        self.name = display.subject(incident, display.LONGEST_NAME)
        self.tenant = display.printable(incident.scope or incident.tenant)
        self.who = who(Holder.parse(incident.who)) if incident.who else ""
        self.what = display.what_happened(incident)


class IncidentAdmin(ReadOnlyAdmin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="django_dlock_incident_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view_permission(request)
        try:
            context = _findings(request.GET.dict())
        except (LockUnavailable, ImproperlyConfigured) as error:
            context = _failure(error)
        context |= extra_context or {}
        return self.page(request, "incident/list.html", gettext("Incidents"), context)


def _findings(query: dict[str, Any]) -> dict[str, Any]:
    filters, asked = Filters(query), query.get("p", "")
    page = max(int(asked), 1) if asked.isdecimal() and len(asked) < 7 else 1
    hours = filters.get("hours") or "24"
    step = PERIODS[hours][1]
    bars = int(hours) * 3600 // step
    selection = own_history(
        since=(time.time() // step - bars) * step,
        kind=filters.get("kind"),
        using=filters.get("alias"),
        lock_ids=filters.get("lock").split(),
        search=filters.get("q"),
    )
    bring_up_to_date()
    found = selection.incidents(PER_PAGE + 1, (page - 1) * PER_PAGE)
    return {
        "filters": filters,
        "is_filtered": any(map(filters.get, ("q", "kind", "alias", "lock"))),
        "chart": chart.draw(selection.counts(step), selection.since, step, bars + 1),
        "costs": [
            (cost, display.name(cost.name, display.LONGEST_NAME), display.duration(cost.waited))
            for cost in selection.costliest(COSTLIEST)
        ],
        "incidents": list(map(IncidentRow, found[:PER_PAGE])),
        "newer": page - 1,
        "older": page + 1 if len(found) > PER_PAGE else 0,
    }


def section(lock_id: str) -> dict[str, Any]:
    """For a lock's page."""
    try:
        found = own_history(lock_ids=[lock_id]).incidents(ON_A_LOCKS_PAGE)
    except (LockUnavailable, ImproperlyConfigured) as error:
        return _failure(error)
    return {"incidents": list(map(IncidentRow, found))}


def _failure(error: Exception) -> dict[str, Any]:
    text = gettext("The history cannot be read. %(error)s") % {"error": error}
    return {"incidents": [], "history_failure": display.printable(text)}
