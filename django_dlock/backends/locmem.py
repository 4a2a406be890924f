"""Locks in this process's memory, for tests."""

from collections.abc import Callable
from time import time_ns
from typing import Any

from django_dlock.backends.base import Alias, Backend
from django_dlock.backends.rules import Answer, Bid, Record
from django_dlock.backends.server import Server
from django_dlock.runtime.mutex import Mutex
from django_dlock.runtime.process import now, per_process


class _Store(Server):
    def __init__(self) -> None:
        super().__init__()
        self.mutex = Mutex(reentrant=True)
        self.records: dict[str, Record] = {}
        self._epoch = time_ns() // 1000 - int(now() * 1e6)
        self._last = 0

    def tick(self) -> int:
        """The wall clock, but never set back and never read twice alike."""
        self._last = max(self._epoch + int(now() * 1e6), self._last + 1)
        return self._last

    async def run(self, name: str, work: Callable[[], Any]) -> Any:
        return work()  # Nothing here blocks.


_stores: Callable[[], dict[str, _Store]] = per_process(dict)


class LocMemBackend(Backend):
    def __init__(self, alias: Alias) -> None:
        super().__init__(alias)
        self._server = self._store = _stores().setdefault(alias.name, _Store())

    def acquire(self, bid: Bid) -> Answer:
        return self._change(bid.name, Record.acquire, bid)

    def release(self, bid: Bid) -> bool:
        return self._change(bid.name, Record.release, bid)

    def renew(self, bids: list[Bid]) -> list[bool | None]:
        return [self._change(bid.name, Record.renew, bid) for bid in bids]

    def transfer(self, bid: Bid, successor: Bid) -> bool:
        return self._change(bid.name, Record.transfer, bid, successor)

    def revoke(self, bid: Bid) -> bool:
        return self._change(bid.name, Record.revoke, bid)

    def read(self, name: str | None = None) -> dict[str, Record]:
        names = list(self._store.records) if name is None else [name]
        return {each: self._change(each, lambda record: record) for each in names}

    def sweep(self) -> None:
        self.read()

    def wakes_waiters(self) -> bool:
        return True

    def _change[T](self, name: str, rule: Callable[..., T], *args: object) -> T:
        store = self._store
        with store.mutex:
            old = store.records.get(name) or Record(0)
            record = Record(store.tick(), old.fence, old.entries)
            result = rule(record, *args)
            store.records[name] = record
            for entry in record.offer():
                self.waiters.wake(entry.token)
            if record.expires <= record.now:
                del store.records[name]
        for entry in record.dead:
            self.found_dead(name, entry)
        return result
