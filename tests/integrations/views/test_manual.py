"""The samples in docs/views.md and docs/transactions.md do what those pages say."""

import pytest
from django.urls import path

from tests.app.models import Account
from tests.integrations.views.support import busy, held
from tests.support.docs import run_samples


def test_the_samples_about_transactions_run(sqlite, memory_store):
    Account.objects.create(pk=1, balance=100)
    run_samples("docs/transactions.md", Account=Account)
    assert (Account.objects.get().balance, held()) == (80, [])


@pytest.mark.parametrize(
    ("url", "name", "when_busy"),
    [
        ("/checkout/7", "stock:7", 409),
        ("/cart", "cart:None", 429),
        ("/Pay/7", "invoice:7", 409),
        ("/Refund/7", "invoice:7", 409),
        ("/Void/7", "invoice:7", 409),
        ("/reserve", "reservations:None", 409),
        ("/ship/7", "order:7", 409),
        ("/7", "export:7", 409),
    ],
)
def test_the_sample_views_take_their_locks(route, client, settings, url, name, when_busy):
    settings.DLOCK = {"default": {**settings.DLOCK["default"], "WAIT": 0}}
    views = run_samples("docs/views.md")
    route(
        views["export"],
        path("checkout/<int:product_id>", views["checkout"]),
        path("ship/<int:pk>", views["Orders"].as_view({"post": "ship"})),
        *(path(each, views[each]) for each in ("cart", "reserve")),
        *(path(f"{each}/<int:pk>", views[each].as_view()) for each in ("Pay", "Refund", "Void")),
    )
    response = client.post(url, {"product": 7})
    assert response.status_code in (200, 201)
    assert response.getvalue()
    with busy(name):
        assert client.post(url, {"product": 7}).status_code == when_busy
