"""What the pages of locks and of incidents have in common."""

from typing import Any

import django
from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    @property
    def media(self) -> forms.Media:
        return forms.Media(css={"all": ["django_dlock/admin.css"]}, js=["django_dlock/admin.js"])

    def has_release_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_dlock.release_lock"))

    def has_view_permission(self, request: Any, obj: Any = None) -> bool:
        permissions = (f"django_dlock.{action}_lock" for action in ("view", "change", "release"))
        return any(map(request.user.has_perm, permissions))

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def require_view_permission(self, request: HttpRequest) -> None:
        if not self.has_view_permission(request):
            raise PermissionDenied

    def page(
        self, request: HttpRequest, template: str, title: Any, context: dict[str, Any]
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        frame = {"opts": self.opts, "title": title, "subtitle": None}
        frame["breadcrumbs_are_a_list"] = django.VERSION >= (6, 1)
        context = {**self.admin_site.each_context(request), **frame, **context}
        return TemplateResponse(request, f"admin/django_dlock/{template}", context)
