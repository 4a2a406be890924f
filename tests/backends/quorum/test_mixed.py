"""Quorums of Redis and the database."""

import pytest

from django_dlock import distributed_lock, held_locks
from lab import Redis, wait_until
from tests.faults.topologies import ROWS
from tests.support.children import Value, in_thread
from tests.support.locks import hold, is_free, until_waiting
from tests.support.looking import quorum_of, take_and_release, until_renewed, until_settled
from tests.support.stores import redis_alias


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_two_redis_servers_and_the_database_lock_with_any_one_down(
    use, stack, servers, databases, fault
):
    one, two = stack.enter_context(Redis()), stack.enter_context(Redis())
    members = {"one": redis_alias(one.url()), "two": redis_alias(two.url()), "rows": ROWS}
    use(databases=databases, default=quorum_of(*members), **members)
    fences = []
    for server in (one, two, servers.postgres):
        with distributed_lock("a", ttl=3) as lease:
            waiter = in_thread(lambda: take_and_release("a", wait=60))
            until_waiting("a", 1)
            getattr(server, fault)()
            stack.callback(server.start().thaw if fault == "freeze" else server.start)
            until_renewed(lease, times=1)
            assert not is_free("a")
        fences += lease.fence, waiter.result(60), take_and_release("a", wait=0)
        server.start().thaw()
        wait_until(lambda: not held_locks(), "every member to be free of the lock", 30)
    assert fences == sorted(set(fences))


def steps(old, new):
    """The DLOCK setting before, during and after the switch."""
    return [
        {"default": old},
        {"default": quorum_of("old", "new"), "old": old, "new": new},
        {"default": new},
    ]


def increment(pipe, total, fence):
    """Until told to stop. Return how often."""
    count, stop = 0, False
    while not stop:
        with distributed_lock("a", wait=60) as lease:
            seen = total.value
            assert lease.fence > fence.value
            fence.value = lease.fence
            stop = pipe.poll(0.001)
            total.value = seen + 1
        count += 1
        if count == 10:
            pipe.send("serving")
    return count


@pytest.mark.parametrize("direction", ["to Redis", "to the database"])
def test_a_rolling_switch_through_a_quorum_never_has_two_holders(
    use, stack, databases, child, direction
):
    stores = [ROWS, redis_alias(stack.enter_context(Redis()).url())]
    first, *later = steps(*(stores if direction == "to Redis" else reversed(stores)))
    use(databases=databases, **first)
    total, fence = Value("q", 0, lock=False), Value("q", 0, lock=False)

    def start(dlock):
        process = child(increment, total, fence, DLOCK=dlock)
        assert process.receive() == "serving"
        return process

    def stop(process):
        process.send()
        return process.receive()

    site, increments = [start(first), start(first)], 0
    for dlock in later:
        for _ in range(len(site)):
            site.append(start(dlock))
            increments += stop(site.pop(0))
    assert increments + sum(map(stop, site)) == total.value


def test_a_switch_that_skips_the_quorum_has_two_holders(use, stack, databases, child):
    before, during, after = steps(ROWS, redis_alias(stack.enter_context(Redis()).url()))
    use(databases=databases, **during)
    child(hold, "switch", {"ttl": 3}, DLOCK=before).receive()
    assert not is_free("switch")
    until_settled()  # The failed attempt is undone in the background.
    use(**after)
    assert is_free("switch")
