import secrets
import time
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError

from example_project.sale.premises import (
    add_database_argument,
    add_locks_argument,
    describe_premises,
    premises,
    shop_server,
)
from example_project.sale.worker import CeleryWorker


class Command(BaseCommand):
    help = "Serve the shop's page, its admin and a Celery worker on loopback until Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_locks_argument(parser)
        add_database_argument(parser)

    def handle(self, **options: Any) -> None:
        with (
            suppress(KeyboardInterrupt),
            premises(options["database"], options["locks"]),
            shop_server(workers=4) as server,
            CeleryWorker() as worker,
        ):
            password = secrets.token_urlsafe(9)
            User.objects.update_or_create(
                username="shopkeeper",
                defaults={
                    "password": make_password(password),
                    "is_staff": True,
                    "is_superuser": True,
                },
            )
            self.stdout.write(
                f"The shop is open, with {describe_premises()}. Ctrl-C closes it.\n"
                f"  Shop:  {server.url('/')}\n"
                f"  Admin: {server.url('/admin/')} as shopkeeper, password {password}\n"
                f"  Logs:  {server.log} {worker.log}"
            )
            self.stdout.flush()
            while server.running and worker.running:
                time.sleep(0.5)
            stopped = worker if server.running else server
            raise CommandError(f"{stopped} has stopped:\n{stopped.output()[-3000:]}")
