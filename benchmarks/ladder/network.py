"""One buyer's links to the database and to Redis, which can go down together."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

from django.core.management import CommandError
from django.db import connection

from lab import Proxy
from lab.ports import HOST
from lab.proxy import COMMIT

from .buyers import Errand


def database_port() -> int | None:
    """The port of the shop's database, if a proxy on this machine can stand in front of it."""
    settings = connection.settings_dict
    is_near = settings["PORT"] and settings["HOST"] in (HOST, "localhost")
    return int(settings["PORT"]) if is_near else None


class Network:
    def __init__(self, stack: ExitStack, errand: Errand) -> None:
        ports = [database_port(), *(urlsplit(url).port for url in errand.store.urls)]
        self._links = [stack.enter_context(Proxy(port)) for port in ports if port]
        to_database, *to_redis = self._links
        store = replace(errand.store, urls=tuple(f"redis://{HOST}:{to.port}/0" for to in to_redis))
        #: The same errand, through these links.
        self.errand = replace(errand, store=store, database_port=to_database.port)

    def go_down_at_commit(self, carry_on: Callable[[], None]) -> None:
        reached = self._links[0].blackhole_at(COMMIT)
        carry_on()
        if not reached.wait(30):
            raise CommandError("The buyer's commit was not seen. Is its connection encrypted?")
        for link in self._links:
            link.blackhole()

    def come_back(self) -> None:
        for link in self._links:
            link.heal()
