"""What a browser sees when a view cannot have its lock."""

import pytest
from django.http import HttpResponse
from django.test.testcases import LiveServerThread

from django_dlock import distributed_lock
from django_dlock.testing import held_by_other
from tests.support.browser import chromium

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}


@pytest.fixture(autouse=True)
def _view(route):
    form = '<form method="post"><button>Buy</button></form>'
    route(distributed_lock("secret", wait=0)(lambda request, pk: HttpResponse(form)))


@pytest.mark.parametrize("accept", ["*/*", "application/json", "text/plain", "nonsense", ""])
def test_other_clients_get_plain_text(client, accept):
    with held_by_other("secret"):
        response = client.get("/7", headers={"Accept": accept})
    assert response["Content-Type"] == "text/plain; charset=utf-8"
    assert "Accept" in response["Vary"]


def test_a_dead_store_has_its_own_page(client, aliases, dead_alias):
    aliases(default=dead_alias)
    response = client.get("/7", headers=BROWSER)
    assert (response.status_code, "<h1>Briefly unavailable" in response.text) == (503, True)
    assert "secret" not in response.text


def test_a_project_can_replace_the_page(client, settings, tmp_path):
    (tmp_path / "django_dlock").mkdir()
    (tmp_path / "django_dlock/busy.html").write_text("{{ request.path }} {{ safe_to_repeat }}")
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    with held_by_other("secret"):
        response = client.post("/7", headers=BROWSER)
    assert (response.status_code, response.text) == (409, "/7 False")


def test_a_project_needs_no_templates(client, settings):
    settings.TEMPLATES = []
    with held_by_other("secret"):
        assert "<h1>Busy right now" in client.get("/7", headers=BROWSER).text


def test_a_browser_is_invited_to_repeat_a_get_but_not_a_post(stack):
    server = LiveServerThread("127.0.0.1", lambda handler: handler)
    server.start()
    server.is_ready.wait()
    stack.callback(server.terminate)
    tab = stack.enter_context(chromium()).new_page(viewport={"width": 360, "height": 640})
    with held_by_other("secret"):
        assert tab.goto(f"http://127.0.0.1:{server.port}/7?size=9").status == 409
    tab.get_by_role("link", name="Try again").click()
    assert tab.url.endswith("/7?size=9")
    with held_by_other("secret"):
        tab.get_by_role("button", name="Buy").click()
        assert "do not reload" in tab.inner_text("main")
    assert "again" not in tab.inner_text("main")
    assert [link.get_attribute("href") for link in tab.get_by_role("link").all()] == ["/"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
