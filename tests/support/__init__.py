"""A project folder with a store, in which programs run as new processes."""

import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from preheat.store import journal

PRELUDE = """\
import dataclasses, json, os, sys
if "torch" not in sys.modules:  # Looking for garbage among torch's objects takes a third of a new process's time.
    __import__("gc").set_threshold(100_000)
    # Triton would report frozen objects as leaks.
    __import__("atexit").register(lambda: "triton" in sys.modules or __import__("gc").freeze())
import torch, preheat
import torch.nn.functional as F
from torch import nn
VERSION = int(os.environ.get("VERSION", 0))
def data(*shape, seed=0): return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
def join_group():
    place = f"file://{os.getcwd()}/group-{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ['MASTER_PORT']}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", init_method=place, rank=rank, world_size=size)
def same(got, expected):
    assert type(got) is type(expected), (type(got), type(expected))
    if isinstance(got, torch.Tensor):
        assert got.requires_grad == expected.requires_grad and got.dtype == expected.dtype, (got, expected)
        assert got.shape == expected.shape and torch.allclose(got, expected, 1e-4, 1e-4, True), (got, expected)
    elif isinstance(got, (list, tuple)):
        assert len(got) == len(expected)
        for pair in zip(got, expected): same(*pair)
    elif isinstance(got, dict):
        same(list(got.items()), list(expected.items()))
    else:
        assert got == expected, (got, expected)
"""

REPORT = """
traced = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {"frames": {"total": 0}})["frames"]["total"]
print("REPORT " + json.dumps(dataclasses.asdict(preheat.stats()) | {"traced": traced}))
"""

# A program that defines run(compile) is compared with itself run eagerly.
COMPARE = """
torch.manual_seed(0)
got = run(torch.compile)
torch.manual_seed(0)
same(got, eager := run(lambda model, **options: model))
"""


def clean_environment():
    return {name: text for name, text in os.environ.items() if not name.startswith(("PREHEAT_", "TORCHINDUCTOR_"))}


def edited(source, version):
    """`<<old||new>>` is `old` in version 0 and `new` in version 1."""
    return re.sub(r"<<(.*?)\|\|(.*?)>>", lambda found: found[1 + version], source, flags=re.S)


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        return json.loads(re.findall(r"^REPORT (.*)", self.stdout, flags=re.M)[-1])

    @property
    def served(self):
        """The counters that are not zero."""
        names = ("direct_hits", "graph_hits", "compiles", "eager_fallbacks")
        return {name: self.report[name] for name in names if self.report[name]}

    @property
    def misses(self):
        return self.report["misses"]

    @property
    def warnings(self):
        return re.findall(r"PreheatWarning: preheat: (.*)", self.stderr)

    @property
    def json(self):
        return json.loads(self.stdout)

    def succeeded(self):
        assert self.status == 0, f"exit code {self.status}\n{self.stdout[-2000:]}\n{self.stderr[-6000:]}"
        return self


class ForkServer:
    def __init__(self, torch_cache, dynamo=True):
        environment = clean_environment() | {"TORCHINDUCTOR_CACHE_DIR": str(torch_cache)}
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("forkserver.py")), *["dynamo"] * dynamo],
            env=environment | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, **job):
        with tempfile.TemporaryDirectory() as scratch:
            files = {name: Path(scratch, name) for name in ("stdout", "stderr")}
            print(json.dumps(job | files, default=str), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            return Run(status, *(file.read_text() for file in files.values()))

    def close(self):
        self.process.stdin.close()
        self.process.wait()


class Project:
    def __init__(self, root, torch_cache, fork_server):
        self.root = root
        self.folder = root / "project"
        self.folder.mkdir()
        self.store = root / "store"
        self.torch_cache = torch_cache
        self.fork_server = fork_server

    def write(self, source, name="app.py", version=0):
        """Writes a program. `--- other.py` starts another file."""
        first, *rest = re.split(r"^--- (\S+)\n", edited(textwrap.dedent(source), version), flags=re.M)
        (self.folder / name).write_text(PRELUDE + first + COMPARE * ("def run(compile)" in first) + REPORT)
        for other, text in zip(rest[::2], rest[1::2], strict=True):
            (self.folder / other).write_text(PRELUDE + text)
        return self

    def environment(self, compiler=True, **variables):
        """Without a compiler, torch's caches are empty too. Lower-case names are preheat's settings."""
        environment = clean_environment() | {
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self.torch_cache),
        }
        if not compiler:
            environment |= {"PATH": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=self.root)}
        for name, value in ({"dir": self.store, "strict": 1} | variables).items():
            is_setting = name.islower() and name != "no_proxy"
            environment[f"PREHEAT_{name.upper()}" if is_setting else name] = str(value)
        return environment

    def run(self, *argv, compiler=True, check=True, dynamo=True, **variables):
        """Runs the program in a fork, which has torch imported, and Dynamo too unless ``dynamo`` is False."""
        job = {"argv": argv or ["app.py"], "folder": self.folder, "compiler": compiler}
        run = self.fork_server(dynamo).run(**job, environment=self.environment(compiler, **variables))
        return run.succeeded() if check else run

    def start(self, *argv, compiler=True, **variables):
        """Starts `python -m preheat` in a process of its own."""
        return subprocess.Popen(
            [sys.executable, "-m", "preheat", *map(str, argv)],
            cwd=self.folder,
            env=self.environment(compiler, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def cli(self, *argv, check=True, **options):
        run = finish(self.start(*argv, **options))
        return run.succeeded() if check else run

    def why(self):
        """All that the journal says of the misses."""
        return "\n".join(journal.describe(event) for event in journal.read(self.store / "v1") if event.reason)

    def differences(self):
        """Each way in which a frame that missed differed from the nearest stored entry."""
        return [text for event in journal.read(self.store / "v1") if event.reason for text in event.differences]

    def files(self, *kinds):
        found = (file for kind in kinds or ["*"] for file in self.store.glob(f"v1/{kind}/*/*"))
        return sorted(file for file in found if file.parts[-3] != "leases")


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=600)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    return Run(process.returncode, stdout, stderr)


def cases(file):
    """Reads `### name` blocks. What follows the name on its line is the case's note."""
    blocks = re.split(r"^### ", (Path(__file__).parents[1] / "programs" / file).read_text(), flags=re.M)[1:]
    parts = (block.split("\n", 1) for block in blocks)
    return {title.split()[0]: (title.partition(" ")[2].strip(), source) for title, source in parts}
