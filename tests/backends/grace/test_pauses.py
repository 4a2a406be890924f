"""When a store pauses although nobody holds a lock, and when it does not."""

from zlib import crc32

import pytest
from django.core.management import call_command
from django.db import connections

import lab
from django_dlock import distributed_lock, held_locks
from django_dlock.backends.database.backend import close_all
from django_dlock.backends.grace import GRACE
from django_dlock.backends.redis.backend import SHARDS
from django_dlock.core.settings import get_backend
from tests.backends.grace.sites import Flush, Standby
from tests.faults.operations import ask, promote
from tests.faults.topologies import ROWS, key_of
from tests.support.locks import is_free
from tests.support.looking import take_and_release, until_renewed
from tests.support.marks import mark_field
from tests.support.servers import migrated


def pauses():
    return get_backend("default").grace_left("a") > 0


@pytest.mark.parametrize("kind", [Standby])
def test_postgresql_pauses_only_after_a_promotion(site, use):
    assert not pauses()
    site.server.kill()
    site.server.start()
    assert not pauses()
    for _ in range(2):
        site.fall_behind()
        site.forget()
        assert pauses()
        call_command("migrate", database="locks", verbosity=0)  # As a container does at its start.
        connections["locks"].close()
        close_all()
        assert pauses()
        take_and_release("a")
    # A test run, on the server that was promoted.
    use(databases={"locks": migrated(site.server.database("test_locks"))}, default=ROWS)
    assert not pauses()
    call_command("flush", database="locks", interactive=False)
    close_all()
    assert not pauses()


def test_a_postgresql_that_withholds_its_timeline_still_locks(use, stack):
    server = stack.enter_context(lab.Postgres(durable=False))
    entry = migrated(server.database("locks"))
    with server.connect("locks") as connection:
        connection.execute("CREATE ROLE shop LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
        connection.execute("REVOKE EXECUTE ON FUNCTION pg_walfile_name FROM PUBLIC")
    use(databases={"locks": {**entry, "USER": "shop"}}, default=ROWS)
    with distributed_lock("a") as lease:
        until_renewed(lease, at_once=True)


@pytest.mark.parametrize("kind", [Flush])
def test_redis_pauses_for_each_promotion_but_not_for_a_new_replica(site, stack):
    assert not pauses()
    stack.enter_context(lab.Redis(replica_of=site.server))
    get_backend("default").close()
    assert not pauses()
    # Deposed and elected again, with the same process, the same data and the same connections.
    ask(site.server, "REPLICAOF", site.far_link.host, site.far_link.port)
    promote(site.server)
    lab.wait_until(pauses, "the promotion to be noticed", 10)


@pytest.mark.parametrize("kind", [Flush])
def test_a_clock_that_is_set_back_does_not_prolong_the_pause(site):
    client, key = site.server.client(), key_of("a")
    field = mark_field(int(key.removeprefix("dlock:")))
    start, _ends = client.hget(key, field).rsplit(b" ", 1)
    client.hset(key, field, b"%s %d\n" % (start, (client.time()[0] + 3600) * 10**6))
    assert 0 < get_backend("default").grace_left("a") <= GRACE


def test_no_name_is_stored_where_a_mark_is(redis_store):
    names = [mark_field(shard) for shard in range(SHARDS)]
    assert all(crc32(name.encode()) % SHARDS != shard for shard, name in enumerate(names))
    with distributed_lock(names):
        assert {info.name for info in held_locks()} == set(names)
        assert not any(map(is_free, names))
