"""Run locked transactions on real servers under a seeded schedule of faults, and check them."""

import argparse
import math
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import django

from tests.faults import report
from tests.faults.broken import Broken
from tests.faults.run import Plan, run
from tests.faults.topologies import TOPOLOGIES

CHOICES = {**TOPOLOGIES, "broken": Broken}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CHOICES, default=list(TOPOLOGIES), help="the topologies")
    add("--seed", type=int, default=1)
    add("--acquisitions", type=int, default=100_000, help="in all (%(default)s)")
    add("--faults", type=int, default=500, help="in all (%(default)s)")
    add("--seconds", type=float, default=1500, help="the most for one topology (%(default)s)")
    add("--jobs", type=int, default=len(TOPOLOGIES), help="topologies at once (%(default)s)")
    return parser.parse_args()


def main():
    options, began = parse_arguments(), time.monotonic()
    shares = [
        math.ceil(each / len(options.only)) for each in (options.acquisitions, options.faults)
    ]
    plan = Plan(options.seed, *shares, options.seconds)
    totals, kinds, problems = Counter(), Counter(), []
    print(report.HEADING, flush=True)
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, django.setup) as processes:
        runs = {name: processes.submit(run, CHOICES[name], plan) for name in options.only}
        for name, future in runs.items():
            history = future.result()
            figures = report.figures(history)
            print(report.row(name, figures), flush=True)
            totals.update(figures)
            kinds.update(fault.kind for fault in history.faults)
            problems += report.problems(name, history)
    print(report.row("all", totals))
    print(f"\nSeed {options.seed}, {time.monotonic() - began:.0f} s. Faults: ", end="")
    print(", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())))
    if totals["acquisitions"] < options.acquisitions or totals["faults"] < options.faults:
        problems.append("The time ran out before the run was complete. Raise --seconds.")
    print("\n".join(problems) or "No promise was broken.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
