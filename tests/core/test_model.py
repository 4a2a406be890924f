"""Every backend follows a plain model of the grant rules, and so they all agree."""

import time
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from django_dlock.backends.rules import PATIENCE, SECOND, UNLIMITED, Bid, Refusal
from django_dlock.policy.conf import MEMORY, QUORUM, get_backend
from django_dlock.policy.holder import describe
from django_dlock.runtime.flows import run
from django_dlock.runtime.process import new_token
from tests.support import stores

#: (shared, limit): mostly plain locks, which have shortcuts of their own.
MODES = [(False, 1)] * 3 + [(False, 2), (False, 3), (True, UNLIMITED), (True, UNLIMITED), (True, 2)]
index = st.integers(0, 20)


@dataclass
class Caller:
    bid: Bid
    holds: bool = False
    revoked: bool = False


def fit_together(callers):
    bids = [caller.bid for caller in callers]
    limits = [bid.limit for bid in bids if bid.limit != UNLIMITED]
    return len({bid.shared for bid in bids}) == 1 and len(bids) <= min(limits, default=len(bids))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.backend = get_backend("default")
        self.name = new_token()
        self.line = []
        self.gone = []
        self.fence = 0
        self.started = time.monotonic()

    def agree(self, actual, expected):
        # The model's waiters never die, but on a stalled machine the real ones do.
        if time.monotonic() - self.started < 0.7 * PATIENCE / SECOND:
            assert actual == expected

    def pick(self, number, holds=None):
        callers = [each for each in self.line if holds in (None, each.holds)]
        return callers[number % len(callers)]

    def ask(self, caller, queue):
        bid = caller.bid
        bid.queue = queue
        admitted = fit_together(self.line[: self.line.index(caller) + 1])
        answer = run(self.backend.acquire(bid))
        self.agree(not isinstance(answer, Refusal), admitted)
        if not isinstance(answer, Refusal):
            assert answer > self.fence
            caller.holds, self.fence, bid.fence = True, answer, answer
        elif queue:
            bid.since = answer.since
        else:
            self.line.remove(caller)

    def leave(self, caller):
        self.line.remove(caller)
        self.gone.append(caller)

    def someone_holds(self):
        return any(each.holds for each in self.line)

    @rule(mode=st.sampled_from(MODES), queue=st.sampled_from([True, True, True, False]))
    def arrive(self, mode, queue):
        self.line.append(Caller(Bid(self.name, new_token(), 60, describe("function", "f"), *mode)))
        self.ask(self.line[-1], queue)

    @precondition(lambda self: not all(each.holds for each in self.line))
    @rule(number=st.sampled_from([0, 0, 0, 1, 2, 3]), queue=st.sampled_from([True, True, False]))
    def keep_waiting_or_give_up(self, number, queue):
        self.ask(self.pick(number, holds=False), queue)

    @precondition(lambda self: self.line)
    @rule(number=st.sampled_from([0, 0, 0, 1, 2, 3]))
    def release(self, number):
        caller = self.pick(number)
        self.agree(run(self.backend.release(caller.bid)), caller.holds)
        self.leave(caller)

    @precondition(someone_holds)
    @rule(number=index)
    def renew(self, number):
        caller = self.pick(number, holds=True)
        assert run(self.backend.renew([caller.bid])) == [not caller.revoked]

    @precondition(someone_holds)
    @rule(number=index)
    def expire(self, number):
        caller = self.pick(number, holds=True)
        if not caller.revoked:
            caller.bid.ttl = 0.000001
            assert run(self.backend.renew([caller.bid])) == [True]
            time.sleep(0.002)  # SQLite's clock counts milliseconds.
            self.leave(caller)

    @precondition(someone_holds)
    @rule(number=index)
    def revoke(self, number):
        caller = self.pick(number, holds=True)
        assert run(self.backend.revoke(caller.bid))
        caller.revoked = True

    @precondition(someone_holds)
    @rule(number=index)
    def transfer_twice(self, number):
        caller = self.pick(number, holds=True)
        old = caller.bid
        heir = Bid(self.name, new_token(), 60, old.holder, old.shared, old.limit)
        heir.fence = old.fence
        for _ in range(2):
            assert run(self.backend.transfer(old, heir)) is not caller.revoked
        if not caller.revoked:
            caller.bid = heir
            self.gone.append(Caller(old))

    @precondition(lambda self: self.gone)
    @rule(number=index)
    def act_after_leaving(self, number):
        bid = self.gone[number % len(self.gone)].bid
        assert run(self.backend.renew([bid])) == [False]
        assert not run(self.backend.revoke(bid))
        run(self.backend.release(bid))

    @invariant()
    def the_store_shows_the_same_line(self):
        record = run(self.backend.read(self.name)).get(self.name)
        entries = record.entries if record else []
        for holds in (True, False):
            stored = [entry.token for entry in entries if entry.holds == holds]
            expected = [each.bid.token for each in self.line if each.holds == holds]
            self.agree(*(sorted(each) if holds else each for each in (stored, expected)))
        holders = [each for each in self.line if each.holds]
        assert not holders or fit_together(holders)


@pytest.mark.parametrize("kind", [*(kind for kind in stores.ALL if kind != "quorum"), "quorum"])
def test_the_backend_follows_the_model(kind, servers, use_store):
    if kind == "quorum":  # Members that answer at once, so that each step ends before the next.
        dlock = {name: {"BACKEND": MEMORY} for name in "abc"}
        dlock["default"] = {"BACKEND": QUORUM, "OPTIONS": {"members": list("abc")}}
        use_store(stores.Store(kind, dlock))
    else:
        use_store(stores.make_store(kind, servers))
    follow_the_model()


def follow_the_model():
    quick = settings(
        max_examples=60,
        stateful_step_count=30,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(1)(Machine), settings=quick)
