"""Real servers on loopback, for benchmarks and tests. Each comes as the variables that point preheat at it."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence

HOST = "127.0.0.1"
BUCKET = "cache"
_START_SECONDS = 120


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def serving(command: Sequence[object], port: int, **options: object) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            give_up = time.monotonic() + _START_SECONDS
            while True:
                with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                    break
                if process.poll() is not None or time.monotonic() > give_up:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()[-3000:]}")
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def redis_server(*options: object) -> Iterator[dict[str, str]]:
    if (program := shutil.which("redis-server")) is None:
        raise RuntimeError("redis-server is not installed")
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving([program, "--bind", HOST, "--port", port, "--save", "", "--dir", folder, *options], port),
    ):
        yield {"PREHEAT_REMOTE": f"redis://{HOST}:{port}"}


def s3_variables(port: int) -> dict[str, str]:
    """With these, no client reads the user's AWS files or looks for a metadata service."""
    return {
        "PREHEAT_REMOTE": f"s3://{BUCKET}/preheat",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_PROFILE": "",
        "AWS_CONFIG_FILE": "/nonexistent",
        "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


@contextlib.contextmanager
def s3_server() -> Iterator[dict[str, str]]:
    """moto's server, with an empty bucket."""
    port = free_port()
    variables = s3_variables(port)
    environment = {name: text for name, text in (os.environ | variables).items() if text}
    with serving([sys.executable, "-m", "moto.server", "-H", HOST, "-p", port], port, env=environment):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"http://{HOST}:{port}/{BUCKET}", method="PUT")).close()
        yield variables


@contextlib.contextmanager
def fake_server(answer: Callable[[bytes], bytes | None]) -> Iterator[int]:
    """Gives ``answer`` whatever arrives, and sends back what it returns. Yields the port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError):
                while request := self.request.recv(2**20):
                    self.request.sendall(answer(request) or b"")

    with socketserver.ThreadingTCPServer((HOST, 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def broken_server(kind: str, fault: str) -> Iterator[dict[str, str]]:
    """A ``redis`` or ``s3`` server that is ``refusing``, ``stalling`` or ``lying``."""
    nonsense = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n<nonsense"
    with contextlib.ExitStack() as stack:
        if fault == "refusing":
            # Bound, so that the port stays ours, but not listening.
            reserved = stack.enter_context(socket.socket())
            reserved.bind((HOST, 0))
            port = reserved.getsockname()[1]
        else:
            port = stack.enter_context(fake_server(lambda request: nonsense if fault == "lying" else None))
        yield s3_variables(port) if kind == "s3" else {"PREHEAT_REMOTE": f"redis://{HOST}:{port}"}
