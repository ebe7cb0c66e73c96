"""Servers on loopback, as fixtures, and records to fill stores with. The benchmarks start the same servers."""

import contextlib
import os
import shutil
import sys
import uuid
import warnings
from pathlib import Path

import pytest

import preheat
from preheat import process
from preheat.entry.digest import of_content
from preheat.entry.records import RECORDER, Action, Entry
from preheat.entry.target import Target
from preheat.host import stores

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import servers as real_servers
from servers import HOST, broken_server, fake_server, free_port, s3_server, s3_variables, serving

__all__ = ["HOST", "broken_server", "fake_server", "free_port", "redis_server", "s3_variables", "serving"]


def redis_server(*options):
    if shutil.which("redis-server") is None:
        pytest.skip("there is no redis-server on PATH")
    return real_servers.redis_server(*options)


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as variables:
        yield variables["PREHEAT_REMOTE"]


@pytest.fixture(scope="session")
def s3():
    with s3_server() as variables:
        yield variables


@pytest.fixture
def empty_remote(request, tmp_path):
    """Gives the variables for an empty remote store of a kind."""

    def variables(kind):
        if kind in ("cluster", "sentinel", "valkey"):
            return {"PREHEAT_REMOTE": f"{request.getfixturevalue(f'{kind}_url')}?prefix={uuid.uuid4().hex}"}
        if kind in ("seaweedfs", "azurite"):
            found = request.getfixturevalue(kind)
            return found | {"PREHEAT_REMOTE": found["PREHEAT_REMOTE"].replace("/preheat", f"/{uuid.uuid4().hex}")}
        if kind == "redis":
            return {"PREHEAT_REMOTE": f"{request.getfixturevalue('redis_url')}?prefix={uuid.uuid4().hex}"}
        if kind == "s3":
            return request.getfixturevalue("s3") | {"PREHEAT_REMOTE": f"s3://cache/{uuid.uuid4().hex}"}
        return {"PREHEAT_REMOTE": str(tmp_path / "remote")}

    return variables


class Machines:
    """Makes this process a new one, as far as stores, counters and warnings go."""

    def __init__(self, root, patch, caught, stack):
        self.root = root
        self.patch = patch
        self.caught = caught
        self.stack = stack
        self.count = 0

    def use(self, variables):
        for name, text in variables.items():
            self.patch.setenv(name, text) if text else self.patch.delenv(name, raising=False)

    def new(self, **chosen):
        """Returns the cache. The local store is empty, unless ``dir`` names an earlier one."""
        finish_uploads()
        self.count += 1
        self.caught.clear()
        self.stack.enter_context(process.new_machine())
        # Tests are not timed, so only those about timeouts have a short one.
        preheat.configure(**{"dir": self.root / f"machine{self.count}", "timeout": 30} | chosen)
        return stores.current()

    @property
    def warnings(self):
        return [str(it.message) for it in self.caught if it.category is preheat.PreheatWarning]


@pytest.fixture
def machines(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PREHEAT_", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        stack.enter_context(process.new_machine())
        yield Machines(tmp_path, monkeypatch, caught, stack)
        with contextlib.suppress(preheat.PreheatWarning):
            finish_uploads()


def finish_uploads():
    for remote in stores.Stores.get().remotes:
        remote.uploads.finish()


@contextlib.contextmanager
def tiers_replaced(local, remote):
    """Puts these stores in place of the machine's, and keeps its settings and counters."""
    state = stores.Stores.get()
    before = dict(vars(state))
    state.remotes = []
    stores.replace_tiers(local, remote)
    try:
        yield
    finally:
        used = state.remotes
        vars(state).update(before)
        for each in used:
            each.uploads.finish()


def before_flush(save):
    type("Pending", (process.State,), {"save": staticmethod(save)}).get()


def entry(name, program=None):
    """An entry that runs nothing, and its blobs."""
    body, program = f"guards of {name}".encode(), program or f"program of {name}".encode()
    blobs = {of_content(data): data for data in (body, program, b"a shared kernel")}
    fields = {"name": name, "action": Action.RUN, "code": "", "target": Target("", "", ""), "created": 0}
    fields["recorder"] = RECORDER
    return Entry(**fields, blobs=list(blobs), body=of_content(body), program=of_content(program)), blobs


def load(cache, lookup):
    """Looks entries up and uses each, as a frame would. Returns their programs."""
    if not cache.find(Entry, lookup).records:
        cache.fetch(Entry, lookup)
    listing, programs = cache.find(Entry, lookup), []
    for fault in listing.faults:
        stores.report_fault(fault)
    for key, record in listing.records.items():
        try:
            cache.blob(record.body)
            cache.used(key)
            programs.append([cache.blob(blob) for blob in record.blobs][1])
        except preheat.store.StoreError as fault:
            stores.report_fault(fault)
    return sorted(programs)
