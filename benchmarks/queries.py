"""What the package adds to queries outside any lock: `python -m benchmarks.queries`.

SQLite in memory is the hardest case, because no other database answers so fast.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import django
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Model

from django_dlock.db import patches

ROUNDS, CALLS = 200, 20

Methods = dict[tuple[type, str], Any]


def both_versions() -> tuple[Methods, Methods]:
    """Django's methods, and those that stand in their place."""
    theirs: Methods = {
        (cls, name): getattr(patches.originals, name)
        for name, (cls, _ours) in patches.replacements.items()
    }
    theirs[get_user_model(), "from_db"] = vars(Model)["from_db"]
    return theirs, {(cls, name): vars(cls)[name] for cls, name in theirs}


def switch(methods: Methods) -> None:
    for (cls, name), method in methods.items():
        setattr(cls, name, method)


def seconds_per_call(work: Callable[[], object]) -> float:
    for _ in range(CALLS):  # Switching has undone the interpreter's specialisation.
        work()
    began = time.thread_time()
    for _ in range(CALLS):
        work()
    return (time.thread_time() - began) / CALLS


def compare(work: Callable[[], object]) -> tuple[float, float]:
    """Django's own time, and the median of what ours adds. They alternate, to cancel out noise."""
    theirs, ours = both_versions()
    plain, added = [], []
    for number in range(ROUNDS):
        times = {}
        for methods in (theirs, ours) if number % 2 else (ours, theirs):
            switch(methods)
            times[methods is ours] = seconds_per_call(work)
        plain.append(times[False])
        added.append(times[True] - times[False])
    switch(ours)
    return statistics.median(plain), statistics.median(added)


def main() -> None:
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "django_dlock"],
    )
    django.setup()
    from django.contrib.auth.models import User
    from django.contrib.contenttypes.models import ContentType

    call_command("migrate", "auth", verbosity=0)
    User.objects.bulk_create(User(username=str(number)) for number in range(100))
    rows = ContentType.objects.filter(pk=ContentType.objects.create(model="row").pk)
    cursor = connection.cursor()

    @transaction.atomic
    def read_and_write() -> None:
        rows.get()
        rows.update(model="row")

    workloads: dict[str, Callable[[], object]] = {
        "cursor.execute('SELECT 1')": lambda: cursor.execute("SELECT 1"),
        "QuerySet.get()": rows.get,
        "QuerySet.update()": lambda: rows.update(model="row"),
        "both in atomic()": read_and_write,
        "one user": User.objects.filter(username="1").get,
        "a list of 100 users": lambda: list(User.objects.all()),
    }
    print(f"{'':28}{'Django':>10}{'added':>12}")
    for name, work in workloads.items():
        plain, added = compare(work)
        print(f"{name:28}{plain * 1e6:7.1f} us{added * 1e6:+9.2f} us{added / plain:+8.2%}")


if __name__ == "__main__":
    main()
