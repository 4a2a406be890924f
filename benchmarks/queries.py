"""What the package adds to queries outside any lock: `python -m benchmarks.queries`.

SQLite in memory is the hardest case, because no other database answers so fast.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import django
from django.conf import settings
from django.db import connection, transaction

from django_dlock.db import patches

ROUNDS, CALLS = 200, 20


def switch(methods: dict[str, Any]) -> None:
    for name, (cls, _ours) in patches.replacements.items():
        setattr(cls, name, methods[name])


def seconds_per_call(work: Callable[[], object]) -> float:
    for _ in range(CALLS):  # Switching has undone the interpreter's specialisation.
        work()
    began = time.thread_time()
    for _ in range(CALLS):
        work()
    return (time.thread_time() - began) / CALLS


def compare(work: Callable[[], object]) -> tuple[float, float]:
    """Django's own time, and the median of what ours adds. They alternate, to cancel out noise."""
    theirs = vars(patches.originals)
    ours = {name: method for name, (_cls, method) in patches.replacements.items()}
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
        INSTALLED_APPS=["django.contrib.contenttypes"],
    )
    django.setup()
    from django.contrib.contenttypes.models import ContentType

    with connection.schema_editor() as editor:
        editor.create_model(ContentType)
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
    }
    print(f"{'':28}{'Django':>10}{'added':>12}")
    for name, work in workloads.items():
        plain, added = compare(work)
        print(f"{name:28}{plain * 1e6:7.1f} us{added * 1e6:+9.2f} us{added / plain:+8.2%}")


if __name__ == "__main__":
    main()
