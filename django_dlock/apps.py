from django.apps import AppConfig, apps
from django.conf import settings
from django.utils.translation import gettext_lazy as _

from django_dlock.db.snapshots import track_user_model


class DlockConfig(AppConfig):
    name = "django_dlock"
    verbose_name = _("Distributed locks")

    def ready(self) -> None:
        from django_dlock import checks  # noqa: F401

        if apps.is_installed("django.contrib.auth"):
            track_user_model(apps.get_model(settings.AUTH_USER_MODEL))
