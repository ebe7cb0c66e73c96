"""Runs an earlier release of preheat, taken from the repository's history."""

import compileall
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from support import Project


def unpack(commit, folder):
    """Returns the folder that holds the commit's package."""
    if shutil.which("git") is None:
        pytest.skip("git is needed to get the released code")
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the released code needs a clone that has commit {commit}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder / "src", quiet=2)
    return folder / "src"


class ReleasedProject(Project):
    """A project whose programs and commands import preheat from `source`."""

    def __init__(self, root, torch_cache, fork_server, source):
        super().__init__(root, torch_cache, fork_server)
        self.source = source
        # A fork does not read PYTHONPATH, but looks in the program's folder first.
        (self.folder / "preheat").symlink_to(source / "preheat")

    def environment(self, compiler=True, **variables):
        return super().environment(compiler, PYTHONPATH=self.source, **variables)
