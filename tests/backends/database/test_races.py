"""Operations whose statements are interleaved in a seeded order, and whose replies get lost."""

import os
import random
import threading
from contextlib import closing, suppress

import pytest

from django_dlock.backends.database import bulk
from django_dlock.backends.database.operation import Operation
from django_dlock.backends.rules import UNLIMITED, Bid, Refusal
from django_dlock.core.settings import get_backend
from django_dlock.runtime.process import new_token
from lab import wait_until
from tests.support import stores
from tests.support.children import in_thread

#: (shared, limit)
ALONE, ONE_OF_TWO, READER, ONE_OF_TWO_READERS = (False, 1), (False, 2), (True, UNLIMITED), (True, 2)
SEEDS = range(int(os.environ.get("DLOCK_SEEDS", "150")))
HOUR = 3600


class ReplyLost(Exception):
    pass


class Scheduler:
    """Lets one of its callers run at a time, up to that one's next statement."""

    def __init__(self, connections):
        self._connections = connections
        self._turns = {db: threading.Semaphore(0) for db in connections}
        self._paused = threading.Semaphore(0)
        for db in connections:
            db.execute = self._in_turn(db, db.execute)

    def race(self, seed, work, lost_replies=0.0):
        """Run `work(connection, choices)` on every connection, and return the results."""
        self._choices, self._lost_replies = random.Random(seed), lost_replies
        running = list(self._connections)

        def caller(db):
            self._turns[db].acquire()
            try:
                return work(db, self._choices)
            finally:
                running.remove(db)
                self._paused.release()

        callers = [in_thread(caller, db) for db in self._connections]
        db, stickiness = None, self._choices.choice([0, 0.5, 0.8])
        while running:
            if db not in running or self._choices.random() > stickiness:
                db = self._choices.choice(running)
            self._turns[db].release()
            assert self._paused.acquire(timeout=60)
        return [each.result(60) for each in callers]

    def pause(self, db):
        self._paused.release()
        self._turns[db].acquire()

    def _in_turn(self, db, execute):
        def in_turn(*args, **kwargs):
            self.pause(db)
            result = execute(*args, **kwargs)
            if self._choices.random() < self._lost_replies:
                raise ReplyLost
            return result

        return in_turn


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def rows(request, servers, use_store, no_sweeps):
    return use_store(stores.make_store(request.param, servers))


@pytest.fixture
def connect(stack):
    return lambda: stack.enter_context(closing(get_backend("default")._connect()))


@pytest.fixture
def scheduler(rows, connect, monkeypatch):
    # Nothing may run out just because the machine is slow.
    monkeypatch.setattr("django_dlock.backends.database.operation.WAITER_TTL", HOUR)
    monkeypatch.setattr("django_dlock.backends.database.operation.TIMEOUT", HOUR)
    return Scheduler([connect() for _ in range(4)])


def new_bid(name, mode, ttl=HOUR):
    return Bid(name, new_token(), ttl, "[]", *mode)


def repeated(operation):
    while True:
        with suppress(ReplyLost):
            return operation()


def fit_together(bids):
    return len({bid.shared for bid in bids}) == 1 and all(
        bid.limit == UNLIMITED or len(bids) <= bid.limit for bid in bids
    )


def ask(db, bid, tries):
    """Return whether it was granted."""
    for left in reversed(range(tries)):
        bid.queue_for = HOUR if left else 0
        answer = repeated(lambda: Operation(db, bid).acquire())
        if not isinstance(answer, Refusal):
            bid.fence = answer
            return True
        bid.since = answer.since
    return False


