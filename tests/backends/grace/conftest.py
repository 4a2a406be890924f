import pytest


@pytest.fixture
def site(kind, stack, use):
    """For a test that has a class from sites.py as its parameter `kind`."""
    return kind(stack, use)
