"""The lattice, the histogram, merging and the file, on seeded random profiles. None of it needs a compile."""

import random
import subprocess
import sys

import pytest
from support.profiles import X, frame_of, shapes

from preheat import profile
from preheat.profile import drift, file, folding, histogram, model, names, planner
from preheat.profile.histogram import Count, Shape
from preheat.profile.lattice import Change, Seen, changes
from preheat.profile.model import FrameId, FrameProfile, Profile, Recompile

N = "L['n']"


def some_value(rng):
    if rng.random() < 0.3:
        return rng.choice([0, 1, 2, 1.0, 2.5, -0.0, 0.0])
    sizes = tuple(rng.choice([0, 1, 2, 3]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3])))
    return Shape(sizes, tuple(rng.choice([0, 1, 2, 3, 6]) for _ in sizes) if rng.random() < 0.4 else ())


def some_seen(rng):
    seen = rng.choice([Seen(), Seen(), Seen.number(float("nan"))] if rng.random() < 0.1 else [Seen()])
    for _ in range(rng.randrange(3)):
        seen = seen.join(histogram.seen_of(some_value(rng)))
    return seen


def some_profile(rng):
    frames = {}
    for name in rng.sample("fgh", rng.randrange(4)):
        rows = {((N, rng.randrange(3)), (X, some_value(rng))): rng.randint(1, 3) for _ in range(rng.randint(1, 3))}
        frame = frame_of(rows, rng.choice("abcd"), time=float(rng.randrange(2)), rank=rng.choice([None, 0, 1]))
        recompile = Recompile(float(rng.randrange(5)), (Change(X, "size(0)", "1", str(rng.randrange(3))),))
        frames[FrameId(name)] = FrameProfile(frame.inputs, frame.runs, (recompile,))
    return Profile(frames)


def test_join_is_a_semilattice():
    rng = random.Random(0)
    for _ in range(5000):
        a, b, c = (some_seen(rng) for _ in range(3))
        assert repr(a.join(b)) == repr(b.join(a))
        assert a.join(b).join(c) == a.join(b.join(c))
        assert a.join(a) == a == a.join(Seen())


def test_contiguous_tensors_join_to_a_contiguous_one():
    assert Seen.tensor((2, 3)).join(Seen.tensor((2, 4))) == Seen("?", (2, "?"), ("S1", 1))
    assert Seen.tensor((2, 3)).join(Seen.tensor((2, 3, 1))) == Seen("?", "?", "?")
    assert Seen.number(1).join(Seen.number(1.0)).scalar == "?"


def test_join_agrees_with_torch_s(monkeypatch):
    import torch
    from torch._dynamo.variables import builder

    monkeypatch.setattr(builder, "process_automatic_dynamic", lambda tx, name, entry: entry)
    rng, dynamic = random.Random(1), 0
    for _ in range(1500):
        ours, theirs = Seen(), builder.FrameStateSizeEntry()
        for value in (some_value(rng) for _ in range(rng.randint(1, 3))):
            if isinstance(value, Shape):
                tensor = torch.empty_strided(value.sizes, value.strides) if value.strides else torch.empty(value.sizes)
                theirs |= builder.record_automatic_dynamic(None, X, tensor)
            else:
                value = int(value)
                theirs |= builder.FrameStateSizeEntry.make_scalar(value)
            ours = ours.join(histogram.seen_of(value))
        dims = range(3 if ours.rank is None else ours.rank)
        assert [ours.is_dynamic(dim) for dim in dims] == [theirs.is_size_dynamic(dim) for dim in dims]
        assert (ours.scalar == "?") == (type(theirs.scalar) is not int)
        if ours.rank is not None and "?" not in ours.size:
            assert [it == "?" for it in ours.stride] == [theirs.is_stride_dynamic(dim) for dim in dims]
        dynamic += ours.varies
    assert 300 < dynamic < 1200


