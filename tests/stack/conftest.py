import uuid

import pytest

from tests.stack.project import Project


@pytest.fixture
def new_database(servers):
    return servers.postgres.database(f"site_{uuid.uuid4().hex}")


@pytest.fixture
def make_project(tmp_path, stack):
    return lambda site, *pages, **settings: Project(tmp_path, stack, site, pages, **settings)
