import json
import os
from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import asdict
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import connection

from example_project import lab
from example_project.ladder.buyers import THREADS
from example_project.ladder.cell import BuyerFailed, Terms
from example_project.ladder.comparison import compare, ladder_table
from example_project.ladder.conditions import CONDITIONS
from example_project.ladder.rungs import RUNGS
from example_project.sale.premises import (
    add_server_arguments,
    describe_premises,
    premises,
    product_on_sale,
    shop_server,
)
from example_project.sale.race import RaceResult, race
from example_project.sale.tables import race_table


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class Command(BaseCommand):
    help = "Race buyers for a limited stock, without the lock and with it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_server_arguments(parser)
        add = parser.add_argument
        add("--stock", type=positive, default=100, help="Units on sale (100).")
        add("--work-ms", type=positive, default=5, help="Work inside each purchase (5).")
        add("--workers", type=positive, default=4, help="Processes that sell (4).")
        add("--json", type=Path, metavar="FILE", help="Also write the results to this file.")
        add = parser.add_argument_group("the sale over HTTP").add_argument
        add("--buyers", type=positive, help="Buyers in all (three times the stock).")
        add("--at-once", type=positive, default=16, help="Buyers at a time (16).")
        add = parser.add_argument_group("the comparison").add_argument
        add("--compare", action="store_true", help="Run the ladder of locks under faults instead.")
        add("--rungs", nargs="+", choices=RUNGS, metavar="RUNG", help="Any of: %(choices)s.")
        add(
            "--conditions",
            nargs="+",
            choices=CONDITIONS,
            metavar="NAME",
            help="Any of: %(choices)s.",
        )

    def handle(self, **options: Any) -> None:
        if options["compare"]:
            self.run_comparison(options)
        elif options["rungs"] or options["conditions"]:
            raise CommandError("--rungs and --conditions belong to --compare.")
        else:
            self.run_sale(options)

    def run_sale(self, options: dict[str, Any]) -> None:
        stock, at_once, workers = options["stock"], options["at_once"], options["workers"]
        buyers = options["buyers"] or 3 * stock
        results: dict[str, RaceResult] = {}
        with premises(options["database"], options["locks"]), shop_server(workers) as server:
            self.say(f"{buyers} buyers, {at_once} at a time, are after {stock} units.")
            self.say(f"gunicorn with {workers} workers; {describe_premises()}.\n\n")
            for label, view in [("no lock", "unlocked_checkout"), ("locked", "checkout")]:
                with product_on_sale(stock, options["work_ms"]) as product:
                    results[label] = race(server, view, product, buyers, at_once)
            log = server.output()

        self.say(race_table(results))
        self.save(options["json"], {label: asdict(result) for label, result in results.items()})
        if busy := results["locked"].busy:
            self.say(f"\n{busy} buyers waited too long for the lock and were answered 409.")
        if errors := sum(result.errors for result in results.values()):
            raise CommandError(f"{errors} requests failed. The server's log ends:\n{log[-3000:]}")
        if results["locked"].oversold:
            raise CommandError("The locked checkout oversold.")

    def run_comparison(self, options: dict[str, Any]) -> None:
        if options["locks"]:
            raise CommandError("--compare tries every lock store. Choose among them with --rungs.")
        rungs = [RUNGS[key] for key in dict.fromkeys(options["rungs"] or RUNGS)]
        conditions = [CONDITIONS[key] for key in dict.fromkeys(options["conditions"] or CONDITIONS)]
        if not self.has(lab.Redis, "The rungs that need Redis are left out"):
            rungs = [rung for rung in rungs if not rung.layout.uses_redis]
        database = options["database"]
        if not database and "SHOP_DATABASE" not in os.environ:
            # SQLite has one writer at a time, which hides part of what the locks do.
            database = "postgres" if self.has(lab.Postgres, "Using SQLite") else "sqlite"

        terms = Terms(options["stock"], options["work_ms"], options["workers"])
        with premises(database, locks=None):
            if not any(condition.applies_to(rung) for rung in rungs for condition in conditions):
                raise CommandError("None of these conditions applies to a rung that can run.")
            self.say(
                f"{terms.processes} processes of {THREADS} buyers are after {terms.stock} units,"
                f" with {terms.work_ms} ms of work each; orders in {connection.display_name}.\n\n"
            )
            try:
                outcomes = compare(rungs, conditions, terms, progress=self.say)
            except BuyerFailed as error:
                raise CommandError(error) from error
        self.say("\n" + ladder_table(outcomes))
        self.save(options["json"], [asdict(outcome) for outcome in outcomes])

    def has(self, server: type[lab.Server], otherwise: str) -> bool:
        try:
            server().close()
        except lab.MissingServer as missing:
            self.say(f"{otherwise}: {missing}")
            return False
        return True

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()

    def save(self, path: Path | None, results: object) -> None:
        if path:
            path.write_text(json.dumps(results, indent=2) + "\n")