@pytest.mark.parametrize("most_runs", [2, 256])
def test_merge_ignores_order_grouping_and_repetition(monkeypatch, most_runs):
    monkeypatch.setattr(model, "MAX_RUNS", most_runs)
    monkeypatch.setattr(model, "MAX_RECOMPILES", most_runs)
    rng, merge = random.Random(2), profile.merge
    for _ in range(400):
        a, b, c, d = (some_profile(rng) for _ in range(4))
        whole = merge(a, b, c, d)
        assert whole == merge(merge(d, b), merge(c, a)) == merge(whole, b, whole)
        assert merge(a, Profile()) == a
        assert file.decode(file.encode(whole)) == whole


def test_runs_add_up_and_one_run_counts_once():
    early, late = shapes({(4,): 2}, run="a"), shapes({(4,): 5}, run="a")
    assert profile.merge(early, late, late, shapes({(4,): 10}, run="b")).calls == 15


def test_histogram_stays_bounded_and_keeps_totals_ranges_and_hot_shapes():
    rng, rows, lost = random.Random(3), {}, 0
    for _ in range(10):
        new = {((X, Shape((rng.randint(2, 999), rng.randint(2, 9999)))),): Count(1) for _ in range(500)}
        extra = {
            ((X, Shape(sizes)),): Count(calls) for sizes, calls in {(64, 64): 100, (1, 7): 1, (5, 10**6): 1}.items()
        }
        total = lost + sum(it.calls for each in (rows, new, extra) for it in each.values())
        rows, dropped = folding.bounded(histogram.added([rows, new, extra]))
        lost += dropped
        assert len(rows) <= folding.MAX_ROWS and lost + sum(it.calls for it in rows.values()) == total
    spread = histogram.marginals(rows)
    assert rows[((X, Shape((64, 64))),)].exact == 1000 and (min(spread[X, 0]), max(spread[X, 1])) == (1, 10**6)


def test_plan_parts_ones_from_larger_sizes_and_names_hot_shapes():
    plan = profile.plan(shapes({(1, 16): 10, (1, 20): 2, (4, 31): 1, (8, 64): 86, (3, 1): 1}))
    assert [(it.inputs, it.static, it.share) for it in plan] == [
        ("x=[?, ?]", False, 0.87),
        ("x=[1, ?]", False, 0.12),
        ("x=[?, 1]", False, 0.01),
        ("x=[1, 1]", False, 0),
        ("x=[8, 64]", True, 0.86),
        ("x=[1, 16]", True, 0.1),
    ]
    assert [it.inputs for it in profile.plan(shapes({(4, 4): 100}))] == ["x=[4, 4]"]


def test_sizes_that_move_together_are_known():
    rows = {((X, Shape((n, 8 - n))), ("L['y']", Shape((n,)))): Count(1) for n in (2, 3, 5)}
    assert planner.moving_together(rows) == [[(X, 0), ("L['y']", 0)], [(X, 1)]]


def test_edited_function_keeps_what_still_fits():
    rows = {((N, n), (X, Shape((n, 4))), ("L['y']", Shape((n,)))): 1 for n in (2, 3)}
    old = Profile({FrameId("app.f", code="old"): frame_of(rows)})
    frame, salvaged = old.find(FrameId("app.f", code="new"), {X: Seen.tensor((9, 4)), "L['y']": Seen.tensor((9, 9))})
    assert salvaged == (1, 3) and {name: str(it) for name, it in frame.inputs.items()} == {X: "[?, 4]"}
    assert old.find(FrameId("app.g"), {X: Seen.tensor((9, 4))}) == (FrameProfile(), None)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (Seen.tensor((2, 3)), Seen.tensor((2, 4)), [("size(1)", "3", "4")]),
        (Seen.tensor((2, 2)), Seen.tensor((2, 2), (4, 1)), [("stride(0)", "S1", "4")]),
        (Seen.tensor((2,)), Seen.tensor((2, 4)), [("rank", "1", "2")]),
        (Seen.number(2), Seen.number(3), [("scalar", "2", "3")]),
        (Seen("?", ("?",), (1,)), Seen.tensor((9,)), []),
    ],
)
def test_cause_of_a_recompile_is_named(before, now, expected):
    assert [change[1:] for change in changes(X, before, now)] == expected


