"""The lock operations on one private connection.

Every statement commits by itself, so a client that freezes holds no row lock, and none fails
because of contention. A free name takes one INSERT and a lone holder leaves with one DELETE.
Anything else reads the row, applies the grant rules, and writes on condition that what the
decision rested on is unchanged. For a grant that is the front of the queue, so waiters who come
and go further back do not make it start again.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from itertools import takewhile
from typing import Any, ClassVar, TypeVar, cast

from django.db.utils import load_backend

from django_dlock.backends.base import TIMEOUT, grouped
from django_dlock.backends.database.rows import BATCH, Row, digest
from django_dlock.backends.inbox import inbox
from django_dlock.backends.pool import Connection
from django_dlock.backends.rules import (
    HELD,
    WAITING,
    Answer,
    Bid,
    Entry,
    Record,
    Refusal,
    micros,
)
from django_dlock.errors import LockUnavailable
from django_dlock.runtime.process import Workers, now

T = TypeVar("T")


def connect_like_django(settings: dict[str, Any], alias: str, options: dict[str, Any]) -> Any:
    """A driver's connection, set up as Django would, that no request or transaction touches."""
    private = {**settings, "AUTOCOMMIT": True, "OPTIONS": options}
    wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper(private, alias)
    wrapper.inc_thread_sharing()
    # Away from the caller, whose lost lease or event loop would make Django refuse.
    with Workers(1, "dlock-connect") as elsewhere:
        elsewhere.submit(Context().run, wrapper.connect).result()
    return wrapper.connection


