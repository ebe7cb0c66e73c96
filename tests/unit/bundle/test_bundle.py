"""What goes into a bundle, and what comes out. The records are made up, so nothing here compiles."""

import dataclasses
import json
import threading

import pytest
from support.bundles import HERE, everything, key_pair, stored_frame, stored_profile

import preheat
from preheat import bundle, process
from preheat.bundle import BundleError, KindError, container
from preheat.entry.records import Entry, Quarantine
from preheat.host import stores
from preheat.testing import Tier

pytestmark = [pytest.mark.usefixtures("preheat_sandbox"), pytest.mark.preheat(remote=False, strict=True, job="one")]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.bundle"


def counted(keys):
    return {kind: len(held) for kind, held in keys.items()}


def test_a_store_arrives_byte_for_byte(preheat_sandbox, file):
    frame = stored_frame("a")
    stored_profile("one")
    keys = bundle.export(file)
    assert counted(keys) == {"autotune": 1, "entries": 1, "graphs": 1, "kernels": 1, "profiles": 1}
    assert keys["entries"] == [frame]
    there = preheat_sandbox.on_new_machine(lambda: bundle.load(file))
    assert there.value == keys and everything(there.local) == everything(preheat_sandbox.local)
    there.local.reset()
    preheat_sandbox.on_new_machine(lambda: bundle.load(file.read_bytes()), local=there.local)
    assert there.local.counts().puts == 0


def test_the_same_content_gives_the_same_bytes_however_it_was_gathered(preheat_sandbox, file, tmp_path):
    stored_frame("a"), stored_frame("b")
    bundle.export(whole := tmp_path / "whole")
    for name in "ba":
        preheat_sandbox.on_new_machine(lambda name=name: (stored_frame(name), bundle.save(file)))
    assert file.read_bytes() == whole.read_bytes() == bundle.to_bytes()[0]


def test_saving_again_packs_only_what_is_new(preheat_sandbox, file, monkeypatch):
    first = stored_frame("a")
    old_record, old_blobs = preheat_sandbox.local.get(first), preheat_sandbox.local.keys("blobs")
    bundle.save(file)
    second, packed, compress = stored_frame("b"), [], container.compress
    monkeypatch.setattr(container, "compress", lambda data: packed.append(data) or compress(data))
    for key in old_blobs:
        preheat_sandbox.local.delete(key)
    assert sorted(bundle.save(file)["entries"]) == sorted([first, second])
    assert preheat_sandbox.local.get(second) in packed and old_record not in packed
    assert len(preheat_sandbox.on_new_machine(lambda: bundle.load(file)).local.keys("blobs")) == 2 * len(old_blobs)
    assert bundle.export(file, kinds="autotune", replace=True).keys() == {"autotune"}


def test_writers_of_one_file_do_not_lose_each_other_s_work(file):
    recorders = []
    for name in "abcdef":
        with bundle.Recorder() as recorder:
            stored_frame(name)
        recorders.append(recorder)
    threads = [threading.Thread(target=bundle.save, args=[file], kwargs={"recorder": each}) for each in recorders]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(bundle.inspect(file).keys["entries"]) == 6 and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("readonly", [False, True])
def test_load_run_save_keeps_what_was_loaded_and_never_used(preheat_sandbox, readonly):
    used, _ = stored_frame("used"), stored_frame("unused")
    data, keys = bundle.to_bytes()

    def load_run_save():
        bundle.load(data)
        assert list(stores.current().find(Entry, used.split("/")[1]).records) == [used]
        process.note_use(used)
        assert not bundle.recorder().has_new()
        return bundle.to_bytes()

    there = preheat_sandbox.on_new_machine(load_run_save, readonly=readonly)
    assert there.value == (data, keys) and bool(there.local.keys()) != readonly


def test_a_recorder_holds_each_thing_once_and_knows_what_is_new():
    whole = bundle.recorder()
    assert whole.keys() == {} and not whole.has_new()
    outer = stored_frame("outer")
    with bundle.Recorder() as scoped:
        inner = stored_frame("inner")
        process.note_use(inner)
        assert bundle.recorder() is scoped and scoped.has_new()
        assert bundle.to_bytes()[1]["entries"] == [inner] == scoped.keys()["entries"]
        process.note_use(inner)
        profile = stored_profile("one")
        assert not scoped.has_new() and scoped.keys()["profiles"] == [profile]
    stored_frame("later")
    assert scoped.keys()["entries"] == [inner] and not scoped.has_new()
    assert bundle.recorder() is whole and whole.has_new() and {outer, inner} < set(whole.keys()["entries"])
    whole.clear()
    assert whole.keys() == {} and not whole.has_new()


def test_a_failed_save_leaves_everything_new(tmp_path):
    stored_frame("a")
    with pytest.raises(BundleError, match=r"cannot write .*absent/x: No such file"):
        bundle.save(tmp_path / "absent" / "x")
    assert bundle.recorder().has_new()


