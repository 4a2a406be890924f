"""The admin's pages of held locks. On a site of your own: `site.register(Lock, LockAdmin)`."""

from django.contrib import admin

from django_dlock.admin.pages import LockAdmin
from django_dlock.models import Lock

__all__ = ["LockAdmin"]

admin.site.register(Lock, LockAdmin)
