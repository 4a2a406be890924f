from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from django.core.management import CommandError

from example_project.sale.command import SaleCommand, positive
from example_project.sale.premises import (
    add_locks_argument,
    describe_premises,
    premises,
    product_on_sale,
    shop_server,
)
from example_project.sale.race import RaceResult, race
from example_project.sale.tables import race_table


class Command(SaleCommand):
    help = "Race buyers for a limited stock, without the lock and with it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        add_locks_argument(parser)
        add = parser.add_argument
        add("--buyers", type=positive, help="Buyers in all (three times the stock).")
        add("--at-once", type=positive, default=16, help="Buyers at a time (16).")

    def handle(self, **options: Any) -> None:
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
