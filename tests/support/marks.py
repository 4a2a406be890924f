"""The marks that a Redis keeps beside its locks."""

from contextlib import suppress

from redis import ResponseError

from django_dlock.backends.redis.backend import SHARDS


def mark_field(shard):
    return f"mark.{shard % 10}"


def as_if_long_in_use(client):
    """Spare a test the pause at a server's first use."""
    about = client.info()
    promotion = str(about["master_replid2"]).zfill(40)
    run = f"{about['run_id'][:16]}.{promotion[:16]}"
    for shard in range(SHARDS):
        with suppress(ResponseError):  # Another node of a Cluster has that key.
            client.hset(f"dlock:{shard}", mark_field(shard), f"1 0 {run} 0\n")
    if about["role"] == "master" and about["connected_slaves"]:
        client.wait(about["connected_slaves"], 5000)  # A replica counts once it has acknowledged.


def count_stored(client):
    """How many records and other keys a Redis has, not counting the marks."""
    return sum(
        sum(not field.startswith(b"mark.") for field in client.hkeys(key))
        if client.type(key) == b"hash"
        else 1
        for key in client.scan_iter()
    )
