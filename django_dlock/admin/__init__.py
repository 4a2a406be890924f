"""The admin's pages of held locks and of incidents."""

from django.contrib import admin

from django_dlock.admin.incidents import IncidentAdmin
from django_dlock.admin.pages import LockAdmin
from django_dlock.models import Incident, Lock

__all__ = ["IncidentAdmin", "LockAdmin"]

admin.site.register(Lock, LockAdmin)
admin.site.register(Incident, IncidentAdmin)
