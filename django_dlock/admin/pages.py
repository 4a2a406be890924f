"""The list, the page of one lock, and the confirmation of an action."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import get_token
from django.urls import URLPattern, path, re_path, reverse
from django.utils.translation import gettext_lazy as _

from django_dlock import display
from django_dlock.admin import changelist, columns, incidents, parked
from django_dlock.admin.actions import ACTIONS, Action, perform, still_held
from django_dlock.admin.base import ReadOnlyAdmin
from django_dlock.admin.changelist import Row
from django_dlock.admin.visibility import listing_for, object_id, read_named_lock
from django_dlock.core.holder import DLOCK_RUN
from django_dlock.core.listing import LockInfo, Unheld


class LockAdmin(ReadOnlyAdmin):
    list_display = columns.COLUMNS
    list_display_links = None
    list_filter = (
        changelist.StateFilter,
        changelist.AliasFilter,
        changelist.ModeFilter,
        changelist.KindFilter,
    )
    search_fields = ("name",)
    search_help_text = _("By name or fence, or by a holder's or waiter's host, process id or code.")
    show_facets = admin.ShowFacets.NEVER
    # The admin's own actions work on querysets, and on "all pages", which nobody has been shown.
    actions = None

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return changelist.LockChangeList

    def get_list_display(self, request: HttpRequest) -> Any:
        ticks = [columns.tick] if self.has_release_permission(request) else []
        return [*ticks, *self.list_display]

    def get_urls(self) -> list[URLPattern]:
        guard, name = self.admin_site.admin_view, "django_dlock_lock_{}".format
        return [
            path("", guard(self.changelist_view), name=name("changelist")),
            path("token/", guard(self.token_view), name=name("token")),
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

    def token_view(self, request: HttpRequest) -> HttpResponse:
        """These pages stay open for long, and a login in another tab ends their CSRF token."""
        return HttpResponse(get_token(request), content_type="text/plain")

    def detail_view(self, request: HttpRequest, lock_id: str) -> HttpResponse:
        self.require_view_permission(request)
        names = read_named_lock(request, lock_id)
        context, listing = self._context(request), listing_for(request)
        locks = [info for info in listing.locks if object_id(info) == lock_id]
        unheld = [info for info in listing.unheld if object_id(info) == lock_id]
        known: list[LockInfo | Unheld] = [*locks, *unheld]
        rows = [Row(info, self.admin_site.name, context["kept_filters"]) for info in locks]
        context["queue"] = [
            (columns.who(each.holder), display.MODES[each.mode], display.duration(each.waiting_for))
            for each in (known[0].queue if known else ())
        ]
        context |= columns.table(rows, with_ticks=context["may_release"] and len(rows) > 1)
        context |= parked.section(request, lock_id) | incidents.section(lock_id)
        names += [each.name for each in (*known, *(row.info for row in context["parked"]))]
        names += [row.incident.name for row in context["incidents"]]
        title = display.name(names[0], display.LONGEST_NAME) if names else _("Not held")
        if names and len(names[0]) > display.LONGEST_NAME:
            context["whole_name"] = display.name(names[0])
        return self.page(request, "lock/detail.html", title, context | {"lock_id": lock_id})

    def action_view(self, request: HttpRequest, action: Action) -> HttpResponse:
        """Ask, and then act. A holder is picked by its id, which its successor does not share."""
        context = self._context_for_acting(request)
        locks = still_held(request)
        if request.POST.get("post") == "yes":
            perform(request, action, locks)
        elif locks:
            commands = [info.holder.detail for info in locks if info.holder.source == DLOCK_RUN]
            context |= columns.table([Row(info, self.admin_site.name) for info in locks])
            context |= {"action": action, "commands": display.printable(", ".join(commands))}
            return self.page(request, "lock/confirm.html", action.title, context)
        return HttpResponseRedirect(context["back_url"])

    def discard_view(self, request: HttpRequest, lock_id: str) -> HttpResponse:
        context = self._context_for_acting(request) | parked.section(request, lock_id)
        if failure := context.get("parked_failure"):
            messages.error(request, failure)
        elif not context["parked"]:
            messages.warning(request, _("No tasks are parked behind this name any more."))
        elif (last := request.POST.get("last", "")).isdecimal() and len(last) < 19:
            parked.discard_shown(request, context["parked"], int(last))
        else:
            context["last"] = str(max(row.info.last for row in context["parked"]))
            return self.page(request, "lock/discard.html", _("Discard parked tasks"), context)
        return HttpResponseRedirect(context["back_url"])

    def _context(self, request: HttpRequest) -> dict[str, Any]:
        self.require_view_permission(request)
        preserved = self.get_preserved_filters(request)
        kept: Any = {"opts": self.opts, "preserved_filters": preserved}
        failures = listing_for(request).failures
        context = {
            "failures": {alias: display.printable(error) for alias, error in failures.items()},
            "may_release": self.has_release_permission(request),
            "list_url": add_preserved_filters(kept, self._url("changelist")),
            "kept_filters": f"?{preserved}" if preserved else "",
        }
        # Showing a message uses it up, and nobody would see it in a refresh.
        return {**context, "messages": ()} if "Dlock-Refresh" in request.headers else context

    def _context_for_acting(self, request: HttpRequest) -> dict[str, Any]:
        """An action ends where it began: on the list, or on the page of the lock `back`."""
        if not self.has_release_permission(request):
            raise PermissionDenied
        context = self._context(request)
        context["back_url"] = context["list_url"]
        if (back := request.POST.get("back") or request.GET.get("back", "")).isalnum():
            context |= {
                "back": back,
                "back_url": self._url("change", back) + context["kept_filters"],
            }
        return context

    def _url(self, page: str, *args: str) -> str:
        return reverse(
            f"admin:django_dlock_lock_{page}", args=args, current_app=self.admin_site.name
        )
