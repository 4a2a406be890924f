import gc
from types import ModuleType

import pytest
from django.urls import path

pytest.register_assert_rewrite("tests.views.sale")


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
def no_collector():
    """So that a lock which a reference cycle keeps stays kept."""
    gc.disable()
    yield
    gc.enable()
