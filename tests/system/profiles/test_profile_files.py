"""Profile files from another release, and odd ones in a process with little memory."""

import os
import resource
import subprocess
import sys

from support.profiles import busy_run
from support.released import unpack

from preheat import profile
from preheat.profile.storage import ProfileStore
from preheat.store.cache import Cache
from preheat.store.directory import DirectoryStore

RELEASE = """
import sys
from preheat.profile import file, storage
from preheat.store import DirectoryStore
from preheat.store.cache import Cache
folder = sys.argv[1]
ours, theirs = (storage.Shelf(Cache(DirectoryStore(f"{folder}/{it}")), "app", "") for it in ("ours", "theirs"))
assert ours.load() == file.read(f"{folder}/ours.json") and not ours.faults
file.write(ours.load(), f"{folder}/theirs.json")
theirs.add(ours.load())
"""


def test_first_release_and_this_one_open_each_other_s_profiles_whole(tmp_path):
    large = profile.merge(*(busy_run(it, "fg", rows=200) for it in range(8)))
    ours, theirs = (ProfileStore(Cache(DirectoryStore(tmp_path / it)), "app", "") for it in ("ours", "theirs"))
    ours.add(large)
    profile.write(large, tmp_path / "ours.json")
    environment = os.environ | {"PYTHONPATH": str(unpack("9d841ec", tmp_path))}
    subprocess.run([sys.executable, "-c", RELEASE, tmp_path], env=environment, check=True)
    assert profile.read(tmp_path / "theirs.json") == theirs.load() == large
    before = theirs.keys()
    theirs.abridge_older()
    assert theirs.load() == large and len(theirs.keys()) == 1 and theirs.keys() != before


def test_large_file_of_empty_lists_is_refused_in_little_memory(tmp_path):
    file = tmp_path / "p.json"
    file.write_text('{"format": "preheat-profile", "version": 1, "frames": [' + "[]," * 20_000_000 + "[]]}")
    shown = subprocess.run(
        [sys.executable, "-m", "preheat", "profile", "show", file],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    file.unlink()
    assert (shown.returncode, shown.stderr) == (1, f"preheat: {file}: at frames[0]: expected `object`, got `array`\n")
