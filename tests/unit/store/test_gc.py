"""Eviction takes what was used least recently, and never leaves a record without its blobs."""

import json
import os
import random
import threading
import time

import pytest
from support.servers import entry, load

import preheat
from preheat import process
from preheat.cli import main
from preheat.entry import records
from preheat.entry.digest import of_content
from preheat.entry.records import Entry, Kernel, Quarantine, Record, Tuning
from preheat.entry.target import Target
from preheat.errors import Gone
from preheat.host import stores
from preheat.store import DirectoryStore, MemoryStore, Signer, eviction, gc
from preheat.store.cache import Cache
from preheat.store.objects import blob_key
from preheat.store.verify import verify

DAY = 86400


def heavy(name):
    return entry(name, random.Random(name).randbytes(10_000))


def age(store, seconds):
    for file in filter(os.path.isfile, store.root.rglob("*")):
        os.utime(file, (file.stat().st_mtime - seconds,) * 2)


def names(store):
    return sorted(record.name for _, record in Cache(store).every(Entry))


def size(store):
    return sum(item.size for item in store.scan())


def test_least_recently_used_goes_first_with_all_that_is_only_its_own(machines):
    Signer.generate().save("key")
    cache, keys = machines.new(signing_key="key"), {}
    for name in "abcd":
        record, blobs = heavy(name)
        cache.publish(name, Kernel(blobs=[record.program], target=Target("", "", "")), blobs)
        cache.publish(record.program, Tuning(files={name: b""}), {})
        keys[name] = cache.publish(name, record, blobs)
        age(cache.local, 10)
    process.note_use(keys["a"])
    before = size(cache.local)
    result = gc(cache.local, max_size=25_000)
    assert names(cache.local) == ["a", "d"] and verify(cache.local).damaged == {}
    kinds = [item.key.partition("/")[0] for item in cache.local.scan()]
    assert [kinds.count(kind) for kind in ("kernels", "autotune", "signatures", "blobs")] == [2, 2, 6, 5]
    assert (result.records, result.remaining_bytes, result.freed_bytes) == (
        6,
        size(cache.local),
        before - size(cache.local),
    )


def test_command_evicts_by_age_and_a_dry_run_changes_nothing(machines, capsys):
    cache = machines.new()
    cache.publish("k", *heavy("old"))
    cache.publish("p", Quarantine(name="old", finding="wrong"), {})
    age(cache.local, 31 * DAY)
    cache.publish("k", *heavy("new"))
    for flags, left in ((["--dry-run"], ["new", "old"]), ([], ["new"])):
        assert main(["gc", "--max-age", "30d", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["records"] == 1 and names(cache.local) == left
    assert cache.store.list("quarantine/p") and verify(cache.local).damaged == {}


def test_orphans_and_leftovers_go_once_no_write_can_be_using_them(machines):
    store = machines.new().local
    key = stores.current().publish("k", *heavy("a"))
    store.put(*Signer.generate().sign_record(key))
    store.delete(key)
    (store.root / "entries/k/.tmp-killed").write_text("")
    with stores.lease("k"):
        pass
    assert gc(store).orphans == 0 and any(store.root.glob("leases/*/*")) and any(store.leftovers())
    age(store, DAY)
    assert gc(store).orphans == 4 and list(store.root.glob("*/*")) == []


def test_blobs_of_unknown_kinds_and_later_releases_are_kept(tmp_path):
    class Novel(Record, frozen=True, kw_only=True):
        kind = "novel"
        more: int = 0

    store = DirectoryStore(tmp_path / "store")
    Cache(store).publish("k", Novel(blobs=[of_content(b"x")], more=1), {of_content(b"x"): b"x"})
    age(store, DAY)
    assert gc(store).freed_bytes == 0
    later = records.MAGIC + bytes([records.VERSION + 1])
    store.put(f"entries/k/{of_content(later)}", later)
    store.put(blob_key(of_content(b"y")), b"perhaps the later record's")
    age(store, DAY)
    assert gc(store).freed_bytes == 0


def test_any_store_can_be_collected():
    cache = Cache(MemoryStore())
    for name in "abc":
        cache.publish("k", *heavy(name))
    assert gc(cache.store, max_size=15_000).records == 2 and names(cache.store) == ["c"]


def test_store_stays_within_max_size_and_is_scanned_only_when_past_it(machines, monkeypatch):
    scans, real = [], eviction.gc
    monkeypatch.setattr(eviction, "gc", lambda *arguments: scans.append(1) or real(*arguments))
    folder = machines.new().local.folder
    for number in range(12):
        cache = machines.new(dir=folder, max_size="100kB")
        cache.publish("k", *heavy(f"{number:02}"))
        preheat.flush()
        assert size(cache.local) <= 100_000 and (number > 8 or not scans)
    assert 1 <= len(scans) <= 2 and names(cache.local)[-8:] == [f"{number:02}" for number in range(4, 12)]


def test_reader_of_an_evicted_entry_misses_without_a_warning(machines):
    cache = machines.new()
    cache.publish("k", *heavy("a"))
    [record] = cache.find(Entry, "k").records.values()
    gc(cache.local, max_size=0)
    with pytest.raises(Gone) as caught:
        cache.blob(record.program)
    stores.report_fault(caught.value)
    assert machines.warnings == []


@pytest.mark.parametrize("collects", ["before the record is written", "around the whole write"])
def test_writer_keeps_the_blobs_that_it_shares_with_an_evicted_entry(tmp_path, monkeypatch, collects):
    store, other = DirectoryStore(tmp_path / "store"), DirectoryStore(tmp_path / "store")
    Cache(store).publish("k", *entry("old", b"same program"))
    age(store, DAY)
    new = entry("new", b"same program")
    if collects == "around the whole write":
        scan = eviction._Inventory
        monkeypatch.setattr(eviction, "_Inventory", lambda it: (scan(it), Cache(other).publish("k", *new))[0])
        gc(store, max_age=100)
    else:
        put = store.put
        store.put = lambda key, data: (key.startswith("entries") and gc(other, max_age=100), put(key, data))
        Cache(store).publish("k", *new)
    assert names(store) == ["new"] and verify(store).damaged == {}


def test_collecting_beside_writers_leaves_no_damage(machines):
    cache, done = machines.new(), threading.Event()
    cache.local.create()

    def collect():
        while not done.is_set():
            evicted.append(gc(DirectoryStore(cache.local.folder), max_size=30_000).records)
            time.sleep(0)

    evicted, collectors = [], [threading.Thread(target=collect) for _ in range(2)]
    for thread in collectors:
        thread.start()
    try:
        for number in range(150):
            cache.publish("k", *entry(str(number), random.Random(number % 7).randbytes(10_000)))
    finally:
        done.set()
        for thread in collectors:
            thread.join()
    assert sum(evicted) > 0 and verify(cache.local).damaged == {}
    assert len(load(cache, "k")) == len(names(cache.local)) and machines.warnings == []
