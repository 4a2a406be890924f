import pytest
from django.test import Client

from tests.admin.support import staff


@pytest.fixture
def operator(sqlite):
    """A client that is logged in with both permissions."""
    client = Client()
    client.force_login(staff("operator", "view_lock", "release_lock"))
    return client
