import json
import re

import pytest
from django.test import Client

from django_dlock import LockUnavailable
from django_dlock.admin import incidents as page_module
from tests.admin.support import INCIDENTS, NASTY, NASTY_SHOWN, cells, staff
from tests.management.test_command import dlock
from tests.support.history import forget_incidents, record
from tests.support.tenants import add_scope, tenant


@pytest.fixture(autouse=True)
def _history(sqlite, aliases, memory):
    aliases(default=memory, other=memory)
    forget_incidents()
    record(name="stock:1", ago=300, events=1200, refusals=1000, waited=90)
    record("died", "nightly", ago=7200, once="a", using="other")
    record("revoked", "stock:1", ago=3 * 86400, once="b", detail="alice")


def names(response):
    return [cell.split()[0] for cell in cells(response, "name")]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "stock:1 nightly"),
        ("hours=1", "stock:1"),
        ("hours=168&q=ALICE", "stock:1"),
        ("q=␣␣stock", "stock:1"),
        ("kind=died", "nightly"),
        ("alias=other", "nightly"),
        ("q=nothing", ""),
        ("p=2", ""),
        ("hours=x&kind=x&alias=x&p=-1&lock='&q=%00", "stock:1 nightly"),
    ],
)
def test_the_page_is_searched_and_filtered(operator, query, expected):
    assert names(operator.get(f"{INCIDENTS}?{query}")) == expected.split()


def test_the_page_has_a_chart_and_the_costliest_names(operator):
    page = operator.get(INCIDENTS)
    assert re.findall(r'role="img" aria-label="(.*?)"', page.text) == [
        "Contention: 1,200",
        "Holder died: 1",
    ]
    assert cells(page, "costly") == ["stock:1"]
    assert "1,000 refused, 200 kept waiting, 1 min 30 s of waiting" in cells(page, "what")[0]


def test_older_incidents_are_a_link_away(operator, monkeypatch):
    monkeypatch.setattr(page_module, "PER_PAGE", 1)
    older = re.search(r'href="([^"]*)">Older', operator.get(INCIDENTS).text)[1]
    assert names(operator.get(INCIDENTS + older)) == ["nightly"]


def test_a_free_lock_has_a_page_with_its_history(operator):
    url = re.search(r'href="([^"]*/change/)"', operator.get(INCIDENTS).text)[1]
    page = operator.get(url)
    assert [cell.split()[0] for cell in cells(page, "what")] == ["Contention", "Revoked"]
    assert "<bdi>stock:1</bdi></h1>" in page.text


def test_names_and_details_stay_text(operator):
    record("released", NASTY, once="c", detail=NASTY)
    page = operator.get(INCIDENTS)
    assert (names(page)[0], cells(page, "what")[0].split()[-1]) == (NASTY_SHOWN, NASTY_SHOWN)
    assert not re.search(r"<script>|<style|\s(style|on\w+)=", page.text)
    assert dlock("history").count(NASTY_SHOWN) == 2


def test_it_needs_the_view_permission():
    viewer, outsider = Client(), Client()
    viewer.force_login(staff("viewer", "view_lock"))
    outsider.force_login(staff("outsider"))
    assert [each.get(INCIDENTS).status_code for each in (viewer, outsider)] == [200, 403]
    assert [INCIDENTS in each.get("/admin/").text for each in (viewer, outsider)] == [True, False]


def test_a_tenant_sees_its_own(operator, settings):
    add_scope(settings)
    for scope in "ab":
        record(name=f"of-{scope}", scope=scope)
    theirs = re.search(r'href="([^"]*/change/)"', operator.get(INCIDENTS).text)[1]
    with tenant("a"):
        assert names(operator.get(INCIDENTS)) == ["of-a"]
        assert "of-b" not in operator.get(theirs).text
    assert [each["name"] for each in json.loads(dlock("history", "--json", "--scope=b"))] == [
        "of-b"
    ]


def test_a_broken_alias_does_not_show_a_tenant_the_others(operator, settings):
    add_scope(settings)
    record(name="of-b", scope="b")
    settings.DLOCK = {"default": {**settings.DLOCK["default"], "TTL": "30s"}}
    with tenant("a"):
        page = operator.get(INCIDENTS)
    assert (names(page), "TTL must be" in page.text) == ([], True)


def test_a_table_that_cannot_be_read_gives_a_message(operator, monkeypatch):
    def down(*args, **kwargs):
        raise LockUnavailable("It is down.")

    monkeypatch.setattr("django_dlock.history.table.connected", down)
    assert "The history cannot be read. It is down." in operator.get(INCIDENTS).text
    assert "It is down." in dlock("history", status=69)


def test_the_command_gives_the_same():
    _, contention, died, _, _, cost = dlock("history").splitlines()
    assert (contention.split()[2:4], died.split()[2:4]) == (
        ["contention", "stock:1"],
        ["died", "nightly"],
    )
    assert cost.split() == ["stock:1", "1", "min", "30", "s", "1000"]
    found = json.loads(dlock("history", "--json", "--name=stock:1", "--hours=100"))
    assert [(each["kind"], each["detail"]) for each in found] == [
        ("contention", ""),
        ("revoked", "alice"),
    ]
    assert found[0]["holder"]["source"] == "shop.views.checkout"
    assert "No incidents" in dlock("history", "no", "such", "--kind=died", "--using=other")
    assert "--limit" in dlock("history", "--limit=0", status=1)
