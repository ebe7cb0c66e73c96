"""What the last release wrote is still served, but never replayed. That release itself writes the data."""

import json
import os
import platform
import shutil
import types

import msgspec
import pytest
import torch
from support import released

from preheat.entry import records
from preheat.entry.digest import of_content
from preheat.entry.records import Entry
from preheat.entry.target import Target
from preheat.store import journal
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore
from preheat.store.signing import Signer

RELEASE = "9d841ec"

# Each argument names a part to run.
PROGRAM = """
    def wave(x): return x.sin() * 2
    def sizes(*given):
        for size in given: same(torch.compile(wave)(data(size)), wave(data(size)))
    def warm_up():
        print([(it.inputs, it.outcome) for it in preheat.warm_up(torch.compile(wave), data(3))])

    def loop(x):
        for _ in range(2):
            print(end="")
            x = x + 1
        return x
    def broken(x): return loop(x.sin() * 2).sin() * 2
    def breaks(): same(torch.compile(broken)(data(64)), broken(data(64)))

    def trained(compile):
        weight = nn.Parameter(data(4))
        optimizer = torch.optim.Adam([weight], lr=0.1)
        loss, step = compile(lambda x: (x * weight).sum()), compile(lambda: optimizer.step())
        for seed in range(3):
            optimizer.zero_grad()
            loss(data(4, seed=seed)).backward()
            step()
        return weight.detach()
    def training(): same(trained(torch.compile), trained(lambda function: function))

    # The release takes these two for one function.
    POOL = (F.max_pool2d, F.adaptive_max_pool2d)[VERSION]
    def pooled(x): return POOL(x, 2)
    def pool(): same(torch.compile(pooled)(data(1, 1, 6, 6)), pooled(data(1, 1, 6, 6)))

    @torch.compiler.allow_in_graph
    def unseen(x): return x.sin() * 2 if VERSION < 2 else x
    def idle_pass(graph): assert VERSION < 2
    def opaque():
        compiled = torch.compile(lambda x: unseen(x), options={"post_grad_custom_post_pass": idle_pass})
        same(compiled(data(64)), unseen(data(64)))

    def outer(x, y, z): return x[:, None] * y + z
    def ducks(m, n):
        given = data(m), data(n), data(m, n)
        same(torch.compile(outer, dynamic=True)(*given), outer(*given))

    for part in sys.argv[1:]: exec(part)
"""
SIZES = "sizes(64, 3, 64, 64)"
EVERYTHING = (SIZES, "breaks()", "training()", "pool()", "opaque()", "ducks(5, 6)")
STALE = "an earlier release stored its entry, and a trace did not confirm it"
CONFIRMED = "an earlier release stored its entry, and the trace confirmed it"


@pytest.fixture(scope="module")
def release(tmp_path_factory, torch_cache, fork_server):
    """Returns a function that gives a project of the released code."""
    if torch.__version__ < "2.13":
        pytest.skip("the released code is plain torch.compile before torch 2.13")
    source = released.unpack(RELEASE, tmp_path_factory.mktemp("release"))

    def project(store=None):
        made = released.ReleasedProject(tmp_path_factory.mktemp("old"), torch_cache, fork_server, source)
        made.store = store or made.store
        return made.write(PROGRAM)

    return project


@pytest.fixture(scope="module")
def filled(release):
    old = release()
    assert old.run("app.py", *EVERYTHING).served == {"compiles": 7, "graph_hits": 2}
    assert {entry.recorder for entry in entries(old).values()} == {1}
    return old


@pytest.fixture(scope="module")
def shipped(release):
    """A signed bundle for any x86-64-v2 CPU, and the same run's Mega-Cache bytes."""
    old, signer = release(), Signer.generate()
    key, bundle, mega = (old.root / name for name in ("key", "model.bundle", "mega.bin"))
    signer.save(key)
    saving = [
        f"import preheat.bundle; preheat.bundle.save({str(bundle)!r})",
        f"open({str(mega)!r}, 'wb').write(torch.compiler.save_cache_artifacts()[0])",
    ]
    portable = {"target": "x86-64-v2"} if platform.machine() == "x86_64" else {}
    old.run("app.py", SIZES, *saving, signing_key=key, **portable)
    return types.SimpleNamespace(bundle=bundle, mega=mega, key=key, public_key=signer.public_key)


