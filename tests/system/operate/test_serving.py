"""The example service, for real on loopback: with workers of its own, and with a builder elsewhere."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import finish

EXAMPLE = Path(__file__).parents[3] / "examples" / "serving"


@pytest.fixture
def example(project):
    for name in ("fastapi", "uvicorn", "prometheus_client"):
        pytest.importorskip(name)
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    return project


class Service:
    def __init__(self, address):
        self.address = address

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=300)) as client:
            client.request("GET", path)
            reply = client.getresponse()
            assert reply.status == 200
            return reply.read().decode()

    def count(self, label):
        return float(re.search(rf'{{\w+="{label}"}} (\S+)', self.get("/metrics/"))[1])

    def embed(self, text):
        """Returns the answer, and whether compiled code gave it."""
        before = self.count("compiled")
        return json.loads(self.get(f"/embed?text={text}")), self.count("compiled") > before

    def until_compiled(self, text):
        give_up = time.monotonic() + 300
        while not (reply := self.embed(text))[1]:
            assert time.monotonic() < give_up
            time.sleep(0.2)
        return reply[0]


@contextlib.contextmanager
def serving(project, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "--no-access-log", "--fd", str(listener.fileno()), "app:app"],
            cwd=project.folder,
            env=project.environment(**options),
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        service = Service(listener.getsockname())
    try:
        yield service
    finally:
        server.terminate()
        assert "Traceback" not in finish(server).stderr


def test_service_answers_at_once_and_ends_up_compiled(example):
    with serving(example, on_miss="background") as service:
        answer, is_compiled = service.embed("hello")
        assert not is_compiled and len(answer) == 8
        assert service.until_compiled("hello") == pytest.approx(answer, abs=1e-5)
        assert service.embed("a-length-never-seen")[1]
        assert (service.get("/ready"), service.get("/healthy")) == ("", "true")
        assert service.count("direct_hit") >= 1 and service.count("compile") == 0


def test_builder_mends_the_miss_of_a_server_that_has_no_compiler(example, empty_remote):
    remote = empty_remote("redis")
    builder = example.start("build", "--watch", "build.py", **remote)
    try:
        assert any("watching the remote store" in line for line in builder.stderr)
        options = {"compiler": False, "on_miss": "eager", "dir": example.root / "server"}
        with serving(example, **options, **remote) as service:
            assert service.embed("ten-letter")[1]
            answer, is_compiled = service.embed("hello")
            assert not is_compiled
            assert service.until_compiled("hello") == pytest.approx(answer, abs=1e-5)
            assert service.count("direct_hit") == 2 and service.count("graph_hit") == 0
        # A CUDA build of torch says so when it finds no GPU.
        own = (line for line in builder.stderr if "No CUDA runtime" not in line)
        said = [next(own) for _ in range(4)]
        assert "building 1 missed call" in said[0] and "ids=[5]: compiled" in said[2] and "watching again" in said[3]
    finally:
        builder.terminate()
        assert finish(builder).status == -signal.SIGTERM
