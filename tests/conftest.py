import functools
import os

import pytest
from support import ForkServer, Project

pytest_plugins = ["support.servers"]


@pytest.fixture(scope="session")
def torch_cache(tmp_path_factory):
    """Shared by all tests and workers, as on a developer's machine: torch's own caches get every chance to be stale."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "torch-cache"


@pytest.fixture(scope="session")
def fork_server(torch_cache):
    start = functools.cache(lambda: ForkServer(torch_cache))
    yield start
    if start.cache_info().currsize:
        start().close()


@pytest.fixture
def project(tmp_path, torch_cache, fork_server):
    return Project(tmp_path, torch_cache, fork_server)