@pytest.fixture
def upgraded(project, filled):
    """A project of this code, over a copy of the release's store."""
    shutil.copytree(filled.store, project.store)
    # No graph is found by its key, as after any change to what the key holds. Its kernels have to do.
    for group in (project.store / "v1" / "graphs").iterdir():
        group.rename(group.with_name(group.name[::-1]))
    return project.write(PROGRAM)


def entries(project):
    return dict(Cache(DirectoryStore(project.store), readonly=True).every(Entry))


def confirmations(project):
    return "\n".join(journal.describe(it) for it in journal.read(project.store / "v1") if it.confirmed)


def counted(run):
    return run.served, run.misses, run.report["confirmed"]


def test_each_entry_is_confirmed_by_one_trace_and_then_replayed(upgraded):
    before = entries(upgraded)
    assert "9 entries of an earlier release must be confirmed" in upgraded.cli("ls").stdout
    first = upgraded.run("app.py", *EVERYTHING, compiler=False, on_miss="error")
    assert counted(first) == ({"graph_hits": 9}, {}, 9) and first.report["kernels_built"] == 0
    second = upgraded.run("app.py", *EVERYTHING, compiler=False, on_miss="error")
    assert counted(second) == ({"direct_hits": 9}, {}, 0) and second.report["traced"] == 0
    assert before.items() <= entries(upgraded).items()
    assert sorted(it["state"] for it in upgraded.cli("ls", "--json").json) == ["graph"] * 9 + ["replaced"] * 9
    assert CONFIRMED in upgraded.cli("why").stdout
    assert upgraded.cli("stats", "--json").json["confirmed"] == 9


@pytest.mark.parametrize("policy", ["compile", "eager", "eager_on_recompile", "fail_on_recompile"])
def test_entry_is_confirmed_whatever_a_miss_would_do(upgraded, policy):
    setting = f"torch.compiler.set_stance({policy!r})" if "_" in policy else f"preheat.configure(on_miss={policy!r})"
    assert counted(upgraded.run("app.py", setting, SIZES, compiler=False)) == ({"graph_hits": 2}, {}, 2)


def test_entry_is_confirmed_at_other_sizes_than_it_was_built_at(upgraded):
    # Inductor would make a parallel kernel for the first size, and Dynamo one symbol of the two equal ones.
    run = upgraded.run("app.py", "sizes(10**6, 64)", "ducks(7, 7)", compiler=False, on_miss="error")
    assert counted(run) == ({"graph_hits": 2}, {}, 2)


def test_fingerprints_that_depend_on_the_recorder_are_left_to_the_trace(upgraded):
    noting_more = """
import preheat.replay.identity.ambient as ambient
ambient.snapshot = lambda prints, snapshot=ambient.snapshot: snapshot(prints) | {"something new": "1"}
"""
    run = upgraded.run("app.py", noting_more, "opaque()", VERSION=1, compiler=False, on_miss="error")
    assert counted(run) == ({"graph_hits": 1}, {}, 1)


def test_warm_up_confirms_a_static_variant_that_the_general_one_hides(upgraded):
    first = upgraded.run("app.py", "sizes(3, 64)", "warm_up()", compiler=False, on_miss="error")
    assert "[('x=[?]', 'loaded'), ('x=[64]', 'confirmed')]" in first.stdout
    assert counted(first) == ({"graph_hits": 2, "direct_hits": 1}, {}, 2)
    second = upgraded.run("app.py", "warm_up()", compiler=False, on_miss="error")
    assert "[('x=[?]', 'loaded'), ('x=[64]', 'loaded')]" in second.stdout and second.report["traced"] == 0


def test_entry_that_the_release_would_replay_wrongly_is_a_miss(upgraded, filled):
    assert "AssertionError" in filled.run("app.py", "pool()", VERSION=1, readonly=1, check=False).stderr
    refused = upgraded.run("app.py", "pool()", VERSION=1, on_miss="error", check=False)
    assert "CacheMiss" in refused.stderr and STALE in refused.stderr
    stance = "torch.compiler.set_stance('fail_on_recompile')"
    assert "Detected recompile" in upgraded.run("app.py", stance, "pool()", VERSION=1, check=False).stderr
    eager = upgraded.run("app.py", "pool()", "pool()", VERSION=1, on_miss="eager")
    assert counted(eager) == ({"eager_fallbacks": 1}, {"release": 1}, 0) and eager.report["kernels_built"] == 0
    assert counted(upgraded.run("app.py", "pool()", VERSION=1)) == ({"compiles": 1}, {"release": 1}, 0)
    assert upgraded.why().count(STALE) == 4
    assert upgraded.run("app.py", "pool()", VERSION=1, compiler=False).served == {"direct_hits": 1}


