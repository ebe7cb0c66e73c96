"""What every store promises, on each real back end."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat.store import MemoryStore, StoreError, open_store


# The last three are skipped unless their programs are on PATH.
@pytest.fixture(params=["memory", "directory", "redis", "cluster", "sentinel", "s3", "valkey", "seaweedfs", "azurite"])
def store(request, empty_remote, machines):
    if request.param == "memory":
        return MemoryStore()
    machines.use(variables := empty_remote(request.param))
    return open_store(variables["PREHEAT_REMOTE"])


def test_empty_store_has_nothing(store):
    assert (store.get("entries/a/b"), store.list("entries/a"), list(store.scan())) == (None, [], [])
    store.delete("entries/a/b")


def test_store_agrees_with_a_dictionary(store):
    rng, model = random.Random(0), {}
    # Names that start alike, as a listing by prefix would confuse them.
    kinds, groups = ("blobs", "entries", "entries_2"), ("a", "ab")
    for _ in range(120):
        group = f"{rng.choice(kinds)}/{rng.choice(groups)}"
        key = f"{group}/{rng.choice(['x', 'xy', 'X-_9'])}"
        match rng.randrange(5):
            case 0 | 1:
                model[key] = rng.randbytes(rng.choice([0, 1, 300]))
                store.put(key, model[key])
            case 2:
                model.pop(key, None)
                store.delete(key)
            case 3:
                assert store.get(key) == model.get(key)
            case 4:
                assert store.list(group) == sorted(it for it in model if it.startswith(f"{group}/"))
    assert sorted(item[:2] for item in store.scan()) == sorted((key, len(data)) for key, data in model.items())
    assert {item.key for item in store.scan("entries")} == {key for key in model if key.startswith("entries/")}


def test_large_object_comes_back_whole(store):
    data = random.Random(0).randbytes(12 * 2**20)
    store.put("blobs/ab/large", data)
    assert store.get("blobs/ab/large") == data


def test_readers_see_all_of_a_write_or_none(store):
    versions = [bytes([number]) * 100_000 for number in range(8)]

    def write_and_read(data):
        store.put("entries/a/b", data)
        return store.get("entries/a/b")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions)) <= set(versions)


def test_listings_go_past_one_page(store):
    keys = [f"entries/many/{number:04}" for number in range(1010)]
    for key in keys:
        store.put(key, b"")
    assert store.list("entries/many") == sorted(item.key for item in store.scan()) == keys


@pytest.mark.parametrize("key", ["../../x", "entries/../x", "entries/a", "entries/a/b/c", "/entries/a", "entries/*/b"])
def test_what_is_not_a_key_is_refused(store, key):
    for request in (store.get, store.delete, lambda key: store.put(key, b"")):
        with pytest.raises(StoreError, match="not a store key"):
            request(key)
