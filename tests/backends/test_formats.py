"""What the stored formats look like. Later releases have to go on reading exactly this."""

import hashlib
import time
import zlib

import pytest

from django_dlock import LockUnavailable, force_release, held_locks
from tests.support.locks import is_free

HOLDER = '["web-1",42,"view","shop.views.checkout","/buy/7/"]'


def plant(store, version):
    soon = int((time.time() + 60) * 1e6)
    lines = (
        f"{'a' * 32} H {soon} 1700000000000000 1700000000000001 0 1 30000000 - {HOLDER}\n"
        f"{'b' * 32} W {soon} 1700000000000002 0 1 0 30000000 0123456789ab {HOLDER}\n"
    )
    for client in store.clients:
        key = f"dlock:{zlib.crc32(b'stock:7') % 32}"
        client.hset(key, "stock:7", f"{version} 1700000000000001\n{lines}")
    for run in store.tables:
        digest = hashlib.sha256(b"stock:7").hexdigest()
        run(
            "INSERT INTO django_dlock_lock (digest, name, version, owner, fence, expires, entries) "
            f"VALUES ('{digest}', 'stock:7', {version}, '', 1700000000000001, {soon}, '{lines}')"
        )


def test_a_record_in_format_1_is_read_whole(main_store):
    plant(main_store, 1)
    [info] = held_locks()
    assert (info.name, info.fence, info.ttl) == ("stock:7", 1700000000000001, 30)
    assert str(info.holder) == "web-1:42 shop.views.checkout /buy/7/"
    assert [waiter.mode for waiter in info.queue] == ["shared"]
    assert not is_free("stock:7")
    assert force_release(info)
    assert is_free("stock:7", shared=True)


def test_a_row_in_format_2_is_read_whole_with_its_entries(sql_store):
    assert is_free("stock:7")  # On SQLite, this makes the tables.
    [run], digest = sql_store.tables, hashlib.sha256(b"stock:7").hexdigest()
    soon, fence = int((time.time() + 60) * 1e6), 1700000000000001
    rest = f"30000000, '0123456789ab', '{HOLDER}'"
    run(
        "INSERT INTO django_dlock_lock (digest, name, version, owner, fence, expires, entries) "
        f"VALUES ('{digest}', 'stock:7', 2, '{'a' * 32}', {fence}, {soon}, '')"
    )
    run(
        "INSERT INTO django_dlock_entry "
        "(token, digest, state, expires, since, fence, shared, places, ttl, inbox, holder) VALUES "
        f"('{'a' * 32}', '{digest}', 'H', {soon}, {fence}, {fence}, 1, 0, {rest}), "
        f"('{'b' * 32}', '{digest}', 'W', {soon}, {fence + 1}, 0, 0, 1, {rest})"
    )
    [info] = held_locks()
    assert (info.name, info.mode, info.fence, info.ttl) == ("stock:7", "shared", fence, 30)
    assert [waiter.mode for waiter in info.queue] == ["exclusive"]
    assert not is_free("stock:7", shared=True)


def test_a_record_in_a_later_format_is_never_taken_for_free(main_store):
    plant(main_store, 3)
    with pytest.raises(LockUnavailable, match="newer django_dlock"):
        is_free("stock:7")
    assert main_store.size() == 1
