"""With LockMiddleware, a refusal in a project's own admin is a message on the page."""

from types import ModuleType

import pytest
from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import path

from django_dlock import distributed_lock
from django_dlock.testing import held_by_other
from tests.app.models import Event

EVENTS = "/admin/app/event/"
MESSAGE = "This is being worked on."
lock = distributed_lock("events", wait=0)


class EventAdmin(admin.ModelAdmin):
    actions = ("rename",)

    def rename(self, request, queryset):
        with lock:
            queryset.update(label="renamed")

    def save_model(self, request, obj, form, change):
        obj.save()
        with lock:
            pass

    def change_view(self, request, *args, **kwargs):
        request.visits = getattr(request, "visits", 0) + 1
        if "_refund" in request.POST:
            lock(print)()
        return super().change_view(request, *args, **kwargs, extra_context={"title": "Our title"})

    @lock
    def history_view(self, request, object_id):
        return super().history_view(request, object_id)


@pytest.fixture
def event(sqlite, memory_store, settings, client):
    site = admin.AdminSite()
    site.register(Event, EventAdmin)
    settings.ROOT_URLCONF = urls = ModuleType("urls")
    urls.urlpatterns = [path("admin/", site.urls)]
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django_dlock.middleware.LockMiddleware"]
    client.force_login(User.objects.create_superuser("boss"))
    with held_by_other("events"):
        yield Event.objects.create(label="old")


def labels():
    return [event.label for event in Event.objects.all()]


@pytest.mark.parametrize(
    ("referer", "back"),
    [
        (f"http://testserver{EVENTS}?o=1",) * 2,
        ("http://elsewhere.test/", "/admin/"),
        ("", "/admin/"),
    ],
)
def test_a_busy_action_leads_back_with_a_message(event, client, referer, back):
    chosen = {"action": "rename", "_selected_action": event.pk}
    page = client.post(EVENTS, chosen, headers={"Referer": referer}, follow=True)
    assert page.redirect_chain == [(back, 302)]
    assert (MESSAGE in page.text, labels()) == (True, ["old"])


@pytest.mark.parametrize("url", ["add/", "{}/change/"])
def test_a_busy_save_keeps_what_was_typed(event, client, url):
    page = client.post(EVENTS + url.format(event.pk), {"label": "typed with care"})
    assert (page.status_code, MESSAGE in page.text, labels()) == (200, True, ["old"])
    assert 'value="typed with care"' in page.text


@pytest.mark.parametrize("button", ["_save", "_refund"])
def test_the_projects_own_view_runs_once(event, client, button):
    answer = client.post(f"{EVENTS}{event.pk}/change/", {"label": "new", button: ""})
    assert answer.wsgi_request.visits == 1
    assert "Our title" in answer.text if button == "_save" else answer.status_code == 302


def test_a_busy_page_does_not_lead_back_to_itself(event, client):
    url = f"http://testserver{EVENTS}{event.pk}/history/"
    assert client.get(url, headers={"Referer": url}).status_code == 409


def test_a_script_gets_the_status(event, client):
    chosen = {"action": "rename", "_selected_action": event.pk}
    assert client.post(EVENTS, chosen, headers={"Sec-Fetch-Dest": "empty"}).status_code == 409