@pytest.mark.parametrize("lost_replies", [0, 0.05])
def test_holders_fit_together_fences_rise_and_nobody_is_left(scheduler, lost_replies):
    backend, holders, fences = get_backend("default"), [], [0]

    def take_and_leave(db, choices):
        bid, earlier = new_bid(name, choices.choice(modes)), max(fences)
        if choices.random() < 0.2:  # It is interrupted at its first lost reply.
            bid.queue_for = HOUR
            with suppress(ReplyLost):
                Operation(db, bid).acquire()
        elif ask(db, bid, tries=choices.choice([1, 2, 4])):
            holders.append(bid)
            assert fit_together(holders)
            assert bid.fence > earlier
            assert bid.fence not in fences
            fences.append(bid.fence)
            for _ in range(choices.choice([0, 8])):
                scheduler.pause(db)
            assert repeated(lambda: bulk.renew(db, [bid])) == [True]
            holders.remove(bid)
        repeated(lambda: Operation(db, bid).release())

    for seed in SEEDS:
        print("seed", seed)
        name, choices = new_token(), random.Random(seed)
        modes = choices.sample([ALONE, ONE_OF_TWO, READER, ONE_OF_TWO_READERS], 2)
        if choices.random() < 0.4:  # A holder that has expired.
            backend.acquire(new_bid(name, choices.choice(modes), ttl=0.000001))
        scheduler.race(seed, take_and_leave, lost_replies)
        assert backend.read(name)[name].entries == []


@pytest.mark.parametrize("limit", [2, 3])
def test_callers_that_do_not_wait_fill_a_semaphore(scheduler, limit):
    for seed in SEEDS[:40]:
        name = new_token()
        granted = scheduler.race(seed, lambda db, _, n=name: ask(db, new_bid(n, (False, limit)), 1))
        assert sum(granted) == limit, seed


@pytest.mark.parametrize("rows", ["sqlite", "mariadb"], indirect=True)
def test_a_waiter_that_is_interrupted_as_it_wins_leaves_neither_row(rows, connect):
    db, holder, waiter = connect(), new_bid("a", ALONE), new_bid("a", ALONE)
    assert ask(db, holder, 1)
    waiter.queue_for = HOUR
    Operation(db, waiter).acquire()
    Operation(db, holder).release()
    db.insert_lock_and_leave_queue = db.insert_lock
    Operation(db, waiter).acquire()
    Operation(db, waiter).release()
    assert rows.size() == 0


def test_a_reader_and_a_semaphore_that_both_find_the_name_free_do_not_both_get_it(scheduler):
    for seed in SEEDS[:40]:
        name, modes = new_token(), [ONE_OF_TWO, READER] * 2

        def try_once(db, _, name=name, modes=modes):
            bid = new_bid(name, modes.pop())
            return ask(db, bid, 1) and bid

        assert fit_together([bid for bid in scheduler.race(seed, try_once) if bid]), seed


STALL_EXCLUSIVE_INSERTS = """
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN new; END';
CREATE TRIGGER stall BEFORE INSERT ON django_dlock_lock FOR EACH ROW WHEN (new.version = 1)
    EXECUTE FUNCTION stall()
"""


@pytest.mark.parametrize("rows", ["postgres"], indirect=True)
@pytest.mark.parametrize("mode", [READER, ALONE])
def test_an_insert_that_stalls_after_drawing_its_fence_is_not_overtaken(rows, connect, stack, mode):
    admin, one, other = (
        stack.enter_context(rows.server.connect("locks")),
        connect(),
        connect(),
    )
    first, overtaker, late = new_bid("a", mode), new_bid("a", mode), new_bid("a", ALONE)
    assert ask(one, first, 1)
    if mode == ALONE:
        admin.execute("UPDATE django_dlock_lock SET expires = 1")
    admin.execute(STALL_EXCLUSIVE_INSERTS + "; SELECT pg_advisory_lock(1)")
    stack.callback(admin.execute, "DROP FUNCTION stall CASCADE")
    one.insert_lock = lambda values: 0  # It has been past that for a while.

    def blocked():
        return admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount

    def come_and_go():
        assert ask(one, overtaker, 1)
        return [Operation(one, bid).release() for bid in (overtaker, first)]

    stalled = in_thread(ask, other, late, 1)
    wait_until(blocked, "the insert to stall")
    overtaking = in_thread(come_and_go)
    wait_until(lambda: overtaking.done() or blocked() == 2, "the other to pass or to wait")
    passed = overtaking.done()
    admin.execute("SELECT pg_advisory_unlock(1)")
    stalled.result(30)
    overtaking.exception(30)
    assert not passed or late.fence > overtaker.fence
