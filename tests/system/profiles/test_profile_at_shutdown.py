"""Real servers on loopback, ended as an orchestrator ends them."""

import http.client
import signal
import socket
import subprocess
import sys

import pytest
from support import finish

from preheat.profile.storage import ProfileStore
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore

SERVICE = """
import gc
gc.disable()  # Looking for garbage among torch's objects takes a third of the time.
import signal, torch, preheat, preheat.profile.live
gc.freeze()
preheat.profile.live._FIRST_PAUSE = 600  # So that only the shutdown can save.
double = preheat.compile(lambda x: x * 2)
def answer(path):
    handlers = [signal.getsignal(it) for it in (signal.SIGTERM, signal.SIGINT)]
    double(torch.ones(int(path[1:])))
    return str(handlers == [signal.getsignal(it) for it in (signal.SIGTERM, signal.SIGINT)]).encode()
def wsgi(request, start):
    start("200 OK", [])
    return [answer(request["PATH_INFO"])]
async def asgi(scope, receive, send):
    assert scope["type"] == "http"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer(scope["path"])})
"""


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("uvicorn --fd {} service:asgi", -signal.SIGTERM),
        ("gunicorn --bind fd://{} service:wsgi", 0),
        ("gunicorn --bind fd://{} --preload --worker-class uvicorn.workers.UvicornWorker service:asgi", 0),
    ],
    ids=["uvicorn", "gunicorn", "gunicorn-with-uvicorn"],
)
def test_last_calls_survive_sigterm_and_the_server_ends_as_it_would(project, command, status):
    for name in {"uvicorn", "gunicorn"} & set(command.replace(".", " ").split()):
        pytest.importorskip(name)
    (project.folder / "service.py").write_text(SERVICE)
    environment = project.environment(on_miss="eager", job="service", strict=0, HOME=project.root)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", *command.format(listener.fileno()).split()],
            cwd=project.folder,
            env=environment | {"XDG_RUNTIME_DIR": str(project.root)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        address = listener.getsockname()
    try:
        for size in (3, 5, 7):
            client = http.client.HTTPConnection(*address, timeout=120)
            client.request("GET", f"/{size}")
            assert client.getresponse().read() == b"True"
            client.close()
        assert not project.files("profiles")
    finally:
        server.terminate()
        ended = finish(server)
    assert ended.status == status, ended.stderr
    assert ProfileStore(Cache(DirectoryStore(project.store)), "service", "").load().calls == 3
