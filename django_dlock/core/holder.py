"""Who holds a lock, as stored beside it for operators."""

import functools
import getpass
import json
import os
import socket
import sys
from dataclasses import dataclass

from django_dlock.core.scopes import tenant_schema

LONGEST_DETAIL = 200
#: The source of a lock that `manage.py dlock run` holds.
DLOCK_RUN = "dlock run"

_quote = json.JSONEncoder().encode


@dataclass(frozen=True, slots=True)
class Holder:
    host: str
    pid: int
    #: "view", "task", "command" or "function". Once that has let go of a lock that stays
    #: taken: "ticket" for a detached one, "finished" for the rest of min_hold.
    kind: str
    #: The dotted path of the view or function, or the name of the task or command.
    source: str
    #: The request's path, or the task's id.
    detail: str
    #: The schema in which django-tenants ran it, so that only that tenant's admin shows it.
    tenant: str = ""

    @classmethod
    def parse(cls, description: str) -> Holder:
        return cls(*json.loads(description)[:6])

    @property
    def is_this_process(self) -> bool:
        return self.pid == os.getpid() and self.host == socket.gethostname()

    @property
    def task_id(self) -> str:
        """Also once it has finished, so that its own retry is not skipped as somebody else's."""
        return self.detail if self.kind in ("task", "finished") else ""

    def __str__(self) -> str:
        return f"{self.host}:{self.pid} {self.source} {self.detail}".rstrip()


def describe(kind: str, source: str, detail: str = "") -> str:
    """One line of ASCII JSON."""
    opening = _opening(os.getpid(), kind, source)
    detail = _quote(detail if kind == "task" else detail[:LONGEST_DETAIL]) if detail else '""'
    if tenant := tenant_schema():
        return f"{opening}{detail},{_quote(tenant)}]"
    return f"{opening}{detail}]"


def this_program() -> str:
    """Who is acting, where nothing more is known."""
    try:
        user = getpass.getuser()
    except OSError:  # A container may run as a user who has no name.
        user = "?"
    return f"{user}@{socket.gethostname()}:{os.getpid()} {os.path.basename(sys.argv[0])}".rstrip()


def with_kind(description: str, kind: str) -> str:
    host, pid, _, *rest = json.loads(description)
    return json.dumps([host, pid, kind, *rest], separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def _opening(pid: int, kind: str, source: str) -> str:
    return f"[{_quote(socket.gethostname())},{pid},{_quote(kind)},{_quote(source)},"