def test_a_job_takes_what_it_used_with_its_graphs_kernels_and_profiles(preheat_sandbox, file, tmp_path):
    shared, _, _ = stored_frame("shared"), stored_frame("only one's"), stored_profile("one")
    preheat.configure(job="two")
    profile = stored_profile("two")
    preheat_sandbox.reset()
    process.note_use(shared), process.note_use(shared)
    assert preheat_sandbox.local.counts().puts == 1
    keys = bundle.export(file, jobs="two")
    assert counted(keys) == {"autotune": 1, "entries": 1, "graphs": 1, "kernels": 1, "profiles": 1}
    assert (keys["entries"], keys["profiles"]) == ([shared], [profile])
    passed_on = preheat_sandbox.on_new_machine(lambda: (bundle.load(file), bundle.export(tmp_path / "b", jobs="two")))
    assert passed_on.value == (keys, keys)
    assert len(bundle.export(file, jobs=["one", "two"])["entries"]) == 2
    with pytest.raises(BundleError, match="nothing of the job 'three'; its jobs are one, two"):
        bundle.export(file, jobs="three")


def test_targets_and_kinds_narrow_a_bundle_but_never_drop_a_quarantine(preheat_sandbox, file):
    frames = {label: stored_frame(label, label=label) for label in ("native", "x86-64-v2", "x86-64-v3")}
    stored_profile("one")
    keys = bundle.export(file, targets=["x86-64-v2", "x86-64-v3"])
    assert sorted(keys["entries"]) == sorted([frames["x86-64-v2"], frames["x86-64-v3"]])
    assert len(keys["kernels"]) == 2 and len(keys["profiles"]) == 1
    program = dict(stores.current().every(Entry))[frames["native"]].program
    stores.current().publish(program, Quarantine(name="native", finding="wrong"), {})
    assert counted(bundle.export(file, kinds=["entries"], replace=True)) == {"entries": 3, "quarantine": 1}
    with pytest.raises(BundleError, match="built for 'x86-64-v4'; there is native, x86-64-v2, x86-64-v3"):
        bundle.export(file, targets="x86-64-v4")
    with pytest.raises(KindError, match="no artifact kind 'kernel'; the kinds are entries, graphs, kernels"):
        bundle.export(file, kinds="kernel")


def test_damage_in_the_store_stays_out_of_the_bundle(preheat_sandbox, file):
    stored_frame("broken")
    for key in preheat_sandbox.local.keys("blobs"):
        preheat_sandbox.local.put(key, b"junk")
    whole = stored_frame("whole")
    preheat.configure(strict=False)
    with pytest.warns(preheat.PreheatWarning, match="leaves out 3 of the store's records"):
        assert bundle.export(file)["entries"] == [whole]
    assert bundle.inspect(file).runs_here


def test_import_mends_damage_in_the_store(preheat_sandbox):
    stored_frame("a")
    data, before = bundle.to_bytes()[0], everything(preheat_sandbox.local)
    for key in before:
        preheat_sandbox.local.put(key, b"junk")
    bundle.load(data)
    assert everything(preheat_sandbox.local) == before


def test_export_never_writes_over_another_file_unasked(file):
    with pytest.raises(BundleError, match="has nothing to export"):
        bundle.export(file)
    assert not file.exists()
    stored_frame("a")
    file.write_text("my thesis")
    with pytest.raises(BundleError, match=r"it is not a preheat bundle; .*--replace"):
        bundle.export(file)
    assert file.read_text() == "my thesis" and list(file.parent.iterdir()) == [file]
    with pytest.raises(BundleError, match="not a regular file"):
        bundle.export(file.parent)


@pytest.mark.parametrize(
    ("needs", "why"),
    [
        ({"cpu": ("avx9000",)}, "this CPU lacks avx9000"),
        ({"torch": "1.0 (abc)"}, "built for torch 1.0 (abc), and this is"),
        ({"python": "cpython-27"}, "built for Python cpython-27"),
        ({"libraries": ("GLIBC_9.9",)}, "they lack GLIBC_9.9"),
        ({"gpu": "Voodoo"}, "built for GPU Voodoo"),
        ({"threads": 997}, "built for a thread count of 997"),
    ],
)
def test_inspect_says_why_a_bundle_will_not_run_here(needs, why):
    stored_frame("a", **needs)
    stored_frame("b")
    summary = bundle.inspect(bundle.to_bytes()[0])
    assert not summary.runs_here and len(summary.problems) == 1 and why in summary.problems[0]
    stored_frame("a", label="x86-64-v2")
    both = bundle.inspect(bundle.to_bytes()[0])
    assert both.runs_here and both.problems == [] and both.jobs == ["one"]
    assert [(build.frames, bool(build.problems)) for build in both.builds] == [(["b"], 0), (["a"], 0), (["a"], 1)]
    assert json.loads(json.dumps(dataclasses.asdict(both)))["builds"][0]["torch"] == HERE["torch"]


def register_vocabulary():
    restored = {}
    bundle.register_kind(
        "vocabulary",
        encode=lambda words: json.dumps(words).encode(),
        restore=lambda key, data: restored.update({key: json.loads(data)}),
    )
    return restored


