"""Locks in this process's memory, for tests."""

import threading
from collections.abc import Callable
from time import time_ns
from typing import TypeVar

from django_dlock.backends.base import Alias, Backend
from django_dlock.backends.inbox import inbox
from django_dlock.backends.rules import Answer, Bid, Record
from django_dlock.runtime.flows import Flow
from django_dlock.runtime.process import now, per_process

T = TypeVar("T")


class _Store:
    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.records: dict[str, Record] = {}
        self._epoch = time_ns() // 1000 - int(now() * 1e6)
        self._last = 0

    def tick(self) -> int:
        """The wall clock, but never set back and never read twice alike."""
        self._last = max(self._epoch + int(now() * 1e6), self._last + 1)
        return self._last


_stores: Callable[[], dict[str, _Store]] = per_process(dict)


class LocMemBackend(Backend):
    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self._store = _stores().setdefault(alias.name, _Store())

    def acquire(self, bid: Bid) -> Flow[Answer]:
        return self._change(bid.name, Record.acquire, bid)

    def release(self, bid: Bid) -> Flow[bool]:
        return self._change(bid.name, Record.release, bid)

    def renew(self, bids: list[Bid]) -> Flow[list[bool | None]]:
        renewed = []
        for bid in bids:
            renewed += yield from self._change(bid.name, Record.renew, [bid])
        return renewed

    def transfer(self, bid: Bid, heir: Bid) -> Flow[bool]:
        return self._change(bid.name, Record.transfer, bid, heir)

    def revoke(self, bid: Bid) -> Flow[bool]:
        return self._change(bid.name, Record.revoke, bid)

    def read(self, name: str | None = None) -> Flow[dict[str, Record]]:
        records = {}
        for each in list(self._store.records) if name is None else [name]:
            records[each] = yield from self._change(each, lambda record: record)
        return records

    def sweep(self) -> Flow[None]:
        yield from self.read()

    def rings(self) -> bool:
        return True

    def _change(self, name: str, change: Callable[..., T], *args: object) -> Flow[T]:
        yield from ()
        store = self._store
        with store.mutex:
            old = store.records.pop(name, None) or Record(0)
            record = Record(store.tick(), old.fence, old.entries)
            result = change(record, *args)
            if record.expires > record.now:
                store.records[name] = record
        for entry in record.offers:
            inbox().ring(entry.token)
        return result
