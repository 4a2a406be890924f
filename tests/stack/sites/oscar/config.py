import json
import os

import oscar
from oscar.defaults import *  # noqa: F403

given = json.loads(os.environ["FROM_TEST"])
DATABASES, DLOCK = given["DATABASES"], given["DLOCK"]

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "project.urls"
SITE_ID = 1
STATIC_URL = "/static/"
INSTALLED_APPS = [*oscar.INSTALLED_APPS, "sorl.thumbnail", "django_dlock"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "oscar.apps.basket.middleware.BasketMiddleware",
    "django_dlock.middleware.LockMiddleware",
]
TEMPLATES = given["TEMPLATES"]
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
HAYSTACK_CONNECTIONS = {"default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}}


class NoMigrations(dict):
    """Oscar's take longer than the test."""

    def __contains__(self, label):
        return label != "django_dlock"

    def __missing__(self, label):
        return None


MIGRATION_MODULES = NoMigrations()