def test_drift_tells_how_far_calls_have_moved():
    before = shapes({(2, 8): 5, (3, 9): 5})
    assert drift.drift(before, before) == [drift.Drift("app.f", 0, 0, [])]
    [moved] = drift.drift(before, shapes({(2, 8): 5, (1, 100): 3, (2, 100): 2}))
    assert (moved.distance, moved.uncovered) == (0.5, 0.3) and "x.size(1): 8 to 9 -> 8 to 100" in moved.changes


def test_dynamic_sources_are_those_that_torch_matches():
    import torch
    from torch._dynamo.variables.builder import is_dynamic_source

    if torch.__version__ < "2.13":
        pytest.skip("torch's list names no single dimensions before 2.13")
    odd = ["L['d']['a b']", "L['d']['z-a']"]
    rows = {((N, n), (X, Shape((4, n))), ("L['t']", n / 2), *((it, Shape((n,))) for it in odd)): 1 for n in (2, 3)}
    value, unmatched = names.dynamic_sources(Profile({FrameId("f"): frame_of(rows)}))
    assert sorted(unmatched) == [*odd, "L['t']"]
    with torch.compiler.config.patch(dynamic_sources=value):
        assert [is_dynamic_source(*it) for it in [(X, 0), (X, 1), (N,), ("L['other']",)]] == [False, True, True, False]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    original = shapes({(2, 3): 1, (2, 4): 2})
    (tmp_path / "p.json").write_bytes(file.encode(original).decode().replace("\n", "\r\n").encode(encoding))
    assert profile.read(tmp_path / "p.json") == original


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1,', '"version": 1', "line 4, column 3: not JSON"),
        ('"version": 1', '"version": 2', "it has version 2"),
        ("preheat-profile", "other", "not a profile"),
        ('[2, "?"]', '[2, "x"]', """at frames[0].inputs["L['x']"].size[1]: expected "?\""""),
        ('[2, "?"]', "[2]", "expected one stride for each size"),
        ('"calls": 2', '"calls": -2', 'at frames[0].runs["a"].signatures[0].calls: expected `int` >= 1'),
        ("[2, 4]", "NaN", "line 17, column 47: not JSON"),
        ("[2, 4]", "1e999", "signatures[0].inputs: number out of range"),
        ('"name"', '"nome"', "at frames[0]: object contains unknown field `nome`"),
        ('"frames"', " " * 2000 + '"frames"', "over the limit"),
    ],
)
def test_bad_file_gets_an_error_that_names_the_place(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(file, "MAX_BYTES", 2000)
    (tmp_path / "p.json").write_text(file.encode(shapes({(2, 3): 1, (2, 4): 2})).decode().replace(old, new))
    with pytest.raises(profile.ProfileError) as error:
        profile.read(tmp_path / "p.json")
    assert str(error.value).startswith(str(tmp_path / "p.json")) and message in str(error.value)


def test_records_of_many_runs_are_merged_into_few():
    from preheat.profile.storage import ProfileStore
    from preheat.store.cache import Cache
    from preheat.store.memory import MemoryStore

    shelf = ProfileStore(Cache(MemoryStore()), "app", "")
    for run in map(str, range(50)):
        shelf.add(shapes({(4,): 1}, run=run), run)
        shelf.compact(share=False)
    assert len(list(shelf.cache.store.scan())) < 33 and shelf.load().calls == 50


def test_profile_package_imports_no_torch():
    program = "import sys; from preheat.profile import *; import preheat.profile.storage; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
