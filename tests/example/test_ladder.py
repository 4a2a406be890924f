"""A few cells of the comparison: each hole, beside a lock that closes it."""

import pytest

import lab

SMALL = "--stock 20 --workers 2 --database sqlite"


@pytest.mark.parametrize(
    ("condition", "broken", "sound"),
    [
        ("calm", "process", "database"),
        ("frozen", "token", "redis"),
        ("clock", "getset", "redis"),
        ("failover", "token", "redis"),
        ("wiped", "token", "redis"),
        ("forced", "database", "database-atomic"),
    ],
)
def test_one_lock_oversells_where_the_next_does_not(compare, start, condition, broken, sound):
    start(lab.Redis)  # Skips the test without it.
    # In a calm sale nothing else keeps one process from selling out before the other wakes.
    sale = f"{SMALL} --work-ms 50" if condition == "calm" else SMALL
    _, [first, second] = compare(f"{sale} --conditions {condition} --rungs {broken} {sound}")
    assert first["oversold"] > 0
    assert second["sold"] == 20


def test_without_redis_the_other_rungs_run_and_a_crash_stalls_the_naive_row(compare):
    printed, outcomes = compare(
        f"{SMALL} --conditions killed --rungs row setnx database",
        DLOCK_REDIS_SERVER="no-such-server",
    )
    assert "apt install redis-server" in printed
    assert [(each["rung"], each["sold"], each["stalled"]) for each in outcomes] == [
        ("row", 0, True),
        ("database", 20, False),
    ]


def test_a_commit_that_the_network_holds_up_oversells_unless_the_database_refuses_it(
    compare, start
):
    start(lab.Redis)
    sale = SMALL.replace("sqlite", "postgres")
    _, [token, *ours] = compare(f"{sale} --conditions network --rungs token redis database")
    assert token["oversold"] > 0
    assert [each["sold"] for each in ours] == [20, 20]
