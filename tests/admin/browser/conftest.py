"""A web server, a Celery worker and Chromium, with the locks on Redis and on PostgreSQL."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
from django.conf import settings
from django.contrib.auth.models import User
from django.db import connections

import lab
from django_dlock import held_locks
from tests.admin.support import LIST, staff
from tests.integrations.tasks import jobs, journal
from tests.integrations.tasks.app import SETTINGS_VARIABLE, app
from tests.integrations.tasks.workers import Worker, site
from tests.support import children
from tests.support.browser import chromium
from tests.support.stores import MAIN, make_store


class Site:
    """The web server reaches its lock store through `link`."""

    def __init__(self, stack, servers, kind):
        store = stack.enter_context(site(servers, kind))
        self.link = stack.enter_context(lab.Proxy(store.server.port))
        proxied = make_store(kind, servers, self.link.port)
        self._settings = {
            "DLOCK": proxied.dlock,
            "DATABASES": {**connections.settings, **proxied.databases},
            "ROOT_URLCONF": "tests.admin.browser.urls",
            "MIDDLEWARE": [*settings.MIDDLEWARE, "django.middleware.csrf.CsrfViewMiddleware"],
        }
        self.web = stack.enter_context(self.server())
        stack.enter_context(Worker("threads"))
        self.held = {}
        User.objects.all().delete()
        staff("operator", "view_lock", "release_lock")
        staff("outsider")

    def server(self, **more):
        env = children.environment(**self._settings, **more)
        env[SETTINGS_VARIABLE] = json.dumps({"journal_url": app.conf.journal_url})
        return lab.WebServer(
            "django.core.wsgi:get_wsgi_application()", workers=1, threads=12, env=env
        )

    def ask_for(self, name):
        """Send a request that takes the lock."""
        connection = HTTPConnection(self.web.host, self.web.port)
        connection.request("GET", f"/hold/?{urlencode({'name': name})}")
        self.held.setdefault(name, []).append(closing(connection))

    def view_holds(self, name):
        self.ask_for(name)
        lab.wait_until(lambda: held_locks("default", name), "the view to have its lock")

    def task_holds(self, name):
        jobs.locked.delay(name, pause=True)
        self.held.setdefault(name, []).append(ExitStack())
        lab.wait_until(lambda: held_locks("default", name), "the task to have its lock")

    def end(self, name):
        for request in self.held.pop(name):
            with request:
                journal.let_through(name)
        lab.wait_until(lambda: not held_locks("default", name), "the lock to be free")


@pytest.fixture(scope="module")
def browser(_site):
    """Inside the site's life, since Django refuses SQL beside Playwright's event loop."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=MAIN)
def _site(request, servers):
    with ExitStack() as stack:
        yield Site(stack, servers, request.param)


@pytest.fixture
def shop(_site):
    yield _site
    _site.link.heal()
    for name in list(_site.held):
        _site.end(name)


@pytest.fixture
def log_in(browser, shop, stack):
    """The page runs under a strict content security policy, and with a clock that we can wind."""
    complaints = []

    def with_policy(route):
        response = route.fetch()
        policy = {"Content-Security-Policy": "default-src 'self'"}
        route.fulfill(response=response, headers={**response.headers, **policy})

    def log_in(user="operator", width=1440, context=None, web=shop.web):
        viewport = {"width": width, "height": 700}
        context = context or stack.enter_context(browser.new_context(viewport=viewport))
        page = context.new_page()
        page.clock.install()
        page.goto(web.url(f"/admin/login/?next={LIST}"))
        page.fill("#id_username", user)
        page.fill("#id_password", user)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        if web is shop.web:
            page.on("pageerror", complaints.append)
            page.on("console", lambda line: "Policy" in line.text and complaints.append(line.text))
            page.route(f"**{LIST}", with_policy, times=1)
            page.reload()
        return page

    yield log_in
    assert complaints == []
