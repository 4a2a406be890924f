"""The locks under comparison, from none at all to a guarded transaction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from django.db import transaction
from django.test import override_settings

from django_dlock import distributed_lock, force_release, held_locks
from example_project.shop.models import Product

from . import naive
from .stores import Layout, Store


def lock_name(product_id: int) -> str:
    return f"stock:{product_id}"


def dlock(name: str, store: Store) -> AbstractContextManager[object]:
    return distributed_lock(name, ttl=store.expiry, wait=2)


def guarded_dlock(name: str, store: Store) -> AbstractContextManager[object]:
    return distributed_lock(name, ttl=store.expiry, wait=2, atomic=True)


@contextmanager
def select_for_update(name: str, store: Store) -> Iterator[None]:
    with transaction.atomic():
        Product.objects.select_for_update().get(pk=name.removeprefix("stock:"))
        yield


@dataclass(frozen=True)
class Rung:
    key: str
    title: str
    layout: Layout
    lock: Callable[[str, Store], AbstractContextManager[object]]

    def warm_up(self, store: Store) -> None:
        """A new Redis pauses once. That is no part of a sale."""
        if self.lock in {dlock, guarded_dlock} and self.layout.uses_redis:
            with override_settings(DLOCK=store.dlock_setting()):
                distributed_lock("warm-up").acquire().release()

    def wipe(self, name: str, store: Store) -> None:
        """Empty the store. A table that is emptied by hand has simply had its locks deleted."""
        store.flush()
        if not store.urls:
            self.delete(name, store)

    def delete(self, name: str, store: Store) -> None:
        """Remove the lock behind its holder's back."""
        if self.lock in {dlock, guarded_dlock}:
            with override_settings(DLOCK=store.dlock_setting()):
                [held] = held_locks("default", name)
                force_release(held)
        elif self.layout.uses_redis:
            store.redis.delete(name)
        else:
            naive.NaiveLock.objects.filter(name=name).delete()


RUNGS = {
    rung.key: rung
    for rung in [
        Rung("none", "no lock", Layout.NONE, naive.no_lock),
        Rung("process", "threading.Lock", Layout.NONE, naive.process_lock),
        Rung("row", "naive database row", Layout.DATABASE, naive.database_row),
        Rung("setnx", "SETNX", Layout.REDIS, naive.setnx),
        Rung("getset", "SETNX + GETSET", Layout.REDIS, naive.setnx_getset),
        Rung("expiry", "SET NX EX, plain DEL", Layout.REDIS, naive.set_nx_ex),
        Rung("token", "owner token", Layout.REDIS, naive.owner_token),
        Rung("redis", "dlock Redis, replicas=0", Layout.REDIS, dlock),
        Rung("acknowledged", "dlock Redis, acknowledged", Layout.ACKNOWLEDGED, dlock),
        Rung("redlock", "dlock Redlock of 3", Layout.QUORUM, dlock),
        Rung("database", "dlock database", Layout.DATABASE, dlock),
        Rung("redis-atomic", "dlock Redis, atomic", Layout.REDIS, guarded_dlock),
        Rung("database-atomic", "dlock database, atomic", Layout.DATABASE, guarded_dlock),
        Rung("for-update", "select_for_update()", Layout.NONE, select_for_update),
    ]
}
