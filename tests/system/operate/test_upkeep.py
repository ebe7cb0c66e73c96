"""`preheat rm`, and folders that Kubernetes or a team has opened to a group. Nothing here imports torch."""

import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import msgspec
import pytest
from support.servers import entry, finish_uploads, load

from preheat.cli import doctor, main
from preheat.entry.records import Action, Entry, Graph
from preheat.store import DirectoryStore, open_store
from preheat.store.cache import Cache
from preheat.store.leases.file_lock import FileLock
from preheat.store.leases.lease import Claim
from preheat.store.verify import verify

NAMES = ["app.Model.forward", "app.Model.step", "app.helper", "lib.Model.forward"]
GROUP = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users and groups")


def fill(cache):
    for name in NAMES:
        record, blobs = entry(name, b"shared" if name.endswith("forward") else None)
        cache.publish("k", record, blobs)
        fields = {"program": record.program, "shape_guards": "", "mutated_inputs": [], "seconds": 0.0}
        cache.publish("g", Graph(target=record.target, blobs=record.blobs, **fields), blobs)
    finish_uploads()


def held(store):
    """Returns the names of the entries, and the number of programs that have a graph."""
    cache = Cache(store)
    return sorted(it.name for _, it in cache.every(Entry)), len({it.program for _, it in cache.every(Graph)})


@pytest.mark.parametrize(
    ("selectors", "gone", "graphs"),
    [
        (["app.helper"], [2], 2),
        (["app.Model.forward"], [0], 3),
        (["Model.forward"], [0, 3], 2),
        (["app.Model.*", "helper "], [0, 1, 2], 1),
        (["*"], [0, 1, 2, 3], 0),
    ],
)
def test_rm_removes_what_is_named_and_the_graphs_that_only_it_runs(machines, capsys, selectors, gone, graphs):
    fill(cache := machines.new())
    assert main(["rm", "--dry-run", *selectors]) == 0 and held(cache.local) == (NAMES, 3)
    assert "Would remove" in capsys.readouterr().out
    assert main(["rm", "--json", *selectors]) == 0
    assert sorted(it["name"] for it in json.loads(capsys.readouterr().out)) == [NAMES[it] for it in gone]
    assert held(cache.local) == ([it for index, it in enumerate(NAMES) if index not in gone], graphs)
    assert verify(cache.local).damaged == {}


def test_rm_takes_the_id_that_ls_shows(machines, capsys):
    fill(cache := machines.new())
    main(["ls"])
    [line] = [line for line in capsys.readouterr().out.splitlines() if "app.helper" in line]
    assert main(["rm", line.split()[0]]) == 0 and held(cache.local)[0] == [*NAMES[:2], NAMES[3]]


@pytest.mark.parametrize(
    ("words", "chosen", "message"),
    [
        (["app.helper", "elper"], {}, "no entry has the id or name elper, so nothing was removed"),
        ([""], {}, "no entry has"),
        (["app.helper"], {"readonly": True}, "is read-only"),
        (["app.helper", "--shared"], {}, "there is no remote store"),
        (["app.helper", "--dir", "absent"], {}, "there is no store at"),
    ],
)
def test_rm_that_cannot_do_all_does_nothing(machines, capsys, words, chosen, message):
    fill(cache := machines.new())
    machines.new(dir=cache.local.folder, **chosen)
    assert main(["rm", *words]) and message in capsys.readouterr().err and held(cache.local) == (NAMES, 3)


def test_rm_reaches_the_remote_only_when_told(machines, capsys, empty_remote):
    machines.use(variables := empty_remote("redis"))
    fill(cache := machines.new())
    remote = open_store(variables["PREHEAT_REMOTE"])
    assert main(["rm", "app.helper"]) == 0 and "--shared" in capsys.readouterr().out and held(remote) == (NAMES, 3)
    assert main(["rm", "--shared", "app.*"]) == 0 and held(remote) == held(cache.local) == (NAMES[3:], 1)


def test_ls_and_export_give_the_same_total(machines, capsys):
    fill(cache := machines.new())
    skip = msgspec.structs.replace(entry("app.skipped")[0], action=Action.SKIP, program=None, body=None, blobs=[])
    cache.publish("k", skip, {})
    assert main(["ls"]) == main(["export", "x.bundle"]) == 0
    printed = capsys.readouterr().out
    assert "5 entries in all; --all adds the 1 with no graph" in printed and "holds 5 entries" in printed


def test_killed_export_leaves_no_file(tmp_path):
    program = """
import os, pathlib, sys
from preheat.bundle import packer
with packer.replacing(pathlib.Path(sys.argv[1])) as stream:
    stream.write(bytes(10**5))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "x.bundle"]).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def mount_with_fs_group(volume):
    """Does to a volume what the kubelet does at each mount."""
    for path in (volume, *volume.rglob("*")):
        os.chown(path, -1, GROUP)
        path.chmod(path.stat().st_mode | 0o660 | (stat.S_ISGID | 0o110 if path.is_dir() else 0))


@as_root
def test_fs_group_is_foreseen_by_doctor_and_named_in_the_refusal(machines, tmp_path):
    machines.use({"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    (volume := tmp_path / "volume").mkdir()
    mount_with_fs_group(volume)
    machines.new(dir=volume / "store").publish("k", *entry("one"))
    assert "fsGroup" in next(doctor._store(has_torch=False)).text and machines.warnings == []
    mount_with_fs_group(volume)
    assert machines.new(dir=volume / "store") is None
    assert "fsGroup" in machines.warnings[0] and "PREHEAT_TRUST_DIR=1" in machines.warnings[0]
    assert load(machines.new(dir=volume / "store", trust_dir=True), "k") == [b"program of one"]
    assert [it.state for it in doctor._store(has_torch=False)] == ["ok"]


def as_member(user, action):
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.setgroups([GROUP]), os.setgid(user), os.setuid(user), os.umask(0o077)
            status = int(not action())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@as_root
@pytest.mark.parametrize("how", ["shared", "trusted"])
def test_members_of_a_group_share_leases_and_mark_each_others_entries(how):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, GROUP)
        os.chmod(folder, 0o2770)
        store, key = DirectoryStore(folder, **{how: True}), "entries/k/a"

        def claim():
            return FileLock(store, "k", 60).claim()

        assert as_member(60001, lambda: store.put(key, b"1") or claim() is Claim.TAKEN)
        os.utime(store.root / key, (0, 0))
        assert as_member(60002, lambda: claim() is Claim.BUSY and store.touch(key) and not store.put(f"{key}b", b""))
        assert store.item(key).last_used > 0
        # As the first release leaves a lease.
        Path(store.root, "leases/k/1.v1").chmod(0o600)
        assert as_member(60002, lambda: claim() is Claim.BUSY)
