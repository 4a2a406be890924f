import re

import pytest
from django.test import Client

from django_dlock import LockUnavailable
from django_dlock.parking import rows
from django_dlock.parking.listing import list_parked
from tests.admin.support import LIST, NASTY, NASTY_SHOWN, cells, detail_url, staff
from tests.support.parking import empty_the_table, park
from tests.support.tenants import add_scope, tenant


@pytest.fixture(autouse=True)
def _table(memory_store, sqlite):
    empty_the_table()


def discard_url(response):
    return re.search(r'href="([^"]*/discard/)', response.text)[1]


def test_a_name_that_nobody_holds_shows_its_tasks_and_no_argument(operator):
    for name in ("short", NASTY, NASTY):
        park(name, message=b"secret")
    listed = operator.get(LIST)
    assert (cells(listed, "line"), cells(listed, "parked")) == ([NASTY_SHOWN, "short"], ["2", "1"])
    assert re.fullmatch(r"\d\.\d s", cells(listed, "oldest")[0])
    assert cells(operator.get(detail_url(listed)), "parked") == ["2"]
    assert cells(operator.get(LIST, {"q": "SHO"}), "line") == ["short"]
    assert "secret" not in listed.text


def test_discarding_asks_first_and_spares_what_was_not_shown(operator):
    park("job")
    url = discard_url(operator.get(LIST))
    last = re.search(r'name="last" value="(\d+)"', operator.post(url).text)[1]
    later = park("job")
    assert list_parked()[0].tasks == 2
    assert "Discarded 1 parked task." in operator.post(url, {"last": last}, follow=True).text
    assert [(info.tasks, info.last) for info in list_parked()] == [(1, later.id)]
    assert "1 task, by operator (admin)" in operator.get(url.replace("discard", "change")).text
    rows.discard([later.id])
    assert "any more" in operator.get(url, follow=True).text


def test_a_viewer_cannot_discard(operator):
    park("job")
    viewer = Client()
    viewer.force_login(staff("viewer", "view_lock"))
    assert "/discard/" not in viewer.get(LIST).text
    assert viewer.post(discard_url(operator.get(LIST)), {"last": 99}).status_code == 403


def test_a_tenant_neither_sees_nor_discards_anothers(operator, settings):
    add_scope(settings)
    last = [park("job", scope=scope) for scope in "abb"][-1].id
    with tenant("b"):
        theirs = discard_url(operator.get(LIST))
    with tenant("a"):
        assert cells(operator.get(LIST), "line") == ["job Tenant a"]
        operator.post(theirs, {"last": last})
    assert cells(operator.get(LIST), "parked") == ["2", "1"]


def test_a_table_that_cannot_be_read_does_not_hide_the_locks(operator, take, monkeypatch):
    def down(*args, **kwargs):
        raise LockUnavailable("It is down.")

    take("job")
    monkeypatch.setattr("django_dlock.parking.listing.query", down)
    listed = operator.get(LIST)
    assert (cells(listed, "lock"), "cannot be read. It is down." in listed.text) == (["job"], True)
