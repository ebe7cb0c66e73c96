import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import standin
import torch
from support import Run, clean_environment, finish

from preheat.store import journal

HERE = Path(__file__).parent
# The CPU build of torch cannot talk to any driver.
collect_ignore_glob = ["test_*"] if torch.version.cuda is None else []


class Machine:
    """Runs programs in new processes, on a real GPU if there is one, and else on the stand-in."""

    def __init__(self, root):
        self.root = root
        self.is_real = torch.cuda.is_available()
        self.variables = {} if self.is_real else standin.build(root) | {"STANDIN_DEVICES": "2"}

    def copy_of(self, store):
        return Path(shutil.copytree(store, Path(tempfile.mkdtemp(dir=self.root), "store")))

    def start(self, *argv, store, compiler=True, **variables):
        """Without a compiler, the caches of torch and Triton are empty too. Lower-case names are preheat's settings."""
        caches = self.root / "caches" if compiler else Path(tempfile.mkdtemp(dir=self.root))
        environment = clean_environment() | self.variables | ({} if compiler else {"PATH": "/nonexistent"})
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(caches), "TRITON_HOME": str(caches)}
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        for name, value in ({"dir": store, "strict": 1} | variables).items():
            environment[f"PREHEAT_{name.upper()}" if name.islower() else name] = str(value)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *map(str, argv)], cwd=HERE, env=environment, text=True, **pipes)

    def results(self, process):
        """Returns the result of each program, by name. Its values have been compared with the CPU's."""
        lines = finish(process).succeeded().stdout.splitlines()
        found = [json.loads(line.removeprefix("RESULT ")) for line in lines if line.startswith("RESULT ")]
        return {each["name"]: Result(each) for each in found}

    def run(self, *names, **options):
        return self.results(self.start("runner.py", *names, **options))

    def cli(self, *argv, **options) -> Run:
        return finish(self.start("-m", "preheat", *argv, **options))

    def why(self, store):
        return "\n".join(journal.describe(event) for event in journal.read(store / "v1") if event.reason)


class Result:
    def __init__(self, reported):
        self.reported = reported

    def __getattr__(self, name):
        assert "error" not in self.reported, self.reported["error"]
        return self.reported[name]

    def launches(self, call):
        return sum(event[0] == "launch" for event in self.traces[call])


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def stand_in(machine):
    if machine.is_real:
        pytest.skip("needs the stand-in, whose launches can be seen and whose properties can be set")
