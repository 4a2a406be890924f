"""What a holder pays for guarded writes and fresh reads, beside a lock that has neither."""

import itertools
from collections.abc import Callable
from functools import partial

from django.contrib.auth.models import Group, User
from django.contrib.sessions.backends.db import SessionStore
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.test import RequestFactory

from django_dlock import distributed_lock

from .measure import Loop, free
from .report import Comparison, Report
from .stage import Stage

UNGUARDED = 'our lock with `on_lost="log"`'
DATABASES = {
    "default": "PostgreSQL",
    "far": "PostgreSQL 1 ms away",
    "mariadb": "MariaDB",
    "sqlite": "SQLite",
}


def holders_statements(_stage: Stage, report: Report, seconds: float) -> None:
    for alias, label in DATABASES.items():
        for name, work in _statements(alias).items():
            _compare(report, f"{label}, {name}", partial(_under_one_lock, work), seconds / 2)


def _statements(alias: str) -> dict[str, Callable[[], object]]:
    groups = Group.objects.using(alias)
    row = groups.filter(pk=groups.create(name=alias).pk)
    names = (f"{alias} {number}" for number in itertools.count())

    def write() -> None:
        row.update(name=next(names))

    @transaction.atomic(using=alias)
    def read_and_write() -> None:
        row.get()
        write()

    return {
        "a read": row.get,
        "a write in autocommit": write,
        "a transaction that reads and writes": read_and_write,
        "1,000 rows in one `bulk_create`": lambda: groups.bulk_create(
            Group(name=next(names)) for _ in range(1000)
        ),
    }


def signed_in_view(_stage: Stage, report: Report, seconds: float) -> None:
    user, session = User.objects.create(username="buyer"), SessionStore()
    session["cart"] = [1, 2, 3]
    session.save()

    def loop(on_lost: str) -> Loop:
        @distributed_lock("cart:{request.user.pk}", on_lost=on_lost)
        def view(request: HttpRequest) -> HttpResponse:
            return HttpResponse(str(request.session["cart"]))

        def serve(times: int) -> None:
            for _ in range(times):
                request = RequestFactory().get("/cart/")
                request.session = SessionStore(session.session_key)
                request.session.get("cart")  # As the authentication middleware would load it.
                request.user = User.objects.get(pk=user.pk)
                view(request)

        return serve

    _compare(report, "PostgreSQL, a view with a user and a session", loop, seconds)


def _under_one_lock(work: Callable[[], object], on_lost: str) -> Loop:
    def loop(times: int) -> None:
        with distributed_lock("stock:1", on_lost=on_lost):
            for _ in range(times):
                work()

    return loop


def _compare(report: Report, case: str, loop: Callable[[str], Loop], seconds: float) -> None:
    rates = free({on_lost: loop(on_lost) for on_lost in ("raise", "log")}, seconds)
    report.add(Comparison(case, rates["raise"], UNGUARDED, rates["log"]))
