import gc
from types import ModuleType

import pytest
from django.contrib.auth.models import User
from django.urls import path

from tests.app.models import Wallet

pytest.register_assert_rewrite("tests.integrations.views.sale")


@pytest.fixture
def route(memory_store, settings):
    """Make a view the project's only one, at /<int:pk>."""

    def route(view, *patterns):
        urls = ModuleType("urls")
        urls.urlpatterns = [path("<int:pk>", view), *patterns]
        settings.ROOT_URLCONF = urls
        return view

    return route


@pytest.fixture
def user(use_database, client):
    """Signed in, on the `client`."""
    use_database("postgres")
    user = User.objects.create_user("buyer", password="secret", last_name="0")
    Wallet.objects.create(user=user)
    client.force_login(user)
    return user


@pytest.fixture
def no_collector():
    """So that a lock which a reference cycle keeps stays kept."""
    gc.disable()
    yield
    gc.enable()
