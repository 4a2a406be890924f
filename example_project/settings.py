"""Settings of the example shop. It is meant for loopback only.

SHOP_LOCKS     database (default), or redis://HOST:PORT/DB
SHOP_DATABASE  sqlite (default), postgres://USER:PASSWORD@HOST:PORT/NAME, or mysql://...
SHOP_BROKER    filesystem:// (default), or any other Celery broker URL
SHOP_HOME      the folder for the SQLite file and the filesystem broker (default: var/ here)
"""

import os
from pathlib import Path
from typing import Any

from .environment import database_settings, redis_url

SHOP_HOME = Path(os.environ.get("SHOP_HOME") or Path(__file__).parent / "var").resolve()
(SHOP_HOME / "queue").mkdir(parents=True, exist_ok=True)

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_dlock",  # This line is the whole set-up for locks in the database.
    "example_project.shop",
]

DATABASES = {"default": database_settings(os.environ.get("SHOP_DATABASE", "sqlite"), SHOP_HOME)}
CACHES: dict[str, Any] = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}

# And these move them to Redis. No view or task changes.
if locks_url := redis_url(os.environ.get("SHOP_LOCKS", "database")):
    CACHES["default"] = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": locks_url}
    DLOCK = {
        "default": {
            "BACKEND": "django_dlock.backends.redis.RedisBackend",
            "OPTIONS": {"cache": "default"},
        }
    }

CELERY_BROKER_URL = os.environ.get("SHOP_BROKER", "filesystem://")
if CELERY_BROKER_URL == "filesystem://":
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "data_folder_in": str(SHOP_HOME / "queue"),
        "data_folder_out": str(SHOP_HOME / "queue"),
        "control_folder": str(SHOP_HOME / "exchanges"),
        "polling_interval": 0.1,
    }
    CELERY_WORKER_ENABLE_REMOTE_CONTROL = False

SECRET_KEY = "not-a-secret-this-is-an-example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "example_project.urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "loggers": {"django.request": {"handlers": ["console"], "level": "ERROR"}},
}
