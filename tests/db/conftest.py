import pytest


@pytest.fixture(autouse=True)
def _empty_store(memory_store):
    """A test that asks for another store gets that one instead."""
