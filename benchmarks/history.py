"""What recording incidents costs, and how long their page takes."""

import random
import statistics
import time
import tracemalloc
from contextlib import suppress
from itertools import batched
from types import ModuleType

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connections
from django.test import Client, override_settings
from django.urls import path

from django_dlock import LockBusy, distributed_lock
from django_dlock.core.holder import describe
from django_dlock.core.settings import get_backend
from django_dlock.history import table
from tests import settings as test_settings
from tests.support.history import forget_incidents, incident, incidents

from .report import Fact, Report
from .stage import Stage

WEEK = 7 * 24 * 60
PAGES = {"as it opens": "", "searched": "?q=stock:77", "the whole week": "?hours=168"}


def recording(stage: Stage, report: Report, seconds: float) -> None:
    forget_incidents()
    alias, holder = get_backend("default").alias, describe("view", "shop.views.checkout")
    tracemalloc.start()
    for number in range(1_000_000):
        alias.report("contention", f"stock:{number}", holder, refusals=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = incidents()
    minutes, counted = len({each.minute for each in found}), sum(each.refusals for each in found)
    result = f"{counted:,} counted in {len(found)} rows over {minutes} minutes; {peak / 1e6:.1f} MB"
    report.add(Fact("a million refusals on a million names", result))

    def refusal() -> float:
        began = time.perf_counter()
        with suppress(LockBusy):
            distributed_lock("taken", wait=0).acquire()
        return time.perf_counter() - began

    lease, kept, times = distributed_lock("taken").acquire(), alias.history, {}
    for history in (0, kept) * 5:
        object.__setattr__(alias, "history", history)
        times.setdefault(history, []).extend(refusal() for _ in range(1000))
    lease.release()
    without, with_it = (statistics.median(each) * 1e6 for each in times.values())
    report.add(
        Fact("a refusal on Redis", f"{with_it:.0f} µs, and {without:.0f} µs with no history")
    )


def incidents_page(stage: Stage, report: Report, seconds: float) -> None:
    forget_incidents()
    choose, room = random.Random(0), table.ROOM_FOR_CONTENTION + table.SPARE_ROOM
    week = (
        incident(
            name=f"stock:{n}", ago=60 * ago, events=40, refusals=10, waited=choose.random() * 60
        )
        for ago in reversed(range(WEEK))
        for n in choose.sample(range(2000), room)
    )
    for batch in batched(week, table.WRITE_BATCH, strict=False):
        table._insert(batch, is_single=False)
    connections["default"].cursor().execute(f"VACUUM ANALYZE {table.TABLE}")
    urls = ModuleType("urls")
    urls.urlpatterns = [path("", admin.site.urls)]
    site = {
        name: getattr(test_settings, name) for name in ("TEMPLATES", "STATIC_URL", "MIDDLEWARE")
    }
    with override_settings(ROOT_URLCONF=urls, ALLOWED_HOSTS=["*"], **site):
        client = Client()
        client.force_login(User.objects.create_superuser("operator"))
        for page, query in PAGES.items():
            times = []
            for _ in range(9):
                began = time.perf_counter()
                if "stock:" not in client.get(f"/django_dlock/incident/{query}").text:
                    raise SystemExit("The page shows no incident.")
                times.append((time.perf_counter() - began) * 1000)
            took = statistics.median(times)
            case = f"the Incidents page on PostgreSQL with {WEEK * room:,} rows, {page}"
            report.add(Fact(case, f"{took:.0f} ms", "300 ms", took < 300))
