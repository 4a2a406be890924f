"""The admin in Chromium, against the example project, with holders in other processes."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import lab
from lab.web import REPOSITORY
from tests.admin.support import LIST
from tests.support.browser import chromium

MANAGE = [sys.executable, REPOSITORY / "example_project" / "manage.py"]
SET_UP = """
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
call_command("migrate")
User.objects.create_user("outsider", password="outsider", is_staff=True)
user = User.objects.create_user("operator", password="operator", is_staff=True)
user.user_permissions.set(Permission.objects.filter(codename__in=["view_lock", "release_lock"]))
"""
#: Takes each name that it reads, and says when it has it and when it is told that it is lost.
HOLDER = """
import sys
from django_dlock import distributed_lock, signals
leases = {}
def tell(name, **details):
    print("lost", name, flush=True)
    leases[name].release()
signals.lock_lost.connect(tell)
for name in map(str.strip, sys.stdin):
    leases[name] = distributed_lock(name, ttl=3, on_lost="log").acquire()
    print("holding", name, flush=True)
"""
PATIENCE = 30_000


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Shop(ExitStack):
    """The example's web server, and a process that holds its locks."""

    def open(self, env):
        self.web = self.enter_context(
            lab.WebServer("example_project.wsgi:application", workers=1, threads=4, env=env)
        )
        self.holder = subprocess.Popen(
            [*MANAGE, "shell", "--verbosity=0", "--command", HOLDER],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(self.holder)

    def hold(self, name):
        print(name, file=self.holder.stdin, flush=True)
        assert self.holder.stdout.readline() == f"holding {name}\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    env = {"SHOP_HOME": str(tmp_path_factory.mktemp("shop")), "SHOP_DATABASE": "sqlite"}
    subprocess.run([*MANAGE, "shell", "--command", SET_UP], env={**os.environ, **env}, check=True)
    return env


@pytest.fixture(scope="module", params=["database", "redis"])
def shop(request, home, servers):
    with Shop() as shop:
        locks = servers.redis.url(5) if request.param == "redis" else "database"
        shop.open({**home, "SHOP_LOCKS": locks})
        yield shop


@pytest.fixture
def log_in(browser, shop, stack):
    """The page runs under a strict content security policy, and with a clock that we can wind."""
    complaints = []

    def with_policy(route):
        response = route.fetch()
        policy = {"Content-Security-Policy": "default-src 'self'"}
        route.fulfill(response=response, headers={**response.headers, **policy})

    def log_in(user, **options):
        context = browser.new_context(**options)
        stack.callback(context.close)
        page = context.new_page()
        page.clock.install()
        page.goto(shop.web.url(LIST))
        page.fill("#id_username", user)
        page.fill("#id_password", user)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: "Policy" in line.text and complaints.append(line.text))
        page.route(f"**{LIST}", with_policy, times=1)
        page.reload()
        return page

    yield log_in
    assert complaints == []


def soon(page, condition):
    """Wind the page's clock until the condition holds."""
    lab.wait_until(lambda: page.clock.fast_forward(1000) or condition(), "the page to refresh", 30)


def test_an_operator_sees_a_lock_appear_and_revokes_it_and_the_holder_is_told(shop, log_in):
    page = log_in("operator")
    shop.hold("bystander")
    shop.hold("invoice:7")
    row = page.locator("#result_list tr", has_text="invoice:7")
    expect(row).to_contain_text(f":{shop.holder.pid}", timeout=PATIENCE)

    page.fill("#searchbar", "invoice")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    expect(page.get_by_role("button", name="Revoke…")).to_be_disabled()
    row.get_by_role("checkbox").press("Space")
    page.get_by_role("button", name="Revoke…").press("Enter")
    page.get_by_role("button", name="Revoke", exact=True).press("Enter")

    expect(page.locator(".messagelist")).to_contain_text("Revoked 1 lock.", timeout=PATIENCE)
    assert shop.holder.stdout.readline() == "lost invoice:7\n"
    soon(page, page.get_by_text("No held lock matches").is_visible)


def test_a_refresh_keeps_the_selection_the_focus_and_a_half_typed_search(shop, log_in):
    shop.hold("m:chosen")
    page = log_in("operator", viewport={"width": 375, "height": 800})
    page.fill("#searchbar", "half")
    box = page.locator("tr", has_text="m:chosen").get_by_role("checkbox")
    box.check()
    shop.hold("a:newcomer")
    soon(page, page.get_by_role("link", name="a:newcomer").is_visible)
    expect(box).to_be_checked()
    expect(box).to_be_focused()
    expect(page.locator("#dlock-selected")).to_have_text("1 selected")
    expect(page.locator("#searchbar")).to_have_value("half")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    page.check("#action-toggle")
    expect(page.locator(".action-select:not(:checked)")).to_have_count(0)

    page.context.clear_cookies()
    soon(page, page.get_by_text("Out of date").is_visible)
    expect(box).to_be_checked()


def test_staff_without_the_permissions_can_neither_see_nor_act(shop, log_in):
    shop.hold("secret")
    operator, outsider = log_in("operator"), log_in("outsider")
    expect(outsider.locator("body")).to_have_text("403 Forbidden")
    row = operator.locator("tr", has_text="secret")
    [token] = [each["value"] for each in outsider.context.cookies() if each["name"] == "csrftoken"]
    chosen = row.get_by_role("checkbox").get_attribute("value")
    form = {"_selected_action": chosen, "post": "yes", "csrfmiddlewaretoken": token}
    refusal = outsider.request.post(shop.web.url(f"{LIST}release/"), form=form)
    assert (refusal.status, "CSRF" in refusal.text()) == (403, False)
    operator.reload()
    expect(row).to_have_count(1)
