"""The list, the page of one lock, and the confirmation of an action."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, re_path, reverse
from django.utils.translation import gettext_lazy as _

from django_dlock import display
from django_dlock.admin import changelist, columns, parked
from django_dlock.admin.actions import ACTIONS, Action, history, perform, report_gone
from django_dlock.admin.changelist import Row
from django_dlock.admin.visibility import listing_for, may_see_history, object_id

TEMPLATES = "admin/django_dlock/lock"
HISTORY = 10


class LockAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = columns.COLUMNS
    list_display_links = None
    list_filter = (
        changelist.StateFilter,
        changelist.AliasFilter,
        changelist.ModeFilter,
        changelist.KindFilter,
    )
    search_fields = ("name",)
    search_help_text = _("By name, host, process id, view, task, path or fence.")
    show_facets = admin.ShowFacets.NEVER
    # The admin's own actions work on querysets, and on "all pages", which nobody has been shown.
    actions = None

    @property
    def media(self) -> forms.Media:
        return forms.Media(css={"all": ["django_dlock/admin.css"]}, js=["django_dlock/admin.js"])

    def has_release_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_dlock.release_lock"))

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_view_permission(request) or self.has_release_permission(request)

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return changelist.LockChangeList

    def get_list_display(self, request: HttpRequest) -> Any:
        checkbox = ["action_checkbox"] if self.has_release_permission(request) else []
        return [*checkbox, *self.list_display]

    def get_urls(self) -> list[URLPattern]:
        guard, name = self.admin_site.admin_view, "django_dlock_lock_{}".format
        return [
            path("", guard(self.changelist_view), name=name("changelist")),
            re_path(r"^(\w+)/change/$", guard(self.detail_view), name=name("change")),
            re_path(r"^(\w+)/discard/$", guard(self.discard_view), name=name("discard")),
            *(
                path(f"{each.slug}/", guard(self.action_view), {"action": each}, name(each.slug))
                for each in ACTIONS
            ),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {**self._context(request), "title": _("Held locks"), **(extra_context or {})}
        return super().changelist_view(request, context | parked.section(request))

    def detail_view(self, request: HttpRequest, lock_id: str) -> HttpResponse:
        context = self._context(request)
        locks = [info for info in listing_for(request).locks if object_id(info) == lock_id]
        logged = list(history(lock_id)[:HISTORY]) if may_see_history(request, lock_id) else []
        rows = [Row(info, self.admin_site.name, context["kept_filters"]) for info in locks]
        queue = [
            (columns.who(each.holder), display.MODES[each.mode], display.duration(each.waiting_for))
            for each in (locks[0].queue if locks else ())
        ]
        context.update(columns.table(rows), queue=queue, history=logged)
        context.update(parked.section(request, lock_id))
        names = [row.name for row in (*rows, *context["parked"])]
        title = names[0] if names else logged[0].object_repr if logged else _("Not held")
        return self._page(request, "detail.html", title, context)

    def action_view(self, request: HttpRequest, action: Action) -> HttpResponse:
        """Ask, and then act. A holder is picked by its id, which its successor does not share."""
        if not self.has_release_permission(request):
            raise PermissionDenied
        context = self._context(request)
        selected = set(request.POST.getlist(ACTION_CHECKBOX_NAME))
        locks = [info for info in listing_for(request).locks if info.id in selected]
        report_gone(request, len(selected) - len(locks))
        if not selected:
            messages.warning(request, _("Select a lock first."))
        elif request.POST.get("post") == "yes":
            perform(request, action, locks)
        elif locks:
            rows = [Row(info, self.admin_site.name) for info in locks]
            context.update(columns.table(rows), action=action)
            return self._page(request, "confirm.html", action.title, context)
        return HttpResponseRedirect(context["list_url"])

    def discard_view(self, request: HttpRequest, lock_id: str) -> HttpResponse:
        if not self.has_release_permission(request):
            raise PermissionDenied
        context = self._context(request) | parked.section(request, lock_id)
        if failure := context.get("parked_failure"):
            messages.error(request, failure)
        elif not context["parked"]:
            messages.warning(request, _("No tasks are parked behind this name any more."))
        elif (last := request.POST.get("last", "")).isdecimal() and len(last) < 19:
            parked.discard_shown(request, context["parked"], int(last))
        else:
            context["last"] = str(max(row.info.last for row in context["parked"]))
            return self._page(request, "discard.html", _("Discard parked tasks"), context)
        return HttpResponseRedirect(context["list_url"])

    def _context(self, request: HttpRequest) -> dict[str, Any]:
        if not self.has_view_permission(request):
            raise PermissionDenied
        preserved = self.get_preserved_filters(request)
        url = reverse("admin:django_dlock_lock_changelist", current_app=self.admin_site.name)
        kept: Any = {"opts": self.opts, "preserved_filters": preserved}
        failures = listing_for(request).failures
        context = {
            "failures": {alias: display.printable(error) for alias, error in failures.items()},
            "may_release": self.has_release_permission(request),
            "list_url": add_preserved_filters(kept, url),
            "kept_filters": f"?{preserved}" if preserved else "",
        }
        # Showing a message uses it up, and nobody would see it in a refresh.
        return {**context, "messages": ()} if "Dlock-Refresh" in request.headers else context

    def _page(
        self, request: HttpRequest, template: str, title: Any, context: dict[str, Any]
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        frame = {"opts": self.opts, "media": self.media, "has_view_permission": True}
        titles = {"title": title, "subtitle": None, "original": title}
        context = {**self.admin_site.each_context(request), **frame, **titles, **context}
        return TemplateResponse(request, f"{TEMPLATES}/{template}", context)
