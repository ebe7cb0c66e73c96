"""Whatever happens to the store, the answer is right, there is at most one warning, and the store heals."""

import shutil
import signal

import msgspec
import pytest
import zstandard
from support import Project

from preheat.entry import records
from preheat.entry.digest import of_content
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore
from preheat.store.objects import blob_key
from preheat.store.verify import verify

PROGRAM = "def f(x): return x + 1\ndef run(compile): return compile(f)(data(4))\n"
HARMS = {
    "flipped": lambda file: file.write_bytes(
        bytes(byte ^ (i == file.stat().st_size // 2) for i, byte in enumerate(file.read_bytes()))
    ),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
}


@pytest.fixture(scope="module")
def filled_store(tmp_path_factory, torch_cache, fork_server):
    first = Project(tmp_path_factory.mktemp("filled"), torch_cache, fork_server)
    assert first.write(PROGRAM).run().served == {"compiles": 1}
    return first.store


@pytest.fixture
def compiled_before(project, filled_store):
    """Gives the project PROGRAM, and a copy of the store that one run of it leaves."""
    shutil.copytree(filled_store, project.write(PROGRAM).store)


def only_entry(project):
    [(key, entry)] = [pair for pair in Cache(DirectoryStore(project.store)).every(records.Entry) if pair[1].program]
    return key, entry


def assert_healed(project):
    run = project.run(compiler=False)
    assert (run.served, run.misses) == ({"direct_hits": 1}, {})


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("part", ["record", "guards", "program", "kernel", "everything"])
@pytest.mark.usefixtures("compiled_before")
def test_damage_costs_one_miss_then_heals(project, part, harm):
    key, entry = only_entry(project)
    keys = {
        "record": key,
        "guards": blob_key(entry.body),
        "program": blob_key(entry.program),
        "kernel": blob_key(entry.blobs[-1]),
    }
    for file in project.files() if part == "everything" else [project.store / "v1" / keys[part]]:
        HARMS[harm](file)
    run = project.run(strict=0)
    unnoticed = harm == "missing" and part in ("record", "everything")
    assert run.served == ({"graph_hits": 1} if part in ("record", "guards") else {"compiles": 1})
    assert (run.misses, len(run.warnings)) == (({"new": 1}, 0) if unnoticed else ({"damaged": 1}, 1))
    assert_healed(project)


def test_full_disk_costs_one_warning(project):
    project.write("""
        import errno, io
        from preheat.store import directory
        def full(*args): raise OSError(errno.ENOSPC, "No space left on device")
        if VERSION:
            class Filling(io.FileIO):
                def write(self, data): full(super().write(data[:10]))
            directory.open = Filling
        def run(compile): return compile(lambda x: x + 1)(data(4)), compile(lambda x: x + 2)(data(4))
    """)
    run = project.run(VERSION=1, strict=0)
    assert run.served == {"compiles": 2} and len(run.warnings) == 1 and "No space left" in run.warnings[0]
    assert project.files() == []
    assert project.run().served == {"compiles": 2}
    assert project.run(compiler=False).served == {"direct_hits": 2}


@pytest.mark.parametrize("write", [1, 3, 5, 7])
def test_kill_in_the_middle_of_a_write_leaves_no_damage(project, write):
    killer = """
writes, rename = [], os.replace
def replace(source, target):
    if "/v1/" in str(target):
        writes.append(target)
        if len(writes) == VERSION:
            os.truncate(source, 5)
            os.kill(os.getpid(), 9)
    rename(source, target)
os.replace = replace
"""
    assert project.write(killer + PROGRAM).run(VERSION=write, check=False).status == -signal.SIGKILL
    assert verify(DirectoryStore(project.store)).damaged == {}
    assert project.run().served == ({"graph_hits": 1} if write > 4 else {"compiles": 1})
    assert_healed(project)


def test_eight_processes_share_one_empty_store(project):
    project.write("""
        def f(x): return x + 1
        def serve():
            is_right, stats = torch.equal(torch.compile(f)(data(4)), data(4) + 1), preheat.stats()
            os.write(1, f"hits={stats.direct_hits} compiles={stats.compiles}\\n".encode())
            return int(not is_right or stats.direct_hits + stats.graph_hits + stats.compiles != 1)
        children = [child for child in (os.fork() for _ in range(8)) if child or os._exit(serve())]
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    """)
    run = project.run()
    assert run.warnings == []
    assert sorted(run.stdout.splitlines()[:8]) == ["hits=0 compiles=1"] + ["hits=1 compiles=0"] * 7
    assert verify(DirectoryStore(project.store)).damaged == {}
    assert_healed(project.write(PROGRAM))


def test_threads_calling_one_function_compile_and_load_it_once(project):
    project.write("""
        from concurrent.futures import ThreadPoolExecutor
        def f(x): return x + 1
        def run(compile):
            with ThreadPoolExecutor(8) as pool: return list(pool.map(compile(f), [data(4, seed=i) for i in range(200)]))
    """)
    assert project.run().served == {"compiles": 1}
    assert_healed(project)


def test_fork_after_loading_uses_what_was_loaded_and_loads_more(project):
    project.write("""
        f, g = torch.compile(lambda x: x + 1), torch.compile(lambda x: x + 2)
        f(data(4))
        if VERSION and (child := os.fork()): sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        same((f(data(4)), g(data(4))), (data(4) + 1, data(4) + 2))
    """).run()
    assert project.cli("run", "app.py", VERSION=1, compiler=False).served == {"direct_hits": 2}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cpu": ("avx9000",)}, "this CPU lacks avx9000"),
        ({"python": "cpython-399"}, "built for Python cpython-399"),
        ({"torch": "2.99.0"}, "built for torch 2.99.0"),
        ({"libraries": ("GLIBCXX_9.9.9",)}, "they lack GLIBCXX_9.9.9"),
        ({"gpu": "Imaginary 9000"}, "built for GPU Imaginary 9000"),
    ],
)
@pytest.mark.usefixtures("compiled_before")
def test_entry_for_another_machine_is_a_miss_and_is_not_loaded(project, change, reason):
    cache = Cache(DirectoryStore(project.store))
    for kind in (records.Entry, records.Graph, records.Kernel):
        for key, record in list(cache.every(kind)):
            cache.discard(key)
            foreign = msgspec.structs.replace(record, target=msgspec.structs.replace(record.target, **change))
            cache.publish(key.split("/")[1], foreign, {})
    run = project.run()
    assert (run.served, run.misses, run.report["kernels_built"]) == ({"compiles": 1}, {"target": 1}, 1)
    assert reason in project.why()
    assert_healed(project)


