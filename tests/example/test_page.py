"""The shop's page in Chromium."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import lab
from example_project.sale.worker import CeleryWorker
from lab.web import REPOSITORY
from tests.support.browser import chromium
from tests.support.marks import as_if_long_in_use

SET_UP = """
from django.contrib.auth.models import User
from django.core.management import call_command
call_command("migrate")
User.objects.create_superuser("keeper", password="keeper")
"""
#: The lock shows only while the rush lasts, and a look now and then could miss it.
RECORD_LOCKS = """() => {
    const locks = document.getElementById("locks");
    window.shownLocks = [];
    const record = () => shownLocks.push(locks.textContent);
    new MutationObserver(record).observe(locks, {childList: true});
}"""
EXACT = "20 orders for 20 padlocks: none oversold."


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with ExitStack() as stack, pytest.MonkeyPatch.context() as monkeypatch:
        redis = stack.enter_context(lab.Redis())
        as_if_long_in_use(redis.client())
        env = {"SHOP_HOME": str(tmp_path_factory.mktemp("shop")), "SHOP_LOCKS": redis.url(0)}
        for name, value in env.items():
            monkeypatch.setenv(name, value)

        def run(script):
            manage = [sys.executable, REPOSITORY / "example_project/manage.py"]
            subprocess.run(
                [*manage, "shell", "--command", script], env=os.environ | env, check=True
            )

        run(SET_UP)
        web = lab.WebServer("example_project.wsgi:application", workers=1, threads=8)
        yield SimpleNamespace(
            web=stack.enter_context(web),
            worker=stack.enter_context(CeleryWorker(processes=1)),
            browser=stack.enter_context(chromium()),
            redis=redis,
            run=run,
        )


@pytest.fixture
def page(shop):
    script_errors = []
    with shop.browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", script_errors.append)
        page.goto(shop.web.url("/"))
        page.click("#start-over")
        shows(page, "#message", "The shelf is full again.")
        yield page
    assert script_errors == []


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, timeout=30_000)


def counts(page, figure, number):
    expect(page.locator(f"#shelf [data-figure={figure}]")).to_have_text(str(number), timeout=30_000)


def test_each_rush_has_its_own_shelf_and_its_result_stays_beside_the_others(page):
    page.click("#unlocked button")
    shows(page, "#unlocked .verdict", re.compile(r"for 20 padlocks: [1-9]\d* oversold\. Buyers"))
    unlocked = page.inner_text("#unlocked")
    page.click("#restock")
    page.evaluate(RECORD_LOCKS)
    page.click("#locked button")
    shows(page, "#locked .verdict", f"{EXACT} Buyers took turns, and 20 buyers found it sold out.")
    assert page.inner_text("#unlocked") == unlocked
    assert any(re.search(r"stock:\d+\s*process \d+", text) for text in page.evaluate("shownLocks"))
    counts(page, "stock", 30)
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        left, right = (page.locator(card).bounding_box() for card in ("#unlocked", "#locked"))
        assert (left["y"], right["x"] + right["width"] <= width) == (right["y"], True)


def test_a_rush_has_one_mode(page):
    sent = []
    page.on("request", lambda request: sent.append(request.url.split("/")[-2]))
    page.click("#locked button")
    expect(page.locator("#unlocked button")).to_be_disabled()
    page.click("#unlocked button", force=True)
    shows(page, "#locked .verdict", EXACT)
    assert (sent.count("checkout"), sent.count("unlocked")) == (40, 0)


@pytest.mark.parametrize(("button", "stock"), [("#buy", 19), ("#restock", 30)])
def test_a_double_click_is_one_action(page, button, stock):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.hover(button)
    for count in (1, 2):  # The first is over before the second, as on a quick server.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        counts(page, "stock", stock)
        expect(page.locator(button)).to_be_enabled()
    assert len(posts) == 1


def test_the_buttons_work_after_a_login_to_the_admin(page, shop):
    admin = page.context.new_page()
    admin.goto(shop.web.url("/admin/"))
    admin.fill("#id_username", "keeper")
    admin.fill("#id_password", "keeper")
    with admin.expect_navigation():
        admin.keyboard.press("Enter")
    page.click("#buy")
    shows(page, "#message", "Thank you.")


def test_a_rush_with_a_failed_request_ends_with_a_summary(page):
    page.route("**/checkout/", lambda route: route.fulfill(status=500), times=1)
    page.click("#locked button")
    shows(page, "#locked .verdict", "1 request failed: The shop answered 500.")
    shows(page, "#locked .verdict", f"{EXACT} Buyers took turns, and 19 buyers")


def test_old_messages_clear(page):
    page.context.set_offline(True)
    shows(page, "#trouble", "cannot be reached")
    page.context.set_offline(False)
    expect(page.locator("#trouble")).to_be_hidden(timeout=30_000)
    page.clock.install()
    page.click("#restock")
    shows(page, "#message", "The delivery has arrived.")
    page.clock.fast_forward(7000)
    expect(page.locator("#message")).to_be_empty()


def test_a_product_that_is_renamed_and_named_back_is_still_the_one(page, shop):
    page.click("#buy")
    counts(page, "stock", 19)
    for name in ("Steel padlock", "Brass padlock"):
        shop.run(f"Product.objects.filter(slug='padlock').update(name={name!r})")
        page.reload()
        shows(page, "#shelf h2", name)
        counts(page, "stock", 19)


def test_without_redis_the_page_shows_the_stock_and_says_why_it_cannot_sell(page, shop):
    shop.redis.kill()
    page.reload()
    counts(page, "stock", 20)
    shows(page, "#trouble", "The lock store is not answering.")
    page.click("#buy")
    shows(page, "#message", "nothing was done")
    shop.redis.start()
    expect(page.locator("#trouble")).to_be_hidden(timeout=30_000)
