"""A bad bundle is refused in one line, and the store is not written to."""

import contextlib
import hashlib
import io
import random
import struct
import tracemalloc

import msgspec
import pytest
import zstandard
from support.bundles import everything, key_pair, stored_frame

import preheat
from preheat import bundle
from preheat.bundle import BundleError, megacache
from preheat.bundle.container import Reader
from preheat.store.verify import verify

pytestmark = pytest.mark.preheat(remote=False, strict=True)


@pytest.fixture
def good(preheat_sandbox):
    stored_frame("a")
    data, _ = bundle.to_bytes()
    preheat_sandbox.local.clear()
    return data


@pytest.fixture
def refusal(preheat_sandbox):
    def refusal(data, **options):
        with pytest.raises(BundleError) as caught:
            bundle.load(data, **options)
        assert "\n" not in str(caught.value) and len(str(caught.value)) < 400
        assert preheat_sandbox.local.counts().puts == 0
        return str(caught.value)

    return refusal


def frames_of(data):
    reader = Reader(io.BytesIO(data))
    return {key: reader.frame(key) for key in reader.members}


def index_of(frames):
    sizes = {key: zstandard.frame_content_size(frame) for key, frame in frames.items()}
    return [[key, len(frame), sizes[key], hashlib.sha256(frame).digest()] for key, frame in frames.items()]


def assembled(body, index, seal=b"", version=1):
    """The format written out a second time, with the checksum right whatever the parts hold."""
    header = b"PHBUNDLE" + bytes([version])
    checksum = hashlib.sha256(header + index + seal).digest()
    return header + body + index + seal + struct.pack(">QH", len(index), len(seal)) + checksum + b"PHEND"


def forged(frames, index=None, **options):
    frames = dict(sorted(frames.items()))
    listed = zstandard.compress(msgspec.msgpack.encode(index or index_of(frames)), 9)
    return assembled(b"".join(frames.values()), listed, **options)


def blob(data):
    digest = hashlib.sha256(data).hexdigest()
    return {f"blobs/{digest[:2]}/{digest}": zstandard.compress(data)}


def test_the_format_is_as_documented(good):
    assert forged(frames_of(good)) == good


def test_every_cut_is_refused(good, refusal):
    assert "it is empty" in refusal(b"")
    for length in range(1, len(good)):
        assert "cut short" in refusal(good[:length])
    assert "its end was altered" in refusal(good + b"\n")


def test_a_change_to_any_byte_is_refused(good, refusal):
    for position in range(len(good)):
        refusal(good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :])


def test_a_newer_format_asks_for_an_upgrade(good, refusal):
    assert "it has format 2, and this preheat reads up to 1; upgrade" in refusal(forged(frames_of(good), version=2))
    record = b"PHR\x09anything"
    newer = {f"entries/x/{hashlib.sha256(record).hexdigest()}": zstandard.compress(record)}
    assert "from a later release" in refusal(forged(frames_of(good) | newer))


@pytest.mark.parametrize(
    "path",
    ["../../evil", "entries/../../evil", "entries/../evil", "/tmp/a/b", "a/b/c/d", "a/b/c\n", "a/b/c\0", "usage"],
)
def test_a_path_that_leaves_the_store_is_refused(good, refusal, path):
    assert "which is no place in a store" in refusal(forged(frames_of(good) | {path: zstandard.compress(b"x")}))


def test_content_must_be_what_its_name_says(good, refusal):
    frames = frames_of(good)
    for key in frames:
        assert "it was altered" in refusal(forged(frames | {key: zstandard.compress(b"other")}))
    lacking = {key: frame for key, frame in frames.items() if not key.startswith("blobs/")}
    assert "needs a blob that it does not hold" in refusal(forged(lacking))


def test_a_bomb_is_refused_without_being_unpacked(good, refusal):
    bomb = blob(bytes(10**8))
    ((key, frame),) = bomb.items()
    understated = [[key, len(frame), 1000, hashlib.sha256(frame).digest()]]
    # The frame's own header lies as well.
    lying = frame.replace(struct.pack("<I", 10**8), struct.pack("<I", 100_000), 1)
    tiny_index = forged(bomb, understated), forged({key: lying})
    big_record, big_index = forged({"entries/a/b": frame}), assembled(b"", frame)
    tracemalloc.start()
    try:
        assert all("it was altered" in refusal(data) for data in tiny_index)
        assert "unpacks past the limit of 67108864 bytes" in refusal(big_record)
        assert "its index unpacks past the limit" in refusal(big_index)
        preheat.configure(max_size="50MB")
        assert "unpacks to 100000000 bytes, past the limit of 50000000 that max_size sets" in refusal(forged(bomb))
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**6
    finally:
        tracemalloc.stop()


