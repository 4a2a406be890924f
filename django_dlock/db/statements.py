"""Telling from a statement's text what it does."""

import re
from operator import length_hint
from typing import Any

_WORD = re.compile(r"[A-Za-z_]+")
_PLAIN_START = re.compile(r"\s*([A-Za-z_]+)")
_MARIADB_SETTINGS = re.compile(r"^\s*SET\s+STATEMENT\b[\s\S]*?\bFOR\b", re.IGNORECASE)
_CHANGES_ROWS = re.compile(r"\b(?:INSERT|UPDATE|DELETE|MERGE|REPLACE)\b(?!\s*\()", re.IGNORECASE)

#: A statement with more characters and values than this may take a while to prepare and send.
BULKY = 50_000


def verbs(sql: str, not_code: re.Pattern[str]) -> list[str]:
    """The first word of each statement in `sql`. `not_code` matches comments and quotations.

    A WITH counts as an UPDATE if it changes rows.
    """
    start = _PLAIN_START.match(sql)
    if start and ";" not in sql and (verb := start[1].upper()) not in ("WITH", "SET"):
        return [verb]
    found = []
    for statement in not_code.sub(" ", sql).split(";"):
        if word := _WORD.search(_MARIADB_SETTINGS.sub("", statement)):
            verb = word[0].upper()
            found.append("UPDATE" if verb == "WITH" and _CHANGES_ROWS.search(statement) else verb)
    return found


def text_of(sql: Any, connection: Any) -> str:
    """Drivers also take bytes, psycopg's composed SQL and template strings."""
    if isinstance(sql, str):
        return sql
    if isinstance(sql, bytes):
        return sql.decode("latin-1")
    if hasattr(sql, "as_string"):
        return str(sql.as_string(connection.connection))
    return " ".join(getattr(sql, "strings", ()))


def is_bulky(sql: str, params: Any) -> bool:
    size, values = len(sql), [params]
    while values and size <= BULKY:
        value = values.pop()
        # psycopg 3 and psycopg 2 wrap binary and JSON values.
        value = getattr(value, "obj", getattr(value, "adapted", value))
        size += length_hint(value)
        if isinstance(value, (list, tuple, dict)) and size <= BULKY:
            values += value.values() if isinstance(value, dict) else value
    return size > BULKY
