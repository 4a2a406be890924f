"""Locks that people write by hand. Each has a hole; do not copy them.

All take the lock's name and its `Store`, and raise `TryLater` when they give up waiting.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import IntegrityError, connection, models

from .stores import Store

_mutex = threading.Lock()

_DELETE_IF_MINE = """
if redis.call("GET", KEYS[1]) == ARGV[1] then redis.call("DEL", KEYS[1]) end
"""


class NaiveLock(models.Model):
    name = models.CharField(max_length=100, unique=True)

    class Meta:
        app_label = "ladder"

    def __str__(self) -> str:
        return self.name


def create_table() -> None:
    if NaiveLock._meta.db_table not in connection.introspection.table_names():
        with connection.schema_editor() as editor:
            editor.create_model(NaiveLock)


class TryLater(Exception):
    pass


def keep_trying(attempt: Callable[[], object], retries: int = 100, pause: float = 0.005) -> None:
    for _ in range(1 + retries):
        if attempt():
            return
        time.sleep(pause)
    raise TryLater


@contextmanager
def no_lock(name: str, store: Store) -> Iterator[None]:
    yield


@contextmanager
def process_lock(name: str, store: Store) -> Iterator[None]:
    """Hole: every process has a mutex of its own."""
    with _mutex:
        yield


@contextmanager
def database_row(name: str, store: Store) -> Iterator[None]:
    """Hole: a holder that crashes never deletes its row."""

    def insert() -> NaiveLock | None:
        try:
            return NaiveLock.objects.create(name=name)
        except IntegrityError:
            return None

    keep_trying(insert)
    try:
        yield
    finally:
        NaiveLock.objects.filter(name=name).delete()


@contextmanager
def setnx(name: str, store: Store) -> Iterator[None]:
    """Hole: the same crash."""
    keep_trying(lambda: store.redis.setnx(name, 1))
    try:
        yield
    finally:
        store.redis.delete(name)


@contextmanager
def setnx_getset(name: str, store: Store) -> Iterator[None]:
    """The value is the expiry time. Holes: slow work, and a rival whose clock is ahead."""

    def is_past(expiry: bytes | None) -> bool:
        return expiry is None or float(expiry) < time.time()

    def take() -> bool:
        expiry = time.time() + store.expiry
        if store.redis.setnx(name, expiry):
            return True
        current = store.redis.get(name)
        return (
            current is not None and is_past(current) and is_past(store.redis.getset(name, expiry))
        )

    keep_trying(take, retries=5, pause=0.1)
    try:
        yield
    finally:
        store.redis.delete(name)


@contextmanager
def set_nx_ex(name: str, store: Store) -> Iterator[None]:
    """Hole: a slow holder overlaps the next one, and then deletes that one's lock."""
    keep_trying(lambda: store.redis.set(name, 1, nx=True, ex=store.expiry))
    try:
        yield
    finally:
        store.redis.delete(name)


@contextmanager
def owner_token(name: str, store: Store) -> Iterator[None]:
    """Hole: a slow holder still overlaps the next one."""
    token = secrets.token_hex()
    keep_trying(lambda: store.redis.set(name, token, nx=True, ex=store.expiry))
    try:
        yield
    finally:
        store.redis.eval(_DELETE_IF_MINE, 1, name, token)
