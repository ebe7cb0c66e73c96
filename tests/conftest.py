import compileall
import contextlib
import functools
import os
import random

import pytest
from support import ForkServer, Project

import preheat

pytest_plugins = ["support.servers", "support.other_servers"]


def pytest_addoption(parser):
    parser.addoption("--sample", type=float, default=1.0, help="run this share of the cases in the tables of programs")
    parser.addoption("--sample-seed", default="0", help="chooses the cases for --sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "table: runs once for each case in a table of programs; see --sample")


def pytest_collection_modifyitems(config, items):
    share, seed = config.getoption("sample"), config.getoption("sample_seed")

    def is_chosen(item):
        # Each case draws for itself, so that a new one does not change which others run.
        return not item.get_closest_marker("table") or random.Random(f"{seed} {item.name}").random() < share

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


def pytest_sessionstart():
    # The programs write no bytecode, so each of a thousand runs would compile preheat's source again.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        compileall.compile_dir(preheat.__path__[0], quiet=2)


@pytest.fixture(scope="session")
def torch_cache(tmp_path_factory):
    """Shared by all tests and workers, as on a developer's machine: torch's own caches get every chance to be stale."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "torch-cache"


@pytest.fixture(scope="session")
def fork_server(torch_cache):
    """Gives a function that returns the server with or without Dynamo. Each starts when it is first asked for."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda dynamo: stack.enter_context(contextlib.closing(ForkServer(torch_cache, dynamo))))


@pytest.fixture
def project(tmp_path, torch_cache, fork_server):
    return Project(tmp_path, torch_cache, fork_server)
