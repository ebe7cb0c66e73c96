"""Building on one machine and serving on another: the commands, the gate, and torch's own save and load."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import finish

from preheat.entry import target
from preheat.store.signing import Signer

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)
    def forward(self, x): return self.layer(x).softmax(-1)
def run(compile):
    with torch.no_grad(): return compile(Model())(data(3, 8))
"""


@pytest.mark.skipif(not target.LEVELS["x86-64-v3"] <= target.cpu_features(), reason="needs an x86-64-v3 CPU")
def test_a_signed_bundle_serves_a_machine_with_an_empty_store_and_no_compiler(project):
    signer = Signer.generate()
    signer.save(project.folder / "key")
    assert project.write(MODEL).run(target="x86-64-v3").served == {"compiles": 1}
    exported = project.cli("export", "app.bundle", "--job", "app", "--target", "x86-64-v3", "--signing-key", "key")
    entries = len(project.files("entries"))
    assert exported.stdout.startswith(f"app.bundle holds {entries} entries, 1 graph, 1 kernel")

    image = {"dir": project.root / "image", "trusted_keys": signer.public_key, "compiler": False}
    shown = project.cli("inspect", "app.bundle", "--require-runnable", **image).stdout
    assert all(text in shown for text in ("app.Model.forward", signer.public_key, "It will run on this machine."))
    (project.folder / "cut").write_bytes((project.folder / "app.bundle").read_bytes()[:-1])
    refused = project.cli("import", "app.bundle", "cut", check=False, **image)
    assert (refused.status, refused.stderr) == (1, "preheat: cut is refused: it is cut short, or its end was altered\n")
    read_only = project.cli("import", "app.bundle", check=False, readonly=1, **image)
    assert read_only.status == 1 and "is read-only" in read_only.stderr and not image["dir"].exists()

    assert len(project.cli("import", "app.bundle", "--json", **image).json["entries"]) == entries
    warm = project.cli("run", "--require-hits", "--readonly", "app.py", OMP_NUM_THREADS=1, **image)
    assert warm.served == {"direct_hits": 1} and warm.report["traced"] == 0
    assert warm.stderr.endswith("preheat: --require-hits passed: 1 direct hit and no miss\n")

    # The graph came along too.
    project.write(MODEL.replace("return self.layer(x).softmax(-1)", "y = self.layer(x); return y.softmax(-1)"))
    assert project.run(target="x86-64-v3", strict=0, **image).served == {"graph_hits": 1}


def test_a_miss_in_a_child_fails_the_gate_on_a_read_only_store(project):
    project.write("def f(x): return x + 1\ndef run(compile): return compile(f)(data(4 + VERSION))").run()
    (project.folder / "parent.py").write_text(
        "import os, subprocess, sys\n"
        "for version in '01': subprocess.run([sys.executable, 'app.py'], env=os.environ | {'VERSION': version})"
    )
    before = project.files()
    run = project.cli("run", "--require-hits", "--readonly", "--on-miss", "eager", "parent.py", check=False)
    assert run.status == 1 and project.files() == before
    assert "--require-hits failed: 1 miss and 1 direct hit\n  app.f ran eagerly" in run.stderr
    assert "argument x has size [5] (stored: [4])" in run.stderr


HIT = "from preheat.host import events\nevents.report(events.make('f', 'direct_hit'))\n"
MISS = "from preheat.host import events\nevents.report(events.make('g', 'compile', 'new'))\n"


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("pass", 1, "no frame was served"),
        ("raise SystemExit(7)", 7, ""),
        (HIT + "raise SystemExit(7)", 7, ""),
        (MISS + "raise SystemExit(7)", 7, "failed: 1 miss and 0 direct hits"),
        (HIT + "import os; os._exit(0)", 0, "passed: 1 direct hit"),
        (HIT + f"import os\nif not os.fork():\n exec({MISS!r}); os._exit(0)\nos.wait()", 1, "1 miss and 1 direct hit"),
        (HIT + "import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
    ids=["nothing", "exit", "hit-exit", "miss-exit", "abrupt", "fork", "killed"],
)
def test_the_gate_keeps_the_program_s_own_failure(project, program, status, message):
    (project.folder / "program.py").write_text(program)
    run = project.cli("run", "--require-hits", "program.py", check=False)
    assert run.status == status and message in run.stderr and bool(message) == bool(run.stderr)


