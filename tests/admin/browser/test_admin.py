"""The admin in Chromium. Its holders are views and tasks in other processes."""

import os
import re
import subprocess
import sys

import pytest
from django.conf import settings
from playwright.sync_api import expect

import lab
from django_dlock import distributed_lock, held_locks
from django_dlock.backends.rules import WAITER_TTL, Bid
from django_dlock.core.holder import describe
from django_dlock.core.settings import get_backend
from django_dlock.runtime.process import new_token
from tests.admin.support import INCIDENTS, LIST
from tests.integrations.tasks import jobs
from tests.support import children
from tests.support.children import in_thread
from tests.support.locks import until_waiting
from tests.support.parking import parked_behind, until_parked

expect.set_options(timeout=30_000)


def soon(page, condition):
    """Wind the page's clock until the condition holds."""
    lab.wait_until(lambda: page.clock.fast_forward(1000) or condition(), "the page to refresh", 30)


def row(page, name):
    return page.locator("#dlock-locks tr", has=page.get_by_role("link", name=name, exact=True))


def tick(page, *names):
    for name in names:
        row(page, name).get_by_role("checkbox").check()


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def search(page, words):
    page.fill("#searchbar", words)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("#result_list .field-lock a").all_inner_texts()


def messages(page):
    return page.locator(".messagelist li").all_inner_texts()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_lock_appears_is_revoked_and_has_that_in_its_history(shop, log_in):
    page = log_in()
    shop.view_holds("bystander")
    shop.task_holds("invoice:7")
    soon(page, row(page, "invoice:7").is_visible)
    assert search(page, "invoice") == ["invoice:7"]
    expect(page.get_by_role("button", name="Revoke…")).to_be_disabled()
    row(page, "invoice:7").get_by_role("checkbox").press("Space")
    press(page, "Revoke…")
    press(page, "Revoke")
    assert messages(page)[0].startswith("Revoked 1 lock.")
    shop.end("invoice:7")
    soon(page, page.get_by_text("No held lock matches").is_visible)
    page.goto(shop.web.url(f"{INCIDENTS}?q=invoice&kind=revoked"))
    follow(page, "invoice:7")
    expect(page.locator("#dlock-history")).to_contain_text("By operator (admin)")


def test_a_refresh_keeps_the_selection_the_focus_and_a_half_typed_search(shop, log_in):
    shop.view_holds("m:chosen")
    page = log_in(width=375)
    page.fill("#searchbar", "half")
    tick(page, "m:chosen")
    shop.task_holds("a:newcomer")
    soon(page, row(page, "a:newcomer").is_visible)
    expect(row(page, "m:chosen").get_by_role("checkbox")).to_be_checked()
    expect(row(page, "m:chosen").get_by_role("checkbox")).to_be_focused()
    expect(page.locator("#dlock-selected")).to_have_text("1 selected")
    expect(page.locator("#searchbar")).to_have_value("half")
    assert fits(page)


def test_staff_without_the_permissions_see_nothing(shop, log_in):
    outsider = log_in("outsider")
    for url in (LIST, INCIDENTS):
        assert outsider.goto(shop.web.url(url)).status == 403


def test_back_does_not_move_the_ticks_to_other_holders(shop, log_in):
    for name in "abc":
        shop.view_holds(name)
    shop.task_holds("d")
    page = log_in()
    tick(page, "b", "c")
    follow(page, "a")
    shop.end("a")
    page.go_back()
    soon(page, lambda: not row(page, "a").count() or page.mouse.move(0, 0))
    ticked = page.locator("tr:has(.action-select:checked) .field-lock a").all_inner_texts()
    assert ticked in ([], ["b", "c"])


def test_ticked_rows_that_move_or_change_hands_are_kept_or_named(shop, log_in, take):
    shop.view_holds("x:moves")
    shop.task_holds("y:changes hands")
    page = log_in()
    tick(page, "x:moves", "y:changes hands")
    shop.end("y:changes hands")
    shop.view_holds("y:changes hands")
    take([f"a:{number}" for number in range(100)])
    soon(page, lambda: page.locator(".dlock-gone").count() == 2)
    expect(page.locator("#dlock-selected")).to_have_text("2 selected")
    press(page, "Force release…")
    assert messages(page) == [
        "Left alone, as the holder that you chose has gone: “y:changes hands”"
    ]
    press(page, "Force release")
    assert [info.name for info in held_locks()[100:]] == ["y:changes hands"]


