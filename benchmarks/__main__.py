"""Run the benchmarks. A section of docs/benchmarks.md is rewritten if all its groups have run."""

import argparse
from importlib.metadata import version

from .report import Report
from .stage import stage

SECTIONS = {
    "locks": (
        "free_locks",
        "async_lock",
        "variants",
        "holders_statements",
        "signed_in_view",
        "contended",
        "crowds",
        "many_locks",
        "many_waiters",
        "old_snapshot",
    ),
    "tasks": ("added_to_a_task", "one_long_line", "several_lines", "parking", "worker_kills"),
    "history": ("recording", "incidents_page"),
}
PEERS = ("django-redis", "python-redis-lock", "pottery", "django-db-mutex", "django-pglock")
PACKAGES = {
    "locks": ("Django", "redis", *PEERS, "psycopg"),
    "tasks": ("Django", "Celery"),
    "history": ("Django",),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = [name for section, groups in SECTIONS.items() for name in (section, *groups)]
    parser.add_argument("--only", nargs="+", choices=choices, default=list(SECTIONS))
    parser.add_argument("--seconds", type=float, default=1.5, help="per lock and round")
    arguments = parser.parse_args()
    with stage() as servers:
        from . import (
            history,
            peers,
            scale,
            tasks,
            writes,
        )  # Their libraries need Django to be set up.

        functions = vars(peers) | vars(scale) | vars(writes) | vars(tasks) | vars(history)
        redis = servers.redis[0].info("server")["redis_version"]
        with servers.postgres.connect() as connection:
            postgres = connection.info.server_version // 10000
        for section, groups in SECTIONS.items():
            report = Report()
            chosen = [group for group in groups if {group, section} & set(arguments.only)]
            for group in chosen:
                functions[group](servers, report, arguments.seconds)
            if len(chosen) == len(groups):
                packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES[section])
                report.write(section, f"Redis {redis}, PostgreSQL {postgres}, {packages}")


main()
