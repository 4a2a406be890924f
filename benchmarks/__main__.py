"""Run the benchmarks. A whole run rewrites the results in docs/benchmarks.md."""

import argparse

from .report import Report
from .stage import stage

GROUPS = (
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
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="run these, and write nothing")
    parser.add_argument("--seconds", type=float, default=1.5, help="per lock and round")
    arguments = parser.parse_args()
    report = Report()
    with stage() as servers:
        from . import peers, scale, writes  # Their libraries need Django to be set up.

        for group in arguments.only or GROUPS:
            (vars(peers) | vars(scale) | vars(writes))[group](servers, report, arguments.seconds)
        redis = servers.redis[0].info("server")["redis_version"]
        with servers.postgres.connect() as connection:
            postgres = connection.info.server_version // 10000
    if not arguments.only:
        report.write(f"Redis {redis}, PostgreSQL {postgres}")


main()