class Session(Connection):
    """One private connection."""

    statements: ClassVar[dict[str, str]]
    #: Makes the parameter for the dialect's `among`.
    listed: Any = staticmethod(tuple)

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.cursor = connection.cursor()

    # What differs between vendors.

    @staticmethod
    def is_conflict(error: Exception) -> bool:
        """Whether the server undid the statement only because of another one."""
        return False

    @staticmethod
    def is_missing_table(error: Exception) -> bool:
        return False

    def insert(self, key: str, name: str, bid: Bid, entry: str) -> int | None:
        """Take a name that has no row, and return the fence."""
        raise NotImplementedError

    def update(
        self, statement: str, values: tuple[Any, ...], record: Record, durable: bool
    ) -> bool:
        """Write a record. It has to survive a crash if `durable`, and may have offers to send."""
        return bool(self.execute(statement, values).rowcount)

    # The operations.

    def acquire(self, bid: Bid) -> Answer:
        key = digest(bid.name)
        answer = self.change(key, True, Record.acquire, bid) if bid.since else None
        while answer is None:
            readable = bid.name.encode("unicode_escape").decode()
            fence = self.insert(key, readable, bid, str(Entry.of(bid, HELD)))
            answer = fence or self.change(key, True, Record.acquire, bid)
        return answer

    def release(self, bid: Bid) -> bool:
        key = digest(bid.name)
        # One that had to wait is seldom alone.
        if not bid.since and self.execute("release", (key, bid.token, bid.fence)).rowcount:
            return True
        return bool(self.change(key, False, Record.release, bid))

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        renewed: dict[Bid, bool | None] = {}
        for ttl, group in grouped(bids, lambda bid: bid.ttl).items():
            for start in range(0, len(group), BATCH):
                renewed.update(
                    dict.fromkeys(self._renew_lone(group[start : start + BATCH], ttl), True)
                )
        rest = [bid for bid in bids if bid not in renewed]
        for name, group in grouped(rest, lambda bid: bid.name).items():
            answers = self.change(digest(name), True, Record.renew, group)
            renewed.update(zip(group, answers or [False] * len(group), strict=True))
        return [renewed[bid] for bid in bids]

    def _renew_lone(self, bids: list[Bid], ttl: float) -> list[Bid]:
        """Renew with one statement those that are alone in their rows, and return them."""
        keys = self.listed([digest(bid.name) for bid in bids])
        owners = {owner for (owner,) in self.execute("owners", (keys,)).fetchall()}
        lone = [bid for bid in bids if bid.token in owners]
        values = micros(ttl), keys, self.listed([bid.token for bid in lone])
        return lone if lone and self.execute("renew", values).rowcount == len(lone) else []

    def read(self, name: str | None) -> dict[str, Record]:
        if name is not None:
            rows = self.execute("read", (digest(name),)).fetchall()
            return {name: Row(*rows[0]).record()} if rows else {}
        rows = self.execute("read_all", ()).fetchall()
        return {name.encode().decode("unicode_escape"): Row(*row).record() for name, *row in rows}

    def sweep(self) -> None:
        while keys := [key for (key,) in self.execute("expired", ()).fetchall()]:
            if self.execute("sweep", (self.listed(keys),)).rowcount < BATCH:
                return

    def change(self, key: str, durable: bool, rule: Callable[..., T], *args: Any) -> T | None:
        """Apply a rule to a row's record. Return its result, or None if there is no row."""
        give_up = now() + 2 * TIMEOUT
        while rows := self.execute("read", (key,)).fetchall():
            row = Row(*rows[0])
            bid = args[0] if isinstance(args[0], Bid) else None
            old, record = row.excerpt(bid)
            result: Any = rule(record, *args)
            if bid and isinstance(result, Refusal):
                result = result._replace(ahead=row.position(bid.token))
            if self._write(key, row, old, record, durable and not isinstance(result, Refusal)):
                for entry in record.offers:
                    inbox().ring(entry.token)
                return cast("T", result)
            if now() > give_up:
                raise LockUnavailable("The lock's row changes too fast to be written.")
        return None

    def _write(self, key: str, row: Row, old: list[str], record: Record, durable: bool) -> bool:
        """Return whether the rule's result stands. If not, the row has to be read again."""
        unchanged = key, row.fence, row.expires, row.entries
        if record.expires <= record.now:
            return bool(self.execute("delete", unchanged).rowcount)
        entries, expires = record.entries, record.expires
        new = [str(entry) for entry in entries]
        if new == old:
            return True
        if row.owner or not entries or entries[-1].state != WAITING:
            alone = len(entries) == 1 and entries[0].state == HELD and entries[0].expires == expires
            values = entries[0].token if alone else "", record.fence, expires, "".join(new)
            return self.update("rewrite", (*values, *unchanged), record, durable)

        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        if self._write_waiter(key, old, new, expires, at_the_end=len(new) == len(entries)):
            return False  # The front may have changed meanwhile.
        # The next line too, since a newcomer's place depends on who comes behind it.
        following = [str(entry) for entry in entries[len(new) : len(new) + (len(new) > len(old))]]
        front, replaced = "".join(new + following), "".join(old + following)
        changes = record.fence, expires, front, len(replaced) + 1
        condition = key, row.fence, len(replaced), replaced
        return self.update("rewrite_front", (*changes, *condition), record, durable)

    def _write_waiter(
        self, key: str, old: list[str], new: list[str], expires: int, at_the_end: bool
    ) -> bool:
        """If one waiter only joins, stays or leaves, write that whatever the front does."""
        same = sum(takewhile(bool, map(operator.eq, old, new)))
        gone, added = old[same:], new[same:]
        (token, state), *others = {tuple(line.split(" ", 2)[:2]) for line in gone + added}
        if not same or others or state != WAITING or not (gone or at_the_end):
            return False
        if gone:
            self.execute("splice", (expires, gone[0], "".join(added), key))
        else:
            self.execute("append", (expires, added[0], key, f"%{token} %"))
        return True

    def execute(self, statement: str, values: Sequence[Any]) -> Any:
        return self.run(self.statements[statement], values)

    def run(self, sql: str, values: Sequence[Any]) -> Any:
        for _ in range(20):
            try:
                self.cursor.execute(sql, values)
            except Exception as error:
                if not self.is_conflict(error):
                    raise
            else:
                return self.cursor
        raise LockUnavailable("The database keeps undoing the lock's statement.")

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()
