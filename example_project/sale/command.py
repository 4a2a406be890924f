"""What the commands that run a sale have in common."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from django.core.management import BaseCommand

from example_project.sale.premises import add_database_argument


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class SaleCommand(BaseCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add_database_argument(parser)
        add = parser.add_argument
        add("--stock", type=positive, default=100, help="Units on sale (100).")
        add("--work-ms", type=positive, default=5, help="Work inside each purchase (5).")
        add("--workers", type=positive, default=4, help="Processes that sell (4).")
        add("--json", type=Path, metavar="FILE", help="Also write the results to this file.")

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()

    def save(self, path: Path | None, results: object) -> None:
        if path:
            path.write_text(json.dumps(results, indent=2) + "\n")
