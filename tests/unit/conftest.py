"""The quick tier. A test here may trace with Dynamo, but builds no kernel and starts no program or server."""

import pytest


def _refused(name):
    @pytest.fixture(name=name, scope="session")
    def fixture():
        pytest.fail(f"a test that needs `{name}` belongs in tests/system")

    return fixture


fork_server, redis_url, s3 = map(_refused, ("fork_server", "redis_url", "s3"))


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