def test_a_locks_page_does_not_act_on_the_holder_that_is_left_when_the_ticked_one_ends(
    shop, log_in, take
):
    leases = [take("api", limit=2) for _ in range(2)]
    page = log_in()
    follow(page, "api")
    page.locator(".action-select").first.check()
    leases[0].release()
    soon(page, page.locator(".dlock-gone").is_visible)
    press(page, "Force release…")
    assert messages(page) == ["Left alone, as the holder that you chose has gone: “api”"]
    expect(page.get_by_role("button", name="Force release", exact=True)).to_have_count(0)


def test_a_ticked_row_stays_when_it_was_the_last(shop, log_in):
    shop.view_holds("last")
    page = log_in()
    tick(page, "last")
    shop.end("last")
    soon(page, page.get_by_text("No locks are held").is_visible)
    expect(row(page, "last").get_by_role("checkbox")).to_be_checked()


@pytest.mark.parametrize("ends", ["a:out of sight", "m:21 in sight"])
def test_rows_stay_under_the_pointer_when_one_above_ends(shop, log_in, take, ends):
    shop.task_holds(ends)
    take([f"m:{number}" for number in range(10, 50)])
    page = log_in()
    watched = row(page, "m:24")
    watched.evaluate("row => row.scrollIntoView({block: 'center'})")
    watched.hover()
    before = watched.bounding_box()["y"]
    shop.end(ends)
    soon(page, lambda: not row(page, ends).count())
    assert watched.bounding_box()["y"] == pytest.approx(before, abs=1)


@pytest.mark.parametrize("reason", ["logged out", "does not answer"])
def test_a_stale_page_says_why_and_since_when_and_cannot_act(shop, log_in, take, reason):
    take([f"m:{number}" for number in range(10, 50)])
    page = log_in()
    tick(page, "m:49")
    if reason == "logged out":
        page.context.clear_cookies()
    else:
        page.context.set_offline(True)
    notice = page.locator("#dlock-stale")
    soon(page, notice.is_visible)
    expect(notice).to_be_in_viewport(ratio=1)
    expect(notice).to_have_text(re.compile(rf"as they were at \d+:\d\d:\d\d.*{reason}"))
    expect(page.get_by_role("button", name="Revoke…")).to_be_disabled()


def test_between_two_holders_a_page_shows_the_queue_and_its_heading_follows(shop, log_in):
    shop.view_holds("turns")
    page = log_in()
    follow(page, "turns")
    its_page = page.url
    shop.end("turns")
    page.goto(its_page.split("?")[0])
    expect(page.locator("#dlock-title")).to_have_text("Not held")
    shop.task_holds("turns")
    soon(page, lambda: page.inner_text("#dlock-title") == page.title()[:5] == "turns")
    shop.end("turns")

    # A waiter whose turn has come, and who has not asked again yet.
    backend, waiter = (
        get_backend("default"),
        Bid("turns", new_token(), 30, describe("task", "next")),
    )
    waiter.queue_for = 10 * WAITER_TTL
    with distributed_lock("turns"):
        backend.acquire(waiter)
    page.goto(its_page)
    expect(page.locator("#dlock-title")).to_have_text("turns")
    expect(page.locator("#dlock-queue")).to_contain_text("next")
    backend.release(waiter)


@pytest.mark.parametrize("name", ["x" * 2000, "report:" + "0123456789abcdef" * 4], ids=len)
def test_a_long_name_is_shortened_and_wrapped_on_a_phone(shop, log_in, name):
    shop.task_holds(name)
    page = log_in(width=375)
    assert page.locator("#result_list tbody tr").bounding_box()["height"] < 300
    assert fits(page)
    with page.expect_navigation():
        page.click(".field-lock a")
    assert fits(page)
    expect(page.locator("#content-main")).to_contain_text(name)
    press(page, "Revoke…")
    assert fits(page)


def test_odd_names_are_distinct_readable_and_found(shop, log_in):
    family, japanese, persian = (
        "👨\u200d👩\u200d👧",
        "山田\u3000太郎",
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
    )
    shown = {"job": "job", "  job": "␣␣job", family: family, japanese: japanese, persian: persian}
    for name in shown:
        shop.view_holds(name)
    page = log_in()
    assert set(search(page, "")) == set(shown.values())
    for name in (family, japanese, persian, "␣␣job"):
        assert search(page, name) == [name]


