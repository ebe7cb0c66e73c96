"""A job's long history in a store: what merging keeps, what it costs, and its limits."""

import json

import pytest
import zstandard
from support.profiles import X, busy_run, shapes

from preheat import profile
from preheat.host import jobs, stores
from preheat.profile import file, history, live, model, sections, storage
from preheat.profile.model import FrameId
from preheat.profile.storage import ProfileRecord, ProfileStore
from preheat.store.cache import Cache
from preheat.store.memory import MemoryStore

F = FrameId("app.f", code="1")


def store_after(runs):
    store = ProfileStore(Cache(MemoryStore()), "app", "")
    for number, run in enumerate(runs):
        store.add(run, f"{number:04}")
        store.compact(share=False)
    return store


def planned(of):
    return {(it.inputs, it.static): it.calls for it in profile.plan(of)}


@pytest.fixture
def parsed(monkeypatch):
    """Holds the size of each run whose signatures are parsed."""
    sizes, run_of = [], sections.run_of
    monkeypatch.setattr(sections, "run_of", lambda text, place: sizes.append(len(text)) or run_of(text, place))
    return sizes


def test_merging_parses_no_signature_and_keeps_the_plan_and_the_latest_runs_whole(parsed):
    runs = [busy_run(0, also={(1, 9): 1}), *(busy_run(it, also={(64, 64): 50}) for it in range(1, 80))]
    store = store_after(runs)
    assert not parsed and len(store.keys()) <= 33
    kept, truth = store.load(), profile.merge(*runs)
    assert planned(kept) == planned(truth) and {("x=[1, ?]", False), ("x=[64, 64]", True)} < planned(kept).keys()
    assert kept.frames[F].inputs == truth.frames[F].inputs and len(kept.frames[F].runs["0000"].rows) <= 16
    assert all(kept.frames[F].runs[name] == truth.frames[F].runs[name] for name in sorted(truth.frames[F].runs)[-16:])


def test_busy_run_stays_whole_however_many_small_ones_follow():
    store = store_after([busy_run(0), *(shapes({(4, 4): 1}, run=f"{it:04}") for it in range(1, 70))])
    assert store.load().frames[F].runs["0000"] == busy_run(0).frames[F].runs["0000"]


def test_run_that_goes_on_after_it_was_merged_counts_once():
    store = store_after(map(busy_run, range(40)))
    before = store.load().calls
    store.add(busy_run(0), "0000")
    assert store.load().frames[F].runs["0000"] == busy_run(0).frames[F].runs["0000"]
    store.add(busy_run(0, also={(99, 99): 5}), "0000")
    assert store.load().calls == before + 5


def test_merged_record_sheds_old_runs_and_then_old_frames_to_stay_within_its_limit(monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 8000)

    def merged(*runs):
        found = history.merged((it for run in runs for it in sections.sections_of(run.abridged(0).frames)), pytest.fail)
        text = sections.as_json(found, "", "")
        assert len(text) <= 8100
        return file.decode(text)

    kept = merged(busy_run(0, "g"), shapes({(3,): 1}, run="0001"), *map(busy_run, range(2, 60)))
    assert len(kept.frames) == 2 and max(kept.frames[F].runs) == "0059" and 2 < len(kept.frames[F].runs) < 20
    assert kept.frames[F].inputs[X].size == "?"
    kept = merged(*(shapes({(3,): 1}, code=f"{it:03}", run=f"{it:04}") for it in range(200)))
    assert 10 < len(kept.frames) < 200 and max(kept.frames).code == "199"


def test_serving_process_parses_only_what_it_asks_for_and_within_its_budget(monkeypatch, parsed):
    store = store_after(busy_run(it, "fgh") for it in range(40))
    whole = store.load()
    assert storage.open_lazily([store], whole=False) == whole
    monkeypatch.setattr(storage, "_MOST_PARSED", 20_000)
    parsed.clear()
    opened = storage.open_lazily([store], whole=False)
    assert not parsed and len(opened.frames) == 3
    frame = opened.find(F, {}).frame
    assert sum(parsed) <= 10_000 and len(parsed) == len(frame.runs) > 5
    assert frame.inputs == whole.frames[F].inputs and "0039" in frame.runs
    assert planned(opened).keys() >= {("x=[?, ?]", False)} and sum(parsed) <= 20_000


