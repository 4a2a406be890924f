from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.translation import gettext_lazy as _

from django_dlock.backends.database.mark import mark_new_tables
from django_dlock.db.patches import install
from django_dlock.history.recorder import note
from django_dlock.integrations.tasks.current import join_celery
from django_dlock.signals import trouble


class DlockConfig(AppConfig):
    name = "django_dlock"
    verbose_name = _("Distributed locks")

    def ready(self) -> None:
        from django_dlock import checks  # noqa: F401

        install()
        trouble.connect(note)
        join_celery()
        post_migrate.connect(mark_new_tables, sender=self)
