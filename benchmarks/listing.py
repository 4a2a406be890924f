"""How long the admin's list of locks takes: `python -m benchmarks.listing`.

Each figure is a whole request through Django's test client, from the store to the rendered page.
"""

import statistics
import time
from collections.abc import Callable

import django
from django.conf import settings
from django.core.management import call_command
from django.test import Client, override_settings
from django.urls import URLResolver, path

import lab

COUNTS = (1_000, 10_000)
UNRELATED_KEYS = 1_000_000
REQUESTS = 15
PAGES = {"first page": "", "searched and sorted": "?q=checkout+stock&o=-5"}
FILL = "for i = ARGV[1], ARGV[2] do redis.call('SET', 'unrelated:' .. i, 'x') end"

urlpatterns: list[URLResolver] = []


def set_up_django(database: dict[str, object]) -> Client:
    contrib = ("admin", "auth", "contenttypes", "messages", "sessions")
    processors = [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
    ]
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        DATABASES={"default": database},
        INSTALLED_APPS=[*(f"django.contrib.{app}" for app in contrib), "django_dlock"],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": processors},
            }
        ],
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.auth.models import User

    urlpatterns.append(path("admin/", admin.site.urls))
    call_command("migrate", verbosity=0)
    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    return client


def hold(numbers: range) -> None:
    """Take locks as other processes would, each with a holder of its own and none renewed here."""
    from django_dlock.backends.rules import Bid
    from django_dlock.core.holder import describe
    from django_dlock.core.settings import get_backend
    from django_dlock.runtime.process import new_token

    for number in numbers:
        holder = describe("view", "shop.views.checkout", f"/products/{number}/checkout/")
        get_backend("default").acquire(Bid(f"stock:{number}", new_token(), 3600, holder))


def measure(client: Client, store: str, count: int) -> None:
    for page, query in PAGES.items():
        times = []
        for _ in range(1 + REQUESTS):
            started = time.perf_counter()
            response = client.get(f"/admin/django_dlock/lock/{query}")
            times.append((time.perf_counter() - started) * 1000)
            assert f"{count} locks" in response.content.decode()
        median, slowest = statistics.median(times[1:]), max(times[1:])  # The first warms up.
        print(f"| {store} | {count:,} | {page} | {median:.0f} | {slowest:.0f} |", flush=True)


def grow(client: Client, store: str) -> None:
    for before, count in zip((0, *COUNTS), COUNTS, strict=False):
        hold(range(before, count))
        measure(client, store, count)


def add_unrelated_keys(evaluate: Callable[..., object]) -> None:
    step = 50_000
    for first in range(0, UNRELATED_KEYS, step):
        evaluate(FILL, 0, first, first + step - 1)


def main() -> None:
    with lab.Postgres(durable=False) as postgres, lab.Redis() as redis:
        client = set_up_django(postgres.database("listing"))
        print("| store | held locks | page | median ms | slowest ms |\n|---|--:|---|--:|--:|")
        grow(client, "PostgreSQL")
        backend = "django_dlock.backends.redis.RedisBackend"
        alias = {"BACKEND": backend, "OPTIONS": {"url": redis.url(1)}}
        with override_settings(DLOCK={"default": alias}):
            grow(client, "Redis")
            add_unrelated_keys(redis.client(1).eval)
            measure(client, f"Redis with {UNRELATED_KEYS:,} other keys", COUNTS[-1])


if __name__ == "__main__":
    main()
