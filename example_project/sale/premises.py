"""Give the shop a database and a lock store: the configured ones, or throwaway servers."""

import os
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.test import override_settings

import lab
from django_dlock import distributed_lock
from example_project.environment import database_settings
from example_project.shop.models import Product


def add_locks_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--locks",
        choices=["database", "redis"],
        help="Keep the locks in the database, or in a throwaway Redis. Default: $SHOP_LOCKS.",
    )


def add_database_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--database",
        choices=["sqlite", "postgres", "mariadb"],
        help="Keep the shop in SQLite, or in a throwaway server. Default: $SHOP_DATABASE.",
    )


@contextmanager
def premises(database: str | None, locks: str | None) -> Iterator[None]:
    """Start what was asked for and migrate. Child processes learn of it from the environment."""
    try:
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ))
            if locks == "redis":
                os.environ["SHOP_LOCKS"] = _start_redis(stack)
            elif locks:
                os.environ["SHOP_LOCKS"] = locks
            if database:
                os.environ["SHOP_DATABASE"] = _start_database(database, stack)
                _reconnect(os.environ["SHOP_DATABASE"])
            stack.callback(connections.close_all)
            call_command("migrate", verbosity=0)
            yield
    except (lab.MissingServer, lab.ServerFailed) as error:
        raise CommandError(error) from error


def describe_premises() -> str:
    in_database = os.environ.get("SHOP_LOCKS", "database") == "database"
    store = "the same database" if in_database else "Redis"
    return f"orders in {connection.display_name}, locks in {store}"


@contextmanager
def product_on_sale(stock: int, work_ms: int) -> Iterator[Product]:
    product = Product.objects.create(
        name="Flash sale", supplied=stock, stock=stock, work_ms=work_ms
    )
    try:
        yield product
    finally:
        product.delete()


def shop_server(workers: int) -> lab.WebServer:
    return lab.WebServer(
        "example_project.wsgi:application", "--preload", workers=workers, threads=4
    )


def _start_redis(stack: ExitStack) -> str:
    """A new Redis pauses at its first lock, which should not be a buyer's."""
    url = stack.enter_context(lab.Redis()).url()
    alias = {"BACKEND": "django_dlock.backends.redis.RedisBackend", "OPTIONS": {"url": url}}
    with override_settings(DLOCK={"default": alias}), distributed_lock("warm-up"):
        return url


def _start_database(kind: str, stack: ExitStack) -> str:
    if kind == "sqlite":
        return kind
    scheme, server = ("postgres", lab.Postgres) if kind == "postgres" else ("mysql", lab.MariaDB)
    entry = stack.enter_context(server()).database("shop")
    return "{scheme}://{USER}@{HOST}:{PORT}/{NAME}".format(scheme=scheme, **entry)


def _reconnect(url: str) -> None:
    """This process read its settings before the server existed."""
    connection.close()
    del connections["default"]
    databases = {"default": database_settings(url, settings.SHOP_HOME)}
    connections.settings.update(connections.configure_settings(databases))