def test_with_trusted_keys_only_a_bundle_that_one_of_them_signed_is_taken(preheat_sandbox, good, refusal, tmp_path):
    (ours, trusted), (theirs, stranger) = key_pair(tmp_path / "ours"), key_pair(tmp_path / "theirs")

    def signed_with(key):
        return preheat_sandbox.on_new_machine(lambda: (stored_frame("a"), bundle.to_bytes())[1][0], signing_key=key)

    signed, foreign = signed_with(ours).value, signed_with(theirs).value
    preheat.configure(trusted_keys=trusted)
    assert "it is not signed" in refusal(good)
    assert f"signed by {stranger}, which is not in trusted_keys" in refusal(foreign)
    assert bundle.inspect(foreign).problems == [f"it is signed by {stranger}, which is not in trusted_keys"]
    seal = Reader(io.BytesIO(signed)).seal
    added_to = forged(frames_of(signed) | blob(b"more"), seal=msgspec.msgpack.encode(seal))
    assert "its signature does not fit" in refusal(added_to)
    key_as_file = forged(frames_of(signed), seal=msgspec.msgpack.encode([str(ours), seal.signature]))
    assert "its signature does not fit" in refusal(key_as_file)
    assert "cannot be signed" in refusal(megacache.encode(megacache.MegaCache(bundle=signed)), mega_cache=True)
    assert bundle.load(signed)["entries"]


def test_a_mega_cache_file_needs_its_flag(good, refusal):
    data = megacache.encode(megacache.MegaCache(bundle=good))
    assert "if you trust it, use --mega-cache" in refusal(data)
    assert "cut short or altered" in refusal(data[:-1], mega_cache=True)
    assert bundle.load(data, mega_cache=True)["entries"]


def test_what_is_no_file_gets_one_line(refusal, tmp_path):
    assert refusal(tmp_path / "absent") == f"cannot read {tmp_path}/absent: No such file or directory"
    assert "Is a directory" in refusal(tmp_path)
    assert "got NoneType" in refusal(None)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        data[start : start + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1, 8]))
    return bytes(data)


def fuzzed(good, rng):
    """Damage in one layer, with the checksums around it mended, so that it gets as far in as it can."""
    frames = frames_of(good)
    body, index, key = b"".join(frames.values()), index_of(frames), rng.choice(list(frames))
    match rng.randrange(7):
        case 0:
            return mutated(good, rng)
        case 1:
            return assembled(body, mutated(zstandard.compress(msgspec.msgpack.encode(index)), rng))
        case 2:
            return assembled(body, zstandard.compress(mutated(msgspec.msgpack.encode(index), rng)))
        case 3:
            rng.choice(index)[rng.randrange(4)] = rng.choice([-1, 0, 2**31, 2**63, None, "", "a/b/c", b"", [], 1.5])
            return forged(frames, index)
        case 4:
            frames[key] = frame = mutated(frames[key], rng)
            index[list(frames).index(key)][1::2] = len(frame), hashlib.sha256(frame).digest()
            return forged(frames, index)
        case 5:
            return forged(frames, seal=mutated(msgspec.msgpack.encode(["ed25519:" + "A" * 43, bytes(64)]), rng))
    key = rng.choice([key for key in frames if not key.startswith("blobs/")])
    record = mutated(zstandard.decompress(frames.pop(key)), rng)
    name = f"{key.rpartition('/')[0]}/{hashlib.sha256(record).hexdigest()}"
    return forged(frames | {name: zstandard.compress(record)})


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_bundles_are_refused_or_leave_a_whole_store(preheat_sandbox, good, seed):
    rng, store, refusals = random.Random(seed), preheat_sandbox.local, set()
    for _ in range(1000):
        data = fuzzed(good, rng)
        store.clear()
        with contextlib.suppress(BundleError):
            bundle.inspect(data)
        try:
            bundle.load(data)
        except BundleError as error:
            assert "\n" not in str(error) and store.counts().puts == 0
            refusals.add(str(error).split()[-1])
        else:
            assert everything(store) and not verify(store).damaged
    assert {"checksum", "read", "content", "store", "digest", "says", "hold"} <= refusals


def test_fuzzed_mega_cache_files_are_refused_or_read(good):
    rng, refused = random.Random(0), 0
    data = megacache.encode(megacache.MegaCache({"pgo": {("a", b"1"): None, ("a", b"2"): None}}, b"bundle"))
    for _ in range(1000):
        body = mutated(data[4:], rng)
        try:
            cache = megacache.decode(megacache.zlib.crc32(body).to_bytes(4) + body)
        except BundleError:
            refused += 1
        else:
            assert megacache.decode(megacache.encode(cache)) == cache
    assert 500 < refused < 1000
