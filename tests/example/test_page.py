import re

import pytest
from playwright.sync_api import expect

import lab
from example_project.sale.worker import CeleryWorker
from tests.support.browser import chromium

SET_UP = """
from django.core.management import call_command
from example_project.shop.models import Product
from example_project.shop.views import SHELF
call_command("migrate")
Product.objects.create(**{**SHELF, "supplied": 12, "stock": 12})
"""
#: The lock shows only while the rush lasts, and a look now and then could miss it.
RECORD_LOCKS = """() => {
    const locks = document.getElementById("locks");
    window.shownLocks = [];
    const record = () => shownLocks.push(locks.textContent);
    new MutationObserver(record).observe(locks, {childList: true});
}"""


@pytest.fixture
def page():
    with chromium() as browser:
        yield browser.new_page()


def test_a_visitor_buys_and_sees_what_the_lock_is_for(page, manage, start):
    manage("shell", "--command", SET_UP)
    server = start(lab.WebServer, "example_project.wsgi:application", workers=1, threads=8)
    start(CeleryWorker, processes=1)
    script_errors = []
    page.on("pageerror", script_errors.append)
    page.goto(server.url("/"))

    def shows(selector, text):
        expect(page.locator(selector)).to_have_text(text, timeout=30_000)

    page.click("text=Buy one")
    shows("#stock", "11")

    page.evaluate(RECORD_LOCKS)
    page.click("text=Start a rush")
    shows("#message", "The rush is over: 12 orders for 12 units, none oversold.")
    assert any(re.search(r"stock:1\s*process \d+", text) for text in page.evaluate("shownLocks"))

    page.click("text=Restock 10")
    shows("#stock", "10")

    page.uncheck("#locked")
    page.click("text=Start a rush")
    shows("#message", re.compile(r"for 22 units, [1-9]\d* oversold"))

    page.click("text=Start over")
    shows("#sold", "0")
    assert script_errors == []
