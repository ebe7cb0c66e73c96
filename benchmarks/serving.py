"""What a miss costs a service: python benchmarks/serving.py [background] [fleet] [repeat]"""

from __future__ import annotations

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import machines
import servers
from workloads import TEXT_SHAPES, WORKLOADS

HERE = Path(__file__).parent
# Between requests. The service is then busy for about a third of the time.
PAUSE = 0.05
MOST_SECONDS = 1800

Shape = tuple[int, int]


class Reply(NamedTuple):
    shape: Shape
    seconds: float
    values: list[float]
    is_compiled: bool


class Service:
    def __init__(self, port: int) -> None:
        self._port = port

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(f"http://{servers.HOST}:{self._port}{path}") as reply:
            return json.load(reply)

    def embed(self, shape: Shape) -> Reply:
        before, started = self.get("/stats")["compiled_calls"], time.perf_counter()
        values = self.get("/embed?batch={}&length={}".format(*shape))
        seconds = time.perf_counter() - started
        time.sleep(PAUSE)
        return Reply(shape, seconds, values, self.get("/stats")["compiled_calls"] > before)

    def until_compiled(self, shapes: list[Shape]) -> list[Reply]:
        """Sends the shapes in turn, until a whole round is served by compiled code."""
        replies, give_up = list[Reply](), time.monotonic() + MOST_SECONDS
        while not replies or not all(it.is_compiled for it in replies[-len(shapes) :]):
            if time.monotonic() > give_up:
                raise SystemExit(f"the service did not end up compiled: {self.get('/stats')}")
            replies += map(self.embed, shapes)
        return replies


@contextlib.contextmanager
def new_machine(variables: Mapping[str, str], compiler: bool = True) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        own = {"TMPDIR": scratch, "PREHEAT_DIR": f"{scratch}/store", "PREHEAT_STRICT": "1"}
        yield machines.environment({**own, **({} if compiler else {"PATH": scratch}), **variables})


@contextlib.contextmanager
def service(variables: Mapping[str, str], compiler: bool = True) -> Iterator[Service]:
    port = servers.free_port()
    command = [sys.executable, "-m", "uvicorn", "service:app", "--host", servers.HOST, "--port", port]
    with new_machine(variables, compiler) as environment, servers.serving(command, port, cwd=HERE, env=environment):
        yield Service(port)


def eager_replies(model: Mapping[str, str]) -> list[Reply]:
    with service({**model, "EAGER": "1"}) as eager:
        return [eager.embed(shape) for shape in TEXT_SHAPES * 15]


def compare(replies: list[Reply], eager: list[Reply]) -> None:
    """Fails unless the answers are eager's, and prints the request that took longest beside eager's time."""
    expected = {it.shape: it.values for it in eager}
    usual = {shape: statistics.median(it.seconds for it in eager if it.shape == shape) for shape in expected}
    if (error := max(abs(a - b) for it in replies for a, b in zip(it.values, expected[it.shape], strict=True))) > 1e-4:
        raise SystemExit(f"an answer differs from eager's by {error}")
    worst = max(replies, key=lambda it: it.seconds - 3 * usual[it.shape])
    print(f"  worst of {len(replies)} requests: {worst.seconds:.3f} s, where eager takes {usual[worst.shape]:.3f} s")
    waiting = [it.seconds / usual[it.shape] for it in replies if not it.is_compiled]
    print(f"  median of the {len(waiting)} that ran eagerly: {statistics.median(waiting):.2f} x eager")


def background(model: Mapping[str, str], eager: list[Reply]) -> None:
    print("From an empty store, with on_miss=background")
    with service({**model, "PREHEAT_ON_MISS": "background"}) as server:
        started = time.perf_counter()
        replies = server.until_compiled(TEXT_SHAPES)
        print(f"  first answer: {replies[0].seconds:.3f} s, where eager's takes {eager[0].seconds:.3f} s")
        compare(replies, eager)
        print(f"  fully compiled after {time.perf_counter() - started:.0f} s")


def fleet(model: Mapping[str, str], eager: list[Reply]) -> None:
    print("Two servers with no compiler and one builder, sharing Redis")
    with contextlib.ExitStack() as stack:
        shared = {**model, **stack.enter_context(servers.redis_server())}
        # A real builder has a machine of its own. This one shares the servers' cores, so it gives way to them.
        command = ["nice", "-n", "19", sys.executable, "-m", "preheat", "build", "--watch", "service.py"]
        environment = stack.enter_context(new_machine(shared))
        builder = stack.enter_context(
            subprocess.Popen(command, cwd=HERE, env=environment, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(builder.terminate)
        if not any("watching" in line for line in builder.stderr or ()):
            raise SystemExit("the builder has ended")
        pair = [stack.enter_context(service({**shared, "PREHEAT_ON_MISS": "eager"}, compiler=False)) for _ in range(2)]
        built, unseen = TEXT_SHAPES[0], TEXT_SHAPES[2]
        if not all(it.embed(built).is_compiled for it in pair):
            raise SystemExit("the shape that was built did not hit")
        started, replies = time.perf_counter(), [it.embed(unseen) for it in pair]
        if any(it.is_compiled for it in replies):
            raise SystemExit("the unseen shape did not miss")
        replies += itertools.chain.from_iterable(it.until_compiled([unseen]) for it in pair)
        compare(replies, eager)
        print(f"  both have hits {time.perf_counter() - started:.0f} s after the miss")


def repeat() -> None:
    print("A repeated miss, beside four stored variants that differ in a string argument")
    with tempfile.TemporaryDirectory() as store:
        for phase in ("fill", "time"):
            result = machines.run([HERE / "programs" / "repeated_miss.py", phase], store=Path(store, "store"))
    for name, (eager, missed) in result["microseconds"].items():
        print(f"  {name}: {missed:.1f} µs, where eager takes {eager:.1f} µs")


def main(chosen: list[str]) -> None:
    machines.compile_bytecode()
    if on_service := [part for part in (background, fleet) if part.__name__ in chosen]:
        model = {"MODEL_FOLDER": WORKLOADS["minilm"].download()}
        for part in on_service:
            part(model, eager_replies(model))
    if "repeat" in chosen:
        repeat()


if __name__ == "__main__":
    main(sys.argv[1:] or ["background", "fleet", "repeat"])
