"""docs/recipes.md, word for word, in real races."""

import json
import re

import pytest

from django_dlock import distributed_lock, held_locks, revoke
from lab import wait_until
from tests.support.children import in_thread
from tests.support.locks import until_waiting
from tests.support.stores import make_store

EVENT = {"event": json.dumps({"id": "evt_1", "customer": 1, "amount": 50})}
RQ = ("rqworker", "--with-scheduler")


@pytest.fixture
def board(servers):
    """Where sites/recipes/shop/provider.py reports."""
    client = servers.redis.client(2)
    client.flushdb()
    return client


@pytest.fixture
def open_shop(make_project, new_database, servers, board):
    def open_shop(store):
        databases = {"default": new_database, **store.databases}
        settings = {"DATABASES": databases, "DLOCK": store.dlock, "REDIS_URL": servers.redis.url(2)}
        project = make_project("recipes", "docs/recipes.md", **settings)
        project.manage("migrate", "--run-syncdb")
        return project

    return open_shop


@pytest.fixture
def site(open_shop, main_store):
    project = open_shop(main_store)
    project.serve()
    return project


@pytest.fixture
def shop(open_shop, use_store, servers):
    return open_shop(use_store(make_store("postgres", servers)))


def race(site, board, name, verdicts, *request):
    """Send four at once. The first stays at the provider until the others wait for its lock."""
    requests = [in_thread(site.request, *request) for _ in range(4)]
    until_waiting(name, 3)
    board.rpush("verdicts", *verdicts, *["go on"] * 4)
    return [each.result(60) for each in requests]


def books(site):
    return json.loads(site.request("GET", "/books").text)


@pytest.mark.parametrize("failures", [0, 1])
def test_a_webhook_takes_effect_once(site, board, failures):
    assert books(site)["credit"] == 0
    answers = race(site, board, "webhook:evt_1", ["fail"] * failures, "POST", "/webhook", EVENT)
    assert sorted(each.status for each in answers) == [204] * (4 - failures) + [500] * failures
    assert (books(site)["credit"], board.get("done")) == (50, b"1")


def test_a_form_makes_one_order_and_every_press_is_shown_it(site, board):
    token, other = (
        re.search(r'name="token" value="(.*?)"', site.request("GET", "/order").text)[1]
        for _ in range(2)
    )
    form = {"token": token, "quantity": 2}
    answers = race(site, board, f"order-form:{token}", [], "POST", "/order", form)
    assert {(each.status, each.headers["Location"]) for each in answers} == {(302, "/order/1")}
    assert (books(site)["orders"], board.get("done")) == (1, b"1")
    site.request("POST", "/order", {**form, "token": other})
    assert books(site)["orders"] == 2


def test_a_cache_value_is_computed_once(site, board):
    answers = race(site, board, "compute:rates", [], "GET", "/rates")
    assert [json.loads(each.text) for each in answers] == [{"rates": 1}] * 4
    assert board.llen("begun") == 1


def test_one_leads_and_another_takes_over(shop, board):
    def polls():
        return [json.loads(each) for each in board.lrange("polls", 0, -1)]

    def until_leading(pid):
        wait_until(lambda: polls() and polls()[-1][0] == pid, f"{pid} to lead", 30)

    hosts = {process.pid: process for process in (shop.start("lead"), shop.start("lead"))}
    until_waiting("leader", 1)
    [info] = held_locks()
    [successor] = set(hosts) - {info.holder.pid}
    until_leading(info.holder.pid)
    revoke(info)
    until_leading(successor)
    hosts[successor].kill()
    until_leading(info.holder.pid)
    fences = [fence for _pid, fence in polls()]
    assert fences == sorted(fences)
    assert len(set(fences)) == 3


@pytest.mark.parametrize(
    ("queue", "worker"),
    [("rq", RQ), ("huey", ["run_huey"]), ("django", ["db_worker", "--interval=0.1"])],
)
def test_a_busy_job_comes_back_until_it_has_run(shop, board, queue, worker):
    for _ in range(2):
        shop.start(*worker)
    shop.call("shop.sending.send", queue, 3)
    wait_until(lambda: int(board.get("refused") or 0) >= 4, "jobs to come back", 60)
    assert board.llen("begun") == 1
    board.rpush("verdicts", *["go on"] * 3)
    wait_until(lambda: board.get("done") == b"3", "every job to run", 60)


def test_a_lock_above_an_rq_job_is_taken(shop, board):
    shop.start(*RQ)
    with distributed_lock("sync:7"):
        shop.call("shop.sending.send", "above rq", 1)
        until_waiting("sync:7", 1)
        assert board.llen("begun") == 0
    wait_until(lambda: board.llen("begun") == 1, "the job to begin")
