import pytest

from tests.support.history import forget_incidents


@pytest.fixture(autouse=True)
def _no_incidents(sqlite):
    forget_incidents()
