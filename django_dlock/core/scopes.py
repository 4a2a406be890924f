"""Keeping tenants' names apart. A store sees a name with its scope in front, and users never do."""

import re
import sys
from typing import NamedTuple

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connections
from django.utils.asyncio import async_unsafe

from django_dlock.backends.base import Alias
from django_dlock.backends.database.sql import digest
from django_dlock.core.keys import RESERVED, text

LONGEST_SCOPE = 200

#: Begins the names that are ours alone. No key and no scope gives one, and no listing shows it.
INTERNAL = f"{RESERVED}-"
#: Begins the name of a unique task's marker.
MARKER_PREFIX = "unique:"

_OPENING = re.compile(f"{RESERVED}([0-9]{{1,3}}):")


def current_scope(alias: Alias) -> str:
    """What the alias's SCOPE says here and now. It is "" outside any tenant."""
    if alias.scope is None:
        return ""
    tenant = alias.scope()
    scope = "" if tenant is None else text(tenant)
    if len(scope) > LONGEST_SCOPE:
        raise alias.refuse(f"SCOPE may give {LONGEST_SCOPE} characters, and gave {len(scope)}.")
    return scope or _no_tenant()


@async_unsafe(
    "SCOPE names no tenant on the event loop, but the thread in which the ORM runs may have one. "
    'Use "async with", lock an async function, or make this call through sync_to_async.'
)
def _no_tenant() -> str:
    return ""


class AskScope(NamedTuple):
    """A flow's step. The tenant may be known only to the thread in which the ORM runs."""

    alias: Alias

    def run(self) -> str:
        return current_scope(self.alias)

    async def arun(self) -> str:
        return await sync_to_async(self.run)()


def stored_name(scope: str, name: str) -> str:
    return f"{RESERVED}{len(scope)}:{scope}{name}" if scope else name


def scope_and_name(stored: str) -> tuple[str, str]:
    if not (opening := _OPENING.match(stored)):
        return "", stored
    end = opening.end() + int(opening[1])
    return stored[opening.end() : end], stored[end:]


def lock_id(using: str, scope: str, name: str) -> str:
    """Names a lock in URLs and in the history. The name itself may be too long for either."""
    return digest(f"{using}\0{name}")[:32] + (digest(scope)[:32] if scope else "")


def plain_name(stored: str) -> str:
    return scope_and_name(stored)[1]


def tenant_schema() -> str:
    """The schema that django-tenants has selected, unless it is the public one."""
    if "django_tenants" not in sys.modules:
        return ""
    connection = connections[getattr(settings, "TENANT_DB_ALIAS", "default")]
    schema: str = getattr(connection, "schema_name", "")
    return "" if schema == getattr(settings, "PUBLIC_SCHEMA_NAME", "public") else schema