WAIT = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
print(os.getpid(), flush=True)
for _ in range(1200): time.sleep(0.05)  # A signal that comes just before a sleep is handled only after it.
"""


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_signals_to_the_gate_reach_the_program(project, number, status):
    (project.folder / "wait.py").write_text(WAIT)
    gate = project.start("run", "--require-hits", "wait.py", TMPDIR=project.root)
    assert int(gate.stdout.readline()) != gate.pid
    gate.send_signal(number)
    # The pipes close only once the program has ended too.
    gate.communicate(timeout=30)
    assert gate.returncode == status


def test_the_gate_needs_no_folder_that_it_can_write(project):
    (project.folder / "program.py").write_text(MISS)
    code = "import sys, tempfile; tempfile.tempdir = '/nonexistent'; from preheat.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "run", "--require-hits", "program.py"]
    run = subprocess.run(command, cwd=project.folder, env=project.environment(), capture_output=True, text=True)
    assert run.returncode == 1 and "failed: 1 miss" in run.stderr


SAVING = """
from pathlib import Path
def f(x): return x.cos() * 2
def g(x): return x.sin() * 3
from torch.compiler._cache import CacheArtifactManager
CacheArtifactManager.clear()  # of what the fork server compiled
assert torch.compiler.save_cache_artifacts() is None
if len(sys.argv) > 2:
    info = torch.compiler.load_cache_artifacts(Path(sys.argv[2]).read_bytes())
    print("LOADED", sorted(kind for kind, keys in info.artifacts.items() if keys), len(info.autotune_artifacts))
for function in (f, g)[:1 + (len(sys.argv) == 2)]:
    same(torch.compile(function)(data(4)), function(data(4)))
saved, info = torch.compiler.save_cache_artifacts()
Path(sys.argv[1]).write_bytes(saved)
print("SAVED", len(info.artifacts["preheat.graphs"]), len(info.inductor_artifacts + info.aot_autograd_artifacts) > 0)
print("DYNAMO", "torch._dynamo" in sys.modules)
"""


def test_torch_s_save_and_load_carry_preheat_s_entries_and_plain_torch_reads_them(project):
    project.write(SAVING)
    assert "SAVED 2 True" in project.run("app.py", "cold").stdout
    # All direct hits: torch compiled nothing, and would give None.
    warm = project.cli("run", "app.py", "warm", compiler=False)
    assert warm.served == {"direct_hits": 2} and "SAVED 2 False\nDYNAMO False" in warm.stdout

    for store, source, saved in (("a", "cold", "SAVED 2 True"), ("b", "a", "SAVED 2 True"), ("c", "warm", "SAVED 2")):
        elsewhere = project.run("app.py", store, source, dir=project.root / store, compiler=False)
        assert elsewhere.served == {"direct_hits": 1} and saved in elsewhere.stdout

    for source in ("cold", "warm"):
        plain = project.run("app.py", "plain", source, disable=1)
        assert "preheat." not in plain.stdout.partition("SAVED")[0] and plain.served == {}
        assert ("aot_autograd" in plain.stdout) == (source == "cold") and "] 0\nSAVED 0 True" in plain.stdout


def test_a_mega_cache_file_is_imported_into_torch_s_caches_only_with_the_flag(project):
    project.write(SAVING).run("app.py", "mega", disable=1)
    folder = project.root / "torch-elsewhere"
    refused = project.cli("import", "mega", check=False, TORCHINDUCTOR_CACHE_DIR=folder)
    assert refused.status == 1 and "--mega-cache" in refused.stderr and not folder.exists()
    keys = project.cli("import", "--mega-cache", "mega", "--json", TORCHINDUCTOR_CACHE_DIR=folder).json
    assert sorted(os.listdir(folder / "aotautograd")) == keys["torch.aot_autograd"] != []


def test_bytes_that_cannot_be_loaded_cost_a_warning(project):
    project.write("assert torch.compiler.load_cache_artifacts(b'junk') is None")
    assert project.run(strict=0).warnings == ["load_cache_artifacts() loaded nothing: it is not a Mega-Cache file"]


def test_a_store_or_key_that_cannot_be_used_gets_one_line(project):
    project.store.mkdir()
    bad_key = project.cli("export", "out", "--signing-key", "absent", check=False, strict=0)
    project.store.chmod(0o777)
    open_store = project.cli("import", "out", check=False, strict=0)
    for run, cause in ((bad_key, "cannot read the signing key"), (open_store, "trust_dir")):
        assert run.status == 1 and cause in run.stderr and run.stderr.count("\n") == 1


def test_a_large_bundle_is_streamed(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "large_bundle.py"
    command = [sys.executable, script, "--size", "150MB", "--limit", "100MB", "--folder", tmp_path]
    assert "within 100 MB" in finish(subprocess.Popen(command, stdout=-1, stderr=-1, text=True)).succeeded().stdout


def test_what_is_compiled_over_a_read_only_store_can_be_saved(project):
    project.write("""
        torch.compile(lambda x: x + 1)(data(4))
        if not VERSION: preheat.bundle.save("model.bundle")
    """).run(readonly=1)
    assert not project.store.exists()
    project.cli("import", "model.bundle")
    assert project.run(VERSION=1, compiler=False).served == {"direct_hits": 1}
