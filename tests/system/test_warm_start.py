"""The main job, in real new processes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest
import zstandard

import preheat
from preheat.entry.records import Entry
from preheat.store import DirectoryStore
from preheat.store.cache import Cache

HEAVY = 'assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)\n'
FUNCTION_AND_MODULE = """
    def f(x): return x + 1
    def run(compile):
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        fast, g = compile(model), compile(f)
        fast(data(2, 4)).sum().backward()
        with torch.no_grad(): return fast(data(2, 4)), [g(data(n)) for n in (4, 5, 6)], model[0].bias.grad
"""
SMALL = "def f(x): return x + 1\ndef run(compile): return compile(f)(data(4))\n"


def test_import_preheat_imports_no_torch():
    program = "import sys, preheat; preheat.install(); preheat.stats(); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_warm_start_imports_neither_dynamo_nor_inductor(project):
    assert project.write(FUNCTION_AND_MODULE).cli("run", "app.py").served == {"compiles": 4}
    with open(project.folder / "app.py", "a") as program:
        program.write(HEAVY)
    warm = project.cli("run", "app.py", compiler=False)
    assert (warm.served, warm.misses) == ({"direct_hits": 4}, {})
    assert warm.report["seconds_saved"] > 0


def test_graph_breaks_and_the_helpers_that_rewritten_code_calls_import_no_dynamo(project):
    project.write("""
        def f(x, table):
            y, rows = x + table["step"], x.size(0)
            print(end="")
            return y + rows, rows, x.stride(0)
        def run(compile): return [compile(f, dynamic=True)(data(n, n + 1), {"step": 1}) for n in (3, 5)]
    """)
    assert project.run().served == {"compiles": 2}
    with open(project.folder / "app.py", "a") as program:
        program.write(HEAVY + 'assert "StandIn" in [type(it).__name__ for it in globals().values()]\n')
    warm = project.run(compiler=False, dynamo=False)
    assert (warm.served, warm.misses) == ({"direct_hits": 2}, {})


def test_moved_project_and_store_still_hit(project):
    project.write(
        "import layers\ndef run(compile): return compile(layers.f)(data(4))\n--- layers.py\ndef f(x): return x + 1\n"
    )
    project.run()
    project.folder = project.folder.rename(project.root / "elsewhere")
    project.store = project.store.rename(project.root / "other-store")
    assert project.run(compiler=False).served == {"direct_hits": 1}


def test_store_holds_no_folder_of_this_machine_no_weight_and_no_secret(project):
    project.write("""
        os.environ["TOKEN"] = "correct-horse-battery"
        class Model(nn.Linear):
            def forward(self, x):
                y = super().forward(x) * (2 if os.environ["TOKEN"].startswith("c") else 3)
                print(end="")
                return y[1:] + 1
        model = Model(8, 8)
        nn.init.constant_(model.weight, 1234.5)
        torch.compile(model)(data(2, 8)).sum().backward()
    """)
    assert project.run().served == {"compiles": 2}
    assert project.run(compiler=False).served == {"direct_hits": 2}
    stored = [file.read_bytes() for file in project.store.rglob("*") if file.is_file()]
    everything = b"".join(zstandard.decompress(data) if data.startswith(b"\x28\xb5") else data for data in stored)
    weight = b"\x00\x50\x9a\x44" * 2
    for private in (
        project.root,
        project.torch_cache,
        sys.prefix,
        Path(preheat.__file__).parent,
        "correct-horse",
        weight,
    ):
        assert os.fsencode(private) not in everything


def test_new_shape_after_a_warm_start_compiles_one_dynamic_graph(project):
    project.write("""
        def f(x): return x + 1
        def run(compile): return [compile(f)(data(n)) for n in (4, 5, 6, 7)[: 1 + 3 * VERSION]]
    """).run()
    grown = project.run(VERSION=1)
    assert (grown.served, grown.misses) == ({"direct_hits": 1, "compiles": 1}, {"shape": 1})
    assert project.run(VERSION=1, compiler=False).served == {"direct_hits": 2}


@pytest.mark.parametrize("statement", ["pass", "if x is None: lambda: y"], ids=["plain", "with a cell"])
def test_replayed_resume_function_can_be_traced_again_through_another_break(project, statement):
    project.write(f"""
        def f(x):
            y = x + 1
            {statement}
            with torch.no_grad():
                print(end="")
                if os.environ.get("VERSION") == "1":
                    y = y * 2
                    print(end="")
                return y + 2
        def run(compile): return compile(f)(data(4))
    """).run()
    grown = project.cli("run", "app.py", VERSION=1)
    assert grown.served == {"direct_hits": 1, "compiles": 1, "graph_hits": 1}
    assert project.run(VERSION=1, compiler=False).served == {"direct_hits": 3}


def test_traced_frame_takes_its_graph_from_the_store_with_no_compiler(project):
    source = """
        def f(x):
            <<pass||unused = 0>>
            return x + 1 if len(x) < 10 else x + 2
        def run(compile):
            g, x = compile(f, dynamic=True), data(5).requires_grad_()
            g(x).sum().backward()
            return x.grad, g(data(7).requires_grad_()), g(data(12).requires_grad_())
    """
    project.write(source).run()
    traced = project.write(source, version=1).cli("run", "app.py", compiler=False)
    assert (traced.served, traced.misses) == ({"graph_hits": 2}, {"code": 1, "shape": 1})
    assert project.run(compiler=False).served == {"direct_hits": 2}


def test_graph_hit_keeps_the_guards_that_the_back_end_added(project):
    source = """
        def f(x):
            <<pass||unused = 0>>
            return F.adaptive_avg_pool1d(x, 2)
        def run(compile):
            g = compile(f, dynamic=True)
            return [g(data(3, n)) for n in (8, 7)[: 1 + VERSION]]
    """
    project.write(source).run()
    assert project.write(source, version=1).run(VERSION=1).served == {"graph_hits": 1, "compiles": 1}


def test_changed_graph_builds_only_its_new_kernel(project):
    source = "def f(x): return ((x + 1) @ x).<<sin||cos>>()\ndef run(compile): return compile(f)(data(4, 4))\n"
    assert project.write(source).run().report["kernels_built"] == 2
    assert project.write(source, version=1).run().report["kernels_built"] == 1


def test_torch_s_own_loader_replays_behind_the_same_guards(project):
    source = """
        if os.environ.get("FORCE"):
            from preheat.errors import NotLean
            from preheat.record.graph import wrapper
            def refuse(*arguments): raise NotLean("it is forced")
            wrapper.from_inductor = refuse
        def f(x): return x.sin() * <<2||3>>
        def run(compile):
            x = data(4).requires_grad_()
            compile(f)(x).sum().backward()
            return x.grad
    """
    project.write(source).run(FORCE=1)
    with open(project.folder / "app.py", "a") as program:
        program.write('assert "torch._inductor.codecache" in sys.modules')
    warm = project.cli("run", "app.py", compiler=False)
    assert (warm.served, warm.report["traced"]) == ({"direct_hits": 1}, 0)
    assert project.write(source, version=1).run(FORCE=1).misses == {"code": 1}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize("writable_tmp", [True, False])
def test_user_with_no_home_reads_a_store_that_it_cannot_write(project, writable_tmp):
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        project.write(SMALL).run()
        project.store = Path(shutil.copytree(project.store, Path(shared, "store")))
        project.store.chmod(0o755)
        before = sorted((file, file.stat().st_size) for file in project.store.rglob("*"))
        # Python itself may lie in a folder that only root can enter, so the imports come first.
        become = (
            "import preheat.runtime.api, preheat.runtime.wrap, tempfile, ctypes\nos.setgid(54321); os.setuid(54321)\n"
        )
        project.write(become + "tempfile.tempdir = '/'\n" * (not writable_tmp) + SMALL)
        assert project.cli("run", "app.py", compiler=False, HOME="/nonexistent").served == {"direct_hits": 1}
        assert before == sorted((file, file.stat().st_size) for file in project.store.rglob("*"))


def test_build_for_a_level_serves_other_thread_counts(project):
    from preheat.entry import target

    if not target.LEVELS["x86-64-v3"] <= target.cpu_features():
        pytest.skip("needs an x86-64-v3 CPU")
    project.write("""
        torch.set_num_threads((2, 1, 4)[VERSION])
        def f(x): return x.abs().sum()
        def run(compile): return compile(f)(data(300000))
    """).run(target="x86-64-v3")
    assert not any(flag.startswith("avx512") for flag in project.cli("ls", "--json").json[0]["target"]["cpu"])
    for version in (1, 2):
        assert project.run(VERSION=version, compiler=False).served == {"direct_hits": 1}


def test_child_processes_are_served_too(project):
    project.write(SMALL).run()
    (project.folder / "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'app.py'], check=True)"
    )
    assert project.cli("run", "parent.py", compiler=False).served == {"direct_hits": 1}


def test_function_that_was_hit_can_be_compiled_with_another_back_end(project):
    project.write("""
        def f(x): return x + 1
        same(torch.compile(f)(data(4)), f(data(4)))
        same(torch.compile(f, backend="eager")(data(4)), f(data(4)))
    """).run()
    assert project.run(compiler=False).served == project.cli("run", "app.py").served == {"direct_hits": 1}


@pytest.mark.parametrize("place", ["dir", "remote"])
def test_lookup_among_many_entries_reads_few_and_still_finds_one_with_another_hint(project, place):
    project.write("""
        from preheat.store import DirectoryStore
        read, get = set(), DirectoryStore.get
        DirectoryStore.get = lambda self, key: (read.add(key), get(self, key))[1]
        # No trace reads it, and it is a part of the hint.
        UNUSED = "ab"[VERSION]
        def f(x): return x + 1 if x is not None else UNUSED
        def run(compile): return compile(f)(data(4))
        run(torch.compile)
        print("READ", sum(key.startswith("entries/") for key in read))
    """).run()
    cache = Cache(DirectoryStore(project.store))
    [(key, entry)] = [(key, it) for key, it in cache.every(Entry) if it.program]
    for number in range(300):
        cache.publish(key.split("/")[1], msgspec.structs.replace(entry, code=str(number)), {})
    for version, is_few in ((0, True), (1, False)):
        stores = {"dir": project.root / f"empty{version}", place: project.store}
        run = project.run(compiler=False, VERSION=version, **stores)
        assert run.served == {"direct_hits": 1} and (int(run.stdout.split()[1]) < 10) == is_few, run.stdout


def test_entries_that_the_job_used_last_time_are_decoded_before_its_first_call(project):
    project.write("""
        import threading
        from preheat.replay.lookup import DecodedBodies
        for thread in threading.enumerate():
            if thread.name == "preheat-read-ahead": thread.join()
        before = len(DecodedBodies.get().by_digest)
        torch.compile(lambda x: x + 1)(data(4))
        print(before, len(DecodedBodies.get().by_digest))
    """)
    assert project.run(job="first").stdout.startswith("0 0")
    for job, counts in (("first", "1 0"), ("second", "0 0")):
        run = project.run(job=job, compiler=False)
        assert run.served == {"direct_hits": 1} and run.stdout.startswith(counts)
