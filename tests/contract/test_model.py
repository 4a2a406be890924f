"""Every backend follows a plain model of the grant rules, and so they all agree.

The model has no clock. Whoever lives has an hour, and whoever dies has a microsecond.
"""

import time
from dataclasses import dataclass, replace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from django_dlock.backends.rules import MOST_AHEAD, SECOND, UNLIMITED, Bid, Record, Refusal
from django_dlock.core.holder import describe
from django_dlock.core.settings import MEMORY, QUORUM, get_backend
from django_dlock.runtime.process import new_token
from tests.support import stores
from tests.support.looking import until_settled

#: (shared, limit): mostly plain locks.
MODES = [(False, 1)] * 3 + [(False, 2), (False, 3), (True, UNLIMITED), (True, UNLIMITED), (True, 2)]
HOUR, MOMENT = 3600, 0.000001
#: A waiter's place, told from a lease by its length.
PLACE = 2 * HOUR
index = st.integers(0, 20)
near_the_front = st.sampled_from([0, 0, 0, 1, 2, 3])


@dataclass(eq=False)
class Caller:
    bid: Bid
    holds: bool = False
    revoked: bool = False


def fit_together(callers):
    bids = [caller.bid for caller in callers]
    limits = [bid.limit for bid in bids if bid.limit != UNLIMITED]
    return len({bid.shared for bid in bids}) == 1 and len(bids) <= min(limits, default=len(bids))


def let_a_moment_pass():
    time.sleep(0.002)  # SQLite's clock counts milliseconds.


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.backend = get_backend("default")
        self.name = new_token()
        self.line = []
        self.gone = []
        self.fence = 0

    def pick(self, number, holds=None):
        callers = [each for each in self.line if holds in (None, each.holds)]
        return callers[number % len(callers)]

    def admitted(self):
        return [each for n, each in enumerate(self.line, 1) if fit_together(self.line[:n])]

    def ask(self, caller, queue_for):
        bid, admitted = caller.bid, self.admitted()
        bid.queue_for = queue_for
        answer = self.backend.acquire(bid)
        assert isinstance(answer, Refusal) == (caller not in admitted)
        if caller in admitted:
            assert answer > self.fence
            caller.holds, self.fence, bid.fence = True, answer, answer
            return
        assert answer.ahead == min(self.line.index(caller) - len(admitted), MOST_AHEAD)
        assert answer.holder in [each.bid.holder for each in admitted]
        soonest = HOUR if any(each.holds for each in admitted) else PLACE
        assert soonest - HOUR / 2 < answer.expires_in / SECOND < soonest + 1
        assert answer.since == (bid.since or answer.since)
        bid.since = answer.since
        if queue_for != PLACE:
            self.leave(caller)

    def leave(self, caller):
        self.line.remove(caller)
        self.gone.append(caller)

    def someone_holds(self):
        return any(each.holds for each in self.line)

    @rule(mode=st.sampled_from(MODES), queue_for=st.sampled_from([PLACE] * 5 + [0, MOMENT]))
    def arrive(self, mode, queue_for):
        token = new_token()
        self.line.append(Caller(Bid(self.name, token, HOUR, describe("view", "f", token), *mode)))
        self.ask(self.line[-1], queue_for)
        if queue_for == MOMENT:
            let_a_moment_pass()

    @precondition(lambda self: not all(each.holds for each in self.line))
    @rule(number=near_the_front, queue_for=st.sampled_from([PLACE, PLACE, 0]))
    def keep_waiting_or_give_up(self, number, queue_for):
        self.ask(self.pick(number, holds=False), queue_for)

    @precondition(lambda self: self.line)
    @rule(number=near_the_front)
    def release(self, number):
        caller = self.pick(number)
        assert self.backend.release(caller.bid) is caller.holds
        self.leave(caller)

    @precondition(someone_holds)
    @rule(number=index)
    def renew(self, number):
        caller = self.pick(number, holds=True)
        assert self.backend.renew([caller.bid]) == [not caller.revoked]

    @precondition(someone_holds)
    @rule(number=index, then_release=st.booleans())
    def expire(self, number, then_release):
        caller = self.pick(number, holds=True)
        if not caller.revoked:
            caller.bid.ttl = MOMENT
            self.backend.renew([caller.bid])
            until_settled()
            let_a_moment_pass()
            self.leave(caller)
            if then_release:
                assert self.backend.release(caller.bid) is False

    @precondition(someone_holds)
    @rule(number=index)
    def revoke(self, number):
        caller = self.pick(number, holds=True)
        assert self.backend.revoke(caller.bid)
        caller.revoked = True

    @precondition(someone_holds)
    @rule(number=index)
    def transfer_twice(self, number):
        caller = self.pick(number, holds=True)
        old = caller.bid
        successor = old.successor(new_token(), HOUR, old.holder)
        for _ in range(2):
            assert self.backend.transfer(old, successor) is not caller.revoked
        if not caller.revoked:
            caller.bid = successor
            self.gone.append(Caller(old))

    @precondition(lambda self: self.gone)
    @rule(number=index)
    def act_after_leaving(self, number):
        bid = replace(self.gone[number % len(self.gone)].bid)
        assert self.backend.renew([bid]) == [False]
        assert self.backend.revoke(bid) is False
        assert self.backend.release(bid) is False

    @invariant()
    def the_store_shows_the_same_line(self):
        until_settled()
        record = self.backend.read(self.name).get(self.name)
        entries = record.entries if record else []
        holders = [each for each in self.line if each.holds]
        assert {e.token for e in entries if e.holds} == {each.bid.token for each in holders}
        waiting = [each.bid.token for each in self.line if not each.holds]
        assert [entry.token for entry in entries if not entry.holds] == waiting
        assert not holders or fit_together(holders)


