"""The pytest plugin. It imports torch only for a test that asks for its fixture."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from preheat.testing.sandbox import Sandbox


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "preheat(**settings): the arguments of this test's preheat_sandbox")


@pytest.fixture
def preheat_sandbox(request: pytest.FixtureRequest) -> Iterator[Sandbox]:
    """A preheat.testing.Sandbox that is in force for the whole test."""
    from preheat.testing.sandbox import Sandbox

    outermost_first = reversed(list(request.node.iter_markers("preheat")))
    with Sandbox(**{name: value for mark in outermost_first for name, value in mark.kwargs.items()}) as sandbox:
        yield sandbox


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    sandbox = (getattr(item, "funcargs", None) or {}).get("preheat_sandbox")
    if sandbox is not None and report.failed and report.when == "call":
        report.sections.append(("preheat sandbox", sandbox.report()))
    return report