def test_a_double_click_confirms_once_and_a_second_revoke_says_that_it_is_one(shop, log_in):
    shop.view_holds("job")
    page, posts = log_in(), []
    for said in ("Revoked 1 lock.", "Already revoked: “job”"):
        tick(page, "job")
        press(page, "Revoke…")
        page.on("request", lambda request: request.method == "POST" and posts.append(request))
        posts.clear()
        with page.expect_navigation():
            page.get_by_role("button", name="Revoke", exact=True).dblclick()
        assert [text[: len(said)] for text in messages(page)] == [said]
        assert len(set(posts)) == 1


def test_a_confirmation_while_the_store_is_down_says_so(shop, log_in):
    shop.task_holds("job")
    page = log_in()
    tick(page, "job")
    press(page, "Force release…")
    shop.link.cut()
    press(page, "Force release")
    assert messages(page) == ["Left alone, as the store cannot be read: “job”"]
    assert len(held_locks()) == 1


def test_a_login_in_another_tab_does_not_stop_an_action(shop, log_in):
    shop.view_holds("job")
    page = log_in()
    tick(page, "job")
    for button in ("Revoke…", "Revoke"):
        page.context.clear_cookies(name="sessionid")
        log_in(context=page.context).close()
        soon(page, page.get_by_role("button", name=button, exact=True).is_enabled)
        press(page, button)
    assert messages(page)[0].startswith("Revoked 1 lock.")


@pytest.mark.parametrize("width", [768, 1024, 1280])
def test_times_and_waiters_are_in_sight(shop, log_in, width):
    shop.task_holds("sync:account:1234567")
    page = log_in(width=width)
    table = page.locator("#dlock-locks").bounding_box()
    for column in ("held_for", "time_left", "waiters"):
        cell = page.locator(f".field-{column}").bounding_box()
        assert cell["x"] + cell["width"] <= min(table["x"] + table["width"], width) + 1


def test_a_waiters_process_id_finds_the_lock_that_it_waits_for(shop, log_in):
    shop.view_holds("other")
    shop.task_holds("wanted")
    waiter = in_thread(lambda: distributed_lock("wanted", wait=60).acquire().release())
    until_waiting("wanted", 1)
    assert search(log_in(), f":{os.getpid()}") == ["wanted"]
    shop.end("wanted")
    waiter.result(30)


def test_a_page_with_one_holder_acts_directly_and_warns_of_a_command(shop, log_in, stack):
    command = [
        sys.executable,
        "-m",
        "django",
        "dlock",
        "run",
        "--ttl=3",
        "cron",
        "--",
        "sleep",
        "60",
    ]
    process = stack.enter_context(
        subprocess.Popen(command, env=os.environ | children.environment())
    )
    stack.callback(process.terminate)
    lab.wait_until(lambda: held_locks("default", "cron"), "the command to have its lock")
    page = log_in()
    follow(page, "cron")
    its_page = page.url
    press(page, "Revoke…")
    expect(page.locator(".errornote")).to_contain_text("is killed when it loses its lock: sleep")
    press(page, "Revoke")
    assert (page.url, messages(page)[0][:15]) == (its_page.split("?")[0], "Revoked 1 lock.")
    assert process.wait(30)


def test_parked_tasks_are_discarded_after_a_confirmation(shop, log_in):
    shop.view_holds("line")
    result = jobs.locked.delay("line")
    until_parked("line")
    page = log_in()
    follow(page, "Discard…")
    assert parked_behind("line") == 1
    press(page, "Discard")
    assert messages(page) == ["Discarded 1 parked task."]
    lab.wait_until(lambda: result.state == "REVOKED", "the result")


def test_every_page_works_under_unfold(shop, log_in):
    shop.task_holds("job")
    with shop.server(INSTALLED_APPS=["unfold", *settings.INSTALLED_APPS]) as web:
        page = log_in(web=web)
        follow(page, "job")
        press(page, "Revoke…")
        press(page, "Revoke")
        expect(page.locator("#dlock-history")).to_contain_text("By operator (admin)")
        follow(page, "More of its incidents")
        expect(page.locator("#dlock-chart rect").first).to_be_visible()
