"""During and after a grace period, the script and the tables do what `Record` does."""

import math
import random

import pytest

from django_dlock.backends.database.connection import Connection
from django_dlock.backends.rules import SECOND, Bid, Record, Refusal
from django_dlock.core.settings import get_backend
from django_dlock.runtime.process import now
from tests.contract.test_model import HOUR, MODES
from tests.faults.topologies import key_of
from tests.support.marks import mark_field


@pytest.fixture
def set_grace(main_store, monkeypatch):
    def set_grace(name, is_on):
        moment = now() + HOUR if is_on else -math.inf
        monkeypatch.setattr(Connection, "grace_ends", (moment, moment))
        for client in main_store.clients:
            key = key_of(name)
            field = mark_field(int(key.removeprefix("dlock:")))
            start, _ends = client.hget(key, field).rsplit(b" ", 1)
            ends = (client.time()[0] + 10**6) * SECOND if is_on else 0  # It is cut to full length.
            client.hset(key, field, b"%s %d\n" % (start, ends))

    return set_grace


def summary(record):
    entries = record.entries if record else []
    return {e.token for e in entries if e.holds}, [e.token for e in entries if not e.holds]


def test_a_store_agrees_with_the_rules(set_grace):
    backend, outcomes = get_backend("default"), set()
    for seed in range(60):
        chance, name, bids = random.Random(seed), f"n{seed}", []
        model = Record(2**60)  # So its own fences are above those of the holders that come back.
        for step in range(25):
            model.now += 1
            model.grace = chance.random() < 0.7
            set_grace(name, model.grace)
            if not bids or chance.random() < 0.5:
                mode, fence = chance.choice(MODES), chance.randrange(1, 1000)
                bids.append(Bid(name, f"{seed:016x}{step:016x}", HOUR, "[]", *mode, fence))
            bid = chance.choice(bids[-4:])
            mine = model.find(bid.token)
            action = chance.choice(["acquire", "reclaim", "reclaim", "release"])
            if action == "acquire" and not (mine and mine.holds):
                bid.queue_for, bid.since = chance.choice([0, HOUR]), 0
                ours, theirs = (a(bid) for a in (model.acquire, backend._acquire))
                ours, theirs = (type(a) is Refusal and (bool(a.grace),) for a in (ours, theirs))
            elif action == "release":
                ours, theirs = model.release(bid), backend._release(bid)
            elif model.grace or not mine:
                action, ours, [theirs] = "reclaim", model.reclaim(bid), backend._reclaim([bid])
            else:
                continue
            assert theirs == ours, (seed, step)
            assert summary(backend.read(name).get(name)) == summary(model), (seed, step)
            outcomes.add((action, ours))
    assert len(outcomes) == 7
