import os
import re
import socket
from io import StringIO
from types import ModuleType

import pytest
from django.conf import settings
from django.contrib import admin
from django.core.management import call_command
from django.http import HttpResponse
from django.test import Client, RequestFactory, override_settings
from django.urls import path
from django.utils import translation

from django_dlock import current_lease, distributed_lock, held_locks, resume_lease, revoke
from django_dlock.admin import LockAdmin
from lab import wait_until
from tests.admin.support import (
    LIST,
    NASTY,
    NASTY_SHOWN,
    cells,
    detail_url,
    staff,
    ticks,
    words,
)
from tests.support.children import in_thread
from tests.support.docs import samples
from tests.support.locks import until_waiting


def test_a_row_names_the_view_and_path_but_no_query_string_or_token(operator, main_store):
    seen = {}

    @distributed_lock("stock:1")
    def checkout(request):
        seen.update(page=operator.get(LIST), lease=current_lease())
        return HttpResponse()

    checkout(RequestFactory().get("/buy/1/?card=4111"))
    page, lease = seen["page"], seen["lease"]
    [holder] = cells(page, "holder")
    assert holder.endswith(f"checkout View /buy/1/ · {socket.gethostname()}:{os.getpid()}")
    row = [cells(page, column) for column in ("lock", "alias", "mode", "waiters", "fence")]
    assert row == [["stock:1"], ["default"], ["Exclusive"], ["0"], [str(lease.fence)]]
    assert "card=" not in page.text
    assert lease.grants[0].bid.token not in page.text


def test_semaphores_readers_and_several_keys_each_get_their_rows(operator, main_store, take):
    for _ in range(2):
        take("api", limit=3)
        take("prices", shared=True)
    take(["from", "to"])
    page = operator.get(LIST)
    assert list(zip(cells(page, "lock"), cells(page, "mode"), strict=True)) == [
        *[("api", "Semaphore 2/3")] * 2,
        ("from", "Exclusive"),
        *[("prices", "Shared")] * 2,
        ("to", "Exclusive"),
    ]


def test_a_detached_lease_shows_its_tickets_time_and_then_its_new_holder(operator, main_store):
    def worker(ticket):
        with resume_lease(ticket):
            return operator.get(LIST)

    ticket = distributed_lock("export").acquire().detach(7200 + 1830)
    assert cells(operator.get(LIST), "time_left") == ["2 h 30 min"]
    assert ".worker Function" in cells(worker(ticket), "holder")[0]


def test_a_lock_held_far_longer_than_its_ttl_stands_out(operator, memory_store, take, monkeypatch):
    monkeypatch.setattr("django_dlock.core.listing.LONG_HOLD", 0.001)
    take("stuck", ttl=30)
    take("young", ttl=10**6)
    wait_until(lambda: held_locks()[0].long_held, "the lock to age")
    assert cells(operator.get(LIST), "lock") == ["stuck Held long", "young"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "b:two c:three a:one"),
        ("q=TWO", "b:two"),
        ("q=other+a:", "a:one"),
        ("q=no+such", ""),
        ("alias=other", "a:one"),
        ("mode=shared", "c:three"),
        ("kind=task", ""),
        ("kind=function&mode=exclusive", "b:two a:one"),
        ("state=revoked", "b:two"),
        ("state=__class__", ""),
        ("o=1", "a:one b:two c:three"),
        ("o=-1", "c:three b:two a:one"),
        ("o=-3.1", "c:three a:one b:two"),
        ("o=-6", "c:three a:one b:two"),
        ("o=0.99.x&p=x&unknown=1", "b:two c:three a:one"),
    ],
)
def test_the_list_is_searched_filtered_and_sorted(operator, aliases, memory, take, query, expected):
    aliases(default=memory, other=memory)
    take("a:one", using="other", ttl=200)
    take("b:two", ttl=100)
    take("c:three", shared=True, ttl=3000)
    revoke(held_locks("default")[0])
    names = [cell.split()[0] for cell in cells(operator.get(f"{LIST}?{query}"), "lock")]
    assert names == expected.split()


def test_every_column_can_be_sorted_by(operator, memory_store, take):
    take(["a", "b"])
    page = operator.get(LIST + "?o=1.2.3.4.5.6.7.8")
    assert page.text.count("sorted ascending") == 8
    assert cells(page, "lock") == ["a", "b"]


def test_a_page_that_has_gone_gives_the_last_one(operator, memory_store, take, monkeypatch):
    monkeypatch.setattr(LockAdmin, "list_per_page", 2)
    take(list("abc"))
    pages = [cells(operator.get(f"{LIST}?{query}"), "lock") for query in ("", "p=2", "p=9", "all=")]
    assert pages == [["a", "b"], ["c"], ["c"], ["a", "b", "c"]]