def test_entry_that_would_not_hit_is_a_miss_with_no_trace(upgraded):
    parts = ("torch.compile(pooled)(data(1, 1, 8, 8))", "torch._inductor.config.cpp.min_chunk_size = 1", "sizes(64)")
    run = upgraded.run("app.py", *parts, on_miss="eager")
    assert counted(run) == ({"eager_fallbacks": 2}, {"shape": 1, "settings": 1}, 0) and run.report["traced"] == 0
    assert "in one thing: torch._inductor.config.cpp.min_chunk_size is 1 (stored: unset)" in upgraded.why()


def test_entry_that_can_no_longer_be_stored_is_still_served(upgraded):
    declining = """
import preheat.errors, preheat.record.entry
def decline(*args, **kwargs): raise preheat.errors.NotReplayable("the rules have changed")
preheat.record.entry.for_compiled = decline
"""
    run = upgraded.run("app.py", declining, "sizes(64)", compiler=False, on_miss="error")
    assert counted(run) == ({"graph_hits": 1}, {}, 1)
    assert "it was not stored: the rules have changed" in confirmations(upgraded)


def test_confirmed_entry_reaches_other_machines_through_the_remote_store(upgraded, tmp_path):
    remote = tmp_path / "remote"
    upgraded.cli("push", remote=remote)
    runs = [
        upgraded.run("app.py", SIZES, compiler=False, on_miss="error", dir=folder, remote=remote)
        for folder in (tmp_path / "empty", upgraded.store)
    ]
    assert list(map(counted, runs)) == [({"graph_hits": 2}, {}, 2), ({"direct_hits": 2}, {}, 0)]


def test_signed_bundle_passes_the_gate_on_a_read_only_store(project, shipped):
    trust = {"trusted_keys": shipped.public_key}
    summary = project.write(PROGRAM).cli("inspect", "--json", shipped.bundle, **trust).json
    assert (summary["runs_here"], summary["unconfirmed"], summary["signed_by"]) == (True, 2, shipped.public_key)
    project.cli("import", shipped.bundle, **trust)
    before = project.files()
    gate = ("run", "--require-hits", "--on-miss", "error", "app.py", SIZES)
    run = project.cli(*gate, compiler=False, readonly=1, **trust)
    assert counted(run) == ({"graph_hits": 2}, {}, 2) and project.files() == before
    assert "passed: 0 direct hits, 2 entries of an earlier release confirmed by a trace and no miss" in run.stderr
    assert run.stderr.count("because the store is read-only. To upgrade them, run `preheat build") == 1


def test_only_a_process_that_can_sign_replaces_signed_entries(project, shipped):
    project.write(PROGRAM).cli("import", shipped.bundle)
    serving = {"compiler": False, "on_miss": "error", "trusted_keys": shipped.public_key}
    before = entries(project)
    unsigned = project.run("app.py", SIZES, **serving)
    assert counted(unsigned) == ({"graph_hits": 2}, {}, 2) and entries(project) == before
    assert "this process has no signing_key" in unsigned.stderr
    assert project.run("app.py", SIZES, signing_key=shipped.key, **serving).served == {"graph_hits": 2}
    assert project.run("app.py", SIZES, **serving).served == {"direct_hits": 2}
    assert len({entry.target for entry in entries(project).values() if entry.program}) == 1


def test_mega_cache_bytes_of_the_release_are_served(project, shipped):
    loading = f"torch.compiler.load_cache_artifacts(open({str(shipped.mega)!r}, 'rb').read())"
    run = project.write(PROGRAM).run("app.py", loading, SIZES, compiler=False, on_miss="error")
    assert counted(run) == ({"graph_hits": 2}, {}, 2)