@pytest.mark.parametrize("readonly", [False, True])
def test_a_user_s_kind_travels_and_its_last_content_counts(preheat_sandbox, file, readonly):
    preheat.configure(readonly=readonly)
    restored = register_vocabulary()
    bundle.record("vocabulary", "en/../?", ["old"])
    bundle.record("vocabulary", "fr", ["un"])
    assert bundle.save(file) == {"vocabulary": ["en/../?", "fr"]} == bundle.recorder().keys()
    bundle.record("vocabulary", "fr", ["un"])
    assert not bundle.recorder().has_new()
    bundle.record("vocabulary", "en/../?", ["new"])
    assert bundle.recorder().has_new() and restored == {}
    bundle.save(file)
    there = preheat_sandbox.on_new_machine(lambda: bundle.load(file), readonly=False)
    assert restored == {"en/../?": ["new"], "fr": ["un"]} and "vocabulary" in bundle.kinds()
    restored.clear()
    restarted = preheat_sandbox.on_new_machine(lambda: bundle.restore("vocabulary"), local=there.local)
    assert restarted.value == ["en/../?", "fr"] and restored == {"en/../?": ["new"], "fr": ["un"]}


def test_duplicate_and_unknown_kinds_are_clear_errors():
    register_vocabulary()
    bundle.register_kind("raw", restore=print)
    for attempt, message in [
        (register_vocabulary, "'vocabulary' is already registered"),
        (lambda: bundle.register_kind("entries", restore=print), "'entries' is already registered"),
        (lambda: bundle.register_kind("../x", restore=print), "cannot be named '../x'"),
        (lambda: bundle.record("grammar", "en", b""), "'grammar' is not registered"),
        (lambda: bundle.restore("grammar"), "'grammar' is not registered"),
        (lambda: bundle.record("kernels", "k", b""), "recorded and restored by preheat itself"),
        (lambda: bundle.record("raw", "k", "text"), "must be bytes once encoded, not str"),
    ]:
        with pytest.raises(KindError, match=message):
            attempt()


def test_a_kind_that_is_unknown_or_fails_to_restore_imports_nothing():
    with preheat.testing.Sandbox():
        register_vocabulary()
        bundle.record("vocabulary", "en", ["a"])
        stored_frame("a")
        data, _ = bundle.to_bytes()
    with pytest.raises(KindError, match="'vocabulary' is not registered"):
        bundle.load(data)
    bundle.register_kind("vocabulary", restore=lambda key, data: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bundle.load(data)
    assert everything(stores.current().local) == {} and bundle.recorder().keys() == {}


def test_a_signed_bundle_is_served_under_trusted_keys_and_stays_signed(preheat_sandbox, file, tmp_path):
    private, public = key_pair(tmp_path / "key")
    frame = stored_frame("a")
    preheat.configure(signing_key=private)
    bundle.export(file)
    assert bundle.inspect(file).signed_by == public and file.read_bytes() == bundle.to_bytes()[0]

    def serve(source):
        bundle.load(source)
        listing = stores.current().find(Entry, frame.split("/")[1])
        assert list(listing.records) == [frame] and not listing.faults
        return bundle.to_bytes()[0]

    preheat.configure(signing_key=None)
    passed_on = preheat_sandbox.on_new_machine(lambda: serve(file), trusted_keys=public).value
    # Its own signature is gone with the key, but those of its records are not.
    store = preheat_sandbox.on_new_machine(lambda: bundle.load(passed_on)).local
    found = preheat_sandbox.on_new_machine(
        lambda: stores.current().find(Entry, frame.split("/")[1]), local=store, trusted_keys=public
    )
    assert list(found.value.records) == [frame]


def test_a_signature_never_covers_what_a_stranger_put_there(preheat_sandbox, file, tmp_path):
    private, public = key_pair(tmp_path / "key")
    stored_frame("unsigned")
    bundle.export(file)
    before = file.read_bytes()
    preheat.configure(signing_key=private, trusted_keys=public, strict=False)
    signed = stored_frame("signed")
    with pytest.raises(BundleError, match="what it holds cannot be signed"):
        bundle.export(file)
    assert file.read_bytes() == before
    with pytest.warns(preheat.PreheatWarning, match="not signed by a trusted key"):
        assert bundle.export(file, replace=True)["entries"] == [signed]
    preheat.configure(signing_key=None)
    with pytest.raises(BundleError, match="no signing_key to sign it again"):
        bundle.export(file)


def test_a_store_that_fails_at_any_write_is_left_as_it_was(preheat_sandbox):
    stored_frame("a")
    first, _ = bundle.to_bytes()
    stored_frame("b")
    both, _ = bundle.to_bytes()
    for kind in ("blobs", "autotune", "graphs", "jobs", "kernels", "entries"):
        store = Tier()

        def load_both(store=store, kind=kind):
            bundle.load(first)
            before = everything(store)
            store.fail(OSError("disk full"), on="put", kind=kind)
            with pytest.raises(BundleError, match="nothing was imported, because the store failed: disk full"):
                bundle.load(both)
            return before

        assert preheat_sandbox.on_new_machine(load_both, local=store).value == everything(store)