@pytest.mark.usefixtures("compiled_before")
def test_record_of_a_later_release_is_passed_over_and_kept(project):
    key, _ = only_entry(project)
    file = project.store / "v1" / key
    later = records.MAGIC + bytes([records.VERSION + 1]) + b"anything"
    file.unlink()
    file.with_name(of_content(later)).write_bytes(later)
    run = project.run(strict=0)
    assert run.served == {"graph_hits": 1} and "upgrade preheat" in run.warnings[0]
    assert "1 from a later release" in project.cli("verify").stdout and file.with_name(of_content(later)).exists()


def test_store_that_others_can_write_is_refused_until_trusted(project):
    project.write(PROGRAM).run()
    assert project.store.stat().st_mode & 0o777 == 0o700
    project.store.chmod(0o777)
    run = project.run(strict=0)
    assert run.served == {"compiles": 1} and len(run.warnings) == 1 and "trust_dir" in run.warnings[0]
    assert project.run(trust_dir=1, compiler=False).served == {"direct_hits": 1}


def test_store_path_that_is_a_file_costs_one_warning(project):
    project.store.write_text("not a folder")
    run = project.write(PROGRAM).run(strict=0)
    assert run.served == {"compiles": 1} and len(run.warnings) == 1
    assert project.store.read_text() == "not a folder"


@pytest.mark.usefixtures("compiled_before")
def test_verify_finds_damage_and_removes_what_depends_on_it(project):
    assert "0 damaged" in project.cli("verify").stdout
    kernel = project.store / "v1" / blob_key(only_entry(project)[1].blobs[-1])
    kernel.write_bytes(zstandard.compress(b"other code"))
    before = project.files()
    found = project.cli("verify", "--readonly", check=False)
    assert found.status == 1 and "4 damaged" in found.stdout and project.files() == before
    assert project.cli("verify").stdout.count("removed:") == 4
    assert project.run().misses == {"new": 1}
    assert_healed(project)