def test_commands_open_all_that_the_release_wrote(upgraded, tmp_path):
    before = upgraded.files()
    assert " 0 damaged\n" in upgraded.cli("verify").stdout
    upgraded.cli("gc")
    assert upgraded.files() == before
    upgraded.cli("export", tmp_path / "all.bundle")
    upgraded.cli("import", tmp_path / "all.bundle", dir=tmp_path / "imported")
    upgraded.cli("push", remote=tmp_path / "remote", dir=tmp_path / "imported")
    upgraded.cli("pull", remote=tmp_path / "remote", dir=tmp_path / "pulled")
    copied = {it.key for it in DirectoryStore(tmp_path / "pulled").scan()}
    assert {it.key for it in DirectoryStore(upgraded.store).scan() if not it.key.startswith("jobs/")} <= copied
    assert upgraded.cli("stats", "--json").json["compiles"] == 7
    assert "x has size [3] (stored: [64])" in upgraded.cli("why").stdout
    assert "app.wave" in upgraded.cli("profile", "show", "--job", "app").stdout
    assert [it["text"][:9] for it in upgraded.cli("doctor", "--json").json if it["subject"] == "upgrade"] == [
        "9 entries"
    ]


def test_the_release_passes_over_new_records_and_keeps_its_own(upgraded, release, tmp_path):
    before = set(upgraded.files())
    upgraded.run("app.py", SIZES, "torch.compile(wave)(data(4).double())")
    versions = {(it.parts[-3], it.read_bytes()[3]) for it in set(upgraded.files()) - before if it.parts[-3] != "blobs"}
    assert versions == {("entries", 2), ("graphs", 2), ("kernels", 2), ("jobs", 1), ("profiles", 1)}
    old, code = release(upgraded.store), upgraded.files("entries", "graphs", "kernels", "blobs")
    run = old.run("app.py", SIZES, compiler=False, strict=0, on_miss="error")
    assert run.served == {"direct_hits": 2} and "upgrade preheat" in run.warnings[0]
    assert " 0 damaged, 7 from a later release left alone" in old.cli("verify").stdout
    for file in upgraded.files("blobs"):
        os.utime(file, (0, 0))
    old.cli("gc")
    assert upgraded.files("entries", "graphs", "kernels", "blobs") == code
    assert "graph_hits" in json.loads(old.cli("stats", "--json").stdout)
    upgraded.cli("export", tmp_path / "new.bundle")
    assert "from a later release" in old.cli("import", tmp_path / "new.bundle", check=False).stderr


def rewritten(project, kind, **fields):
    """Changes the fields of each record of a kind, as a later release might have written them."""
    for file in project.files(kind):
        data = file.read_bytes()
        changed = data[:4] + msgspec.msgpack.encode(msgspec.msgpack.decode(data[4:]) | fields)
        file.unlink()
        file.with_name(of_content(changed)).write_bytes(changed)
    return project.files(kind)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"requires": ["warp-drive"]}, "it requires warp-drive, which this preheat does not know"),
        ({"recorder": records.RECORDER + 1, "body": "0" * 64}, f"it was made by recorder {records.RECORDER + 1}"),
        ({"recorder": records.RECORDER + 1, "action": "fly"}, f"it was made by recorder {records.RECORDER + 1}"),
    ],
)
def test_entry_of_a_later_release_is_an_explained_miss_and_is_kept(project, fields, reason):
    project.write(PROGRAM).run("app.py", "sizes(64)")
    later = rewritten(project, "entries", **fields)
    assert counted(project.run("app.py", "sizes(64)")) == ({"graph_hits": 1}, {"release": 1}, 0)
    assert reason in project.why() and set(later) < set(project.files("entries"))
    assert project.run("app.py", "sizes(64)").served == {"direct_hits": 1}


def test_graph_and_kernel_with_an_unknown_requirement_are_built_again(project):
    project.write(PROGRAM).run("app.py", "sizes(64)")
    shutil.rmtree(project.store / "v1" / "entries")
    later = [*rewritten(project, "graphs", requires=["warp-drive"]), *rewritten(project, "kernels", requires=["tea"])]
    run = project.run("app.py", "sizes(64)", TORCHINDUCTOR_CACHE_DIR=project.root / "empty")
    assert (run.served, run.misses, run.report["kernels_built"]) == ({"compiles": 1}, {"release": 1}, 1)
    assert "it requires warp-drive" in project.why() and "it requires tea" in project.why()
    assert all(file.exists() for file in later)


def test_record_names_what_its_target_requires():
    kernel = records.Kernel(target=Target("", "", "", threads=2))
    assert records.decode(records.encode(kernel), records.Kernel).requires == ["threads"]