def test_an_empty_list_says_why(operator, memory_store, take):
    assert "No locks are held" in operator.get(LIST).text
    take("job")
    assert "No held lock matches" in operator.get(LIST + "?q=zzz").text


def test_the_detail_page_shows_the_holders_and_the_queue_in_order(operator, main_store, take):
    def writer():
        distributed_lock("job", wait=30).acquire().release()

    def reader():
        distributed_lock("job", wait=30, shared=True).acquire().release()

    leases = [take("job", shared=True), take("job", shared=True)]
    take("unrelated")
    waiters = []
    for waiter in (writer, reader):
        waiters.append(in_thread(waiter))
        until_waiting("job", len(waiters))
    page = operator.get(detail_url(operator.get(LIST + "?state=waiters")))
    assert cells(page, "fence") == [str(lease.fence) for lease in leases]
    queue = words(page.text.partition('id="dlock-queue"')[2].replace("<td>", " "))
    assert re.search(r" 1 \S+writer .* Exclusive .* 2 \S+reader .* Shared", queue)
    for lease in leases:
        lease.release()
    for waiter in waiters:
        waiter.result(30)


def test_a_dead_or_broken_alias_gives_a_banner_and_the_others_locks(
    operator, aliases, memory, dead_alias, take
):
    aliases(default=memory, dead=dead_alias, typo={"BACKEND": "nowhere"})
    lease = take("job")
    page = operator.get(LIST)
    assert cells(page, "lock") == ["job"]
    assert re.findall("The locks on “(.*)” cannot be read", page.text) == ["dead", "typo"]
    assert "hunter2" not in page.text
    lease.release()
    assert "No locks are held" not in operator.get(LIST).text


def test_a_malformed_setting_gives_a_banner(operator):
    with override_settings(DLOCK="redis"):
        assert "DLOCK must map aliases" in operator.get(LIST).text


def test_a_name_stays_text_on_every_page(operator, main_store, take):
    take(NASTY.ljust(2000, "x"))
    listing = operator.get(LIST)
    detail = operator.get(detail_url(listing))
    confirmation = operator.post(LIST + "revoke/", {"_selected_action": ticks(listing)})
    for page in (listing, detail, confirmation):
        assert cells(page, "lock")[0].startswith(NASTY_SHOWN)
        assert not re.search(r"<script>|<style|\s(style|on\w+)=", page.text)


def test_viewing_needs_a_permission_and_offers_no_action(sqlite, memory_store, take):
    take("job")
    viewer, outsider = Client(), Client()
    viewer.force_login(staff("viewer", "view_lock"))
    outsider.force_login(staff("outsider"))
    listing = viewer.get(LIST)
    for page in (listing, viewer.get(detail_url(listing))):
        assert (cells(page, "lock"), ticks(page)) == (["job"], [])
        assert "formaction" not in page.text
    for url in (LIST, detail_url(listing)):
        assert (outsider.get(url).status_code, Client().get(url).status_code) == (403, 302)
    assert LIST in viewer.get("/admin/").text
    assert LIST not in outsider.get("/admin/").text


def test_the_pages_work_on_the_custom_site_of_the_docs(operator, memory_store, take):
    urls = ModuleType("custom_urls")
    exec(samples("docs/operating.md", "The admin")[0], vars(urls))
    urls.urlpatterns = [path("ops/", urls.site.urls), path("admin/", admin.site.urls)]
    take("job")
    with override_settings(ROOT_URLCONF=urls):
        listing = operator.get("/ops/django_dlock/lock/")
        chosen = {"_selected_action": ticks(listing)}
        confirmation = operator.post("/ops/django_dlock/lock/revoke/", chosen)
        for page in (listing, operator.get(detail_url(listing)), confirmation):
            assert cells(page, "lock") == ["job"]
            assert '"/admin/' not in page.text


def test_the_page_speaks_simplified_chinese(operator, memory_store, take):
    take("job")
    with (
        override_settings(
            MIDDLEWARE=[*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
        ),
        translation.override("en"),
    ):  # The middleware leaves its language active.
        page = operator.get(LIST, headers={"Accept-Language": "zh-CN"})
    assert cells(page, "mode") == ["独占"]
    assert all(text in page.text for text in ("当前持有的锁", "强制释放", ">视图<"))


@pytest.mark.parametrize("everything", [False, True])
def test_a_dump_carries_no_lock_and_loads(use_database, aliases, take, tmp_path, everything):
    use_database("postgres")
    aliases()
    take("job")
    dump = StringIO()
    call_command("dumpdata", stdout=dump, all=everything)
    assert '"model": "django_dlock' not in dump.getvalue()
    (tmp_path / "dump.json").write_text(dump.getvalue())
    call_command("loaddata", tmp_path / "dump.json", verbosity=0)
    assert [info.name for info in held_locks()] == ["job"]
