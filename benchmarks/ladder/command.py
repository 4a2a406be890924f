"""The command behind `make compare`."""

import os
from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from django.core.management import CommandError
from django.db import connection

import lab
from example_project.sale.command import SaleCommand
from example_project.sale.premises import premises

from .buyers import THREADS
from .cell import BuyerFailed, Terms
from .comparison import compare, ladder_table
from .conditions import CONDITIONS
from .rungs import RUNGS


class Command(SaleCommand):
    help = "Run the shop's sale with each lock of the ladder, under each fault."

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        for flag, choices in (("--rungs", RUNGS), ("--conditions", CONDITIONS)):
            parser.add_argument(
                flag, nargs="+", choices=choices, metavar="NAME", help="Any of: %(choices)s."
            )

    def handle(self, **options: Any) -> None:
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