def test_process_that_has_asked_for_the_whole_profile_keeps_to_it(preheat_sandbox, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_PARSED", 0)
    store, runs = ProfileStore(stores.current(), jobs.name(), ""), list(map(busy_run, range(12)))
    store.add(profile.merge(*runs))
    assert 0 < live.stored().calls < profile.merge(*runs).calls
    assert live.reload() == profile.merge(*runs) and live.stored(refresh=True) is live.reload()


def published(store, text):
    store.cache.publish(store.lookup, ProfileRecord(job=store.job, tag="", content=zstandard.compress(text)), {})


def test_damaged_run_costs_that_run_alone():
    store = store_after([shapes({(4,): 1}, run="a")])
    both = profile.merge(shapes({(4,): 2}, run="b"), shapes({(4,): 4}, run="c"))
    published(store, file.encode(both).replace(b'"calls": 2', b'"calls": -2'))
    published(store, b"{")
    assert store.load().calls == 5 and len(store.faults) == 2


def test_profile_past_the_limit_is_abridged_and_keeps_its_plan(tmp_path, monkeypatch):
    large = profile.merge(*(busy_run(it, rows=200) for it in range(40)))
    monkeypatch.setattr(file, "MAX_BYTES", len(file.encode(large)) // 2)
    profile.write(large, tmp_path / "p.json")
    for kept in (profile.read(tmp_path / "p.json"), store_after([large]).load()):
        assert planned(kept) == planned(large) and kept != large
        assert kept.frames[F].runs["0039"] == large.frames[F].runs["0039"]


def test_plan_looks_at_a_bounded_number_of_rows_and_misses_no_kind_of_call():
    large = profile.merge(busy_run(0, also={(1, 9): 1}), *(busy_run(it, rows=200) for it in range(1, 30)))
    assert len(large.frames[F].rows) <= model.MAX_ROWS
    assert planned(large) == {("x=[?, ?]", False): large.calls - 1, ("x=[1, ?]", False): 1}


HEAD = '{"format": "preheat-profile", "version": 1, "frames": '


def with_inputs(*inputs):
    rows = ", ".join(f'{{"calls": 5, "inputs": {it}}}' for it in inputs)
    return (
        HEAD + f'[{{"name": "a", "inputs": {{"n": {{"value": "?"}}}}, "runs": {{"r": {{"signatures": [{rows}]}}}}}}]}}'
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_inputs(f'{{"n": {10**400}}}'), "expected `int` <= 9223372036854775807"),
        (with_inputs(f'{{"n": {[2] * 101}}}'), "of length <= 100"),
        (with_inputs("{" + ", ".join(f'"{it}": 1' for it in range(1025)) + "}"), "of length <= 1024"),
        (with_inputs("{}").replace('"value": "?"', f'"size": {[2] * 101}'), "of length <= 100"),
        (with_inputs(*["{}"] * 5000), "over the limit of 0 MB for one part"),
        (HEAD + "[" + "[]," * 1000 + "[]]}", "at frames[0]: expected `object`, got `array`"),
        (HEAD + "[" + '{"name": ""},' * 65536 + '{"name": ""}]}', "over the limit of 65,536 frames"),
        (HEAD + '[{"name": "a", "runs": ' + "[" * 10**6 + "]" * 10**6 + "}]}", "nested too deeply"),
        (HEAD + "[", "line 1, column 56: not JSON (it ends too soon)"),
        ("[1]", "not a profile"),
        ("", "not JSON"),
    ],
    ids=range(11),
)
def test_odd_file_is_refused_in_one_line_that_names_the_limit(monkeypatch, text, message):
    monkeypatch.setattr(sections, "MAX_PART_BYTES", 100_000)
    with pytest.raises(profile.ProfileError) as error:
        file.decode(text.encode())
    assert message in str(error.value) and len(str(error.value)) < 200


@pytest.mark.parametrize("frames", ["", "f", "fgh"])
def test_stored_text_is_plain_json_however_it_is_cut(frames):
    original = busy_run(0, frames)
    text = sections.as_json(sections.sections_of(original.frames), "app", "")
    assert file.decode(text) == file.decode(json.dumps(json.loads(text)).encode()) == original
    assert file.decode(text.replace(b'"runs"', b'\n"runs"')) == original
    if len(frames) > 1:
        with pytest.raises(profile.ProfileError, match="not JSON"):
            file.decode(text.replace(b"\n,", b"\n "))


def test_overlong_run_is_folded_as_it_is_read_and_keeps_its_calls():
    for inputs in ('{{"n": {}}}', '{{"key {}": [2]}}'):
        [frame] = file.decode(with_inputs(*map(inputs.format, range(1500))).encode()).frames.values()
        assert len(frame.runs["r"].rows) <= model.MAX_ROWS and frame.calls == 7500


def test_counts_that_add_up_past_the_limit_can_be_written_and_read_again():
    huge = file.decode(with_inputs("{}", "{}").replace("5", str(2**63 - 1)).encode())
    assert file.decode(file.encode(huge)).calls == 2**63 - 1


def test_numbers_at_the_limits_can_be_shown_and_planned(capsys):
    from preheat.cli import profile_tables

    numbers = [-(2**63), 2**63 - 1, -1.7e308, 1.7e308, *range(9), [2**63 - 1] * 100, [1] * 100]
    odd = file.decode(with_inputs(*(f'{{"n": {it}}}' for it in numbers)).encode())
    profile_tables.print_frames(odd)
    assert "a: 75 calls" in capsys.readouterr().out
    assert sum(it.calls for it in profile.plan(odd) if not it.static) == 75
