import json
import os

from project import settings as documented

given = json.loads(os.environ["FROM_TEST"])
DATABASES = {"default": {**given["DATABASE"], "ENGINE": "django_tenants.postgresql_backend"}}
DLOCK = {"default": {**documented.DLOCK["default"], **given["ALIAS"]}}

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "shop.urls"
STATIC_URL = "/static/"
SHARED_APPS = documented.SHARED_APPS
TENANT_APPS = ["shop", *(f"django.contrib.{app}" for app in ("admin", "auth", "sessions"))]
INSTALLED_APPS = [*SHARED_APPS, *TENANT_APPS, "django.contrib.messages"]
BROKER = given.get("BROKER")
TENANT_MODEL, TENANT_DOMAIN_MODEL = "customers.Tenant", "customers.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
MIDDLEWARE = [
    "django_tenants.middleware.main.TenantMainMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = given["TEMPLATES"]