def follow_the_model():
    quick = settings(
        max_examples=60,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(1)(Machine), settings=quick)


@pytest.mark.parametrize("kind", stores.ALL)
def test_the_backend_follows_the_model(kind, servers, use_store, monkeypatch):
    if kind == "quorum":  # Members that never fail, so that each step ends on all of them.
        monkeypatch.setattr("django_dlock.backends.quorum.member.STUCK", 60)
        dlock = {name: {"BACKEND": MEMORY} for name in "abc"}
        dlock["default"] = {"BACKEND": QUORUM, "OPTIONS": {"members": list("abc")}}
        use_store(stores.Store(kind, dlock))
    else:
        use_store(stores.make_store(kind, servers))
    follow_the_model()


def last_in_first_out(enqueue):
    def broken(record, *args):
        mine = enqueue(record, *args)
        record.entries.sort(key=lambda entry: (not entry.holds, entry is not mine))
        return mine

    return broken


def nobody_ahead(acquire):
    def broken(*args):
        answer = acquire(*args)
        return answer._replace(ahead=0) if isinstance(answer, Refusal) else answer

    return broken


def always_held(release):
    return lambda *args: release(*args) or True


@pytest.mark.parametrize(
    ("rule_name", "flaw"),
    [("_enqueue", last_in_first_out), ("acquire", nobody_ahead), ("release", always_held)],
)
def test_the_model_finds_a_flaw_however_slow_the_machine(
    memory_store, monkeypatch, rule_name, flaw
):
    store = get_backend("default")._store
    tick, skew = store.tick, iter(range(0, 10**18, 3 * SECOND))
    monkeypatch.setattr(store, "tick", lambda: tick() + next(skew))  # Three seconds a call.
    follow_the_model()
    monkeypatch.setattr(Record, rule_name, flaw(getattr(Record, rule_name)))
    with pytest.raises(AssertionError):
        follow_the_model()


@pytest.mark.parametrize("mode", sorted(set(MODES)))
def test_a_transfer_is_safe_to_send_twice(store, mode):
    backend, bid = get_backend("default"), Bid("a", new_token(), HOUR, "[]", *mode)
    bid.fence = backend.acquire(bid)
    successor = bid.successor(new_token(), HOUR, "[]")
    assert [backend.transfer(bid, successor) for _ in range(2)] == [True, True]


def test_a_long_queue_is_counted_only_so_far(store):
    backend = get_backend("default")
    bids = [Bid("a", new_token(), HOUR, "[]", queue_for=PLACE) for _ in range(MOST_AHEAD + 5)]
    answers = [backend.acquire(bid) for bid in bids]
    assert [answer.ahead for answer in answers[1:]] == [*range(MOST_AHEAD), *[MOST_AHEAD] * 4]
