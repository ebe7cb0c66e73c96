"""Counting calls and saving them, with no work left for a call. Time is never measured: work is counted."""

import gc
import random
import threading

import pytest
import torch
from support.profiles import X, shapes

from preheat.host import jobs, stores
from preheat.profile import folding, histogram, live, pacing, planner, tally
from preheat.profile.counts import FrameCounts
from preheat.profile.histogram import Count, Shape
from preheat.profile.model import FrameId, seen_in
from preheat.profile.storage import ProfileStore
from preheat.runtime.observe.calls import EntryFrame
from preheat.runtime.observe.signatures import ArgumentLayout, Parameters, SignatureReader
from preheat.store.cache import Cache
from preheat.store.memory import MemoryStore

NOTHING = torch.empty((), device="meta")


def sized(*sizes):
    return torch.empty(sizes, device="meta")


class Recorder:
    def __init__(self):
        self.reader, self.counts = SignatureReader(Parameters(lambda x: x)), FrameCounts(FrameId("f"))

    def __call__(self, x):
        self.counts.pending.add(self.reader.read([x], {}))

    def frame(self):
        return self.counts.snapshot("run", None)


def test_calls_make_no_signature_and_leave_the_collector_nothing_to_track(monkeypatch):
    record = Recorder()
    record([sized(2, 8)] * 32)
    gc.collect()
    tracked = len(gc.get_objects())
    with monkeypatch.context() as patch:
        patch.delattr(ArgumentLayout, "signature")
        for length in range(3, 3000):
            record([sized(length, 8)] * 32)
    frame = record.frame()
    gc.collect(), gc.collect(), gc.collect()
    assert len(gc.get_objects()) - tracked < 500
    lengths = histogram.marginals(frame.rows)["L['x'][31]", 0]
    assert (frame.calls, min(lengths), max(lengths)) == (2998, 2, 2999)


@pytest.mark.parametrize("seed", range(4))
def test_full_tally_keeps_totals_ranges_and_what_varied(monkeypatch, seed):
    monkeypatch.setattr(tally, "_ROOM", 64)
    rng, record, signatures = random.Random(seed), Recorder(), []
    for _ in range(1500):
        inputs = [sized(rng.choice([1, 4, 5, 6]), rng.randint(2, 300))] * 6 + [sized(8), 16, 0.5]
        if rng.random() < 0.01:
            inputs[rng.randrange(1, 9)] = rng.choice([sized(9), sized(3, 3, 3), sized(4, 4).t(), 17, 0.25])
        record(inputs)
        signatures.append(record.reader.signature([inputs], {}))
    rows, truth = record.counts.pending.rows(), histogram.summed((it, Count(1)) for it in signatures)

    def ranges(of):
        return {axis: (min(it), max(it)) for axis, it in histogram.marginals(of).items()}

    assert sum(it.calls for it in rows.values()) + record.counts.pending.other == 1500
    assert all(0 < count.exact <= truth[it].exact for it, count in rows.items())
    assert len(rows) < len(truth) and ranges(rows) == ranges(truth) and seen_in(rows) == seen_in(truth)


def test_shape_that_turns_hot_after_the_tally_is_full_is_planned_for():
    record = Recorder()
    for length in [*range(2, 1500), *[2000] * 500, *range(2001, 2020)]:
        record(sized(length))
    assert [it.inputs for it in planner.variants_of("f", record.frame())] == ["x=[?]", "x=[2000]"]


def test_tally_is_bounded_whatever_the_calls():
    rng, record = random.Random(0), Recorder()
    for _ in range(6000):
        record(NOTHING.expand(*(2 ** rng.randrange(9) for _ in range(5))))
    assert len(record.counts.pending.rows()) < 1700 and record.frame().calls == 6000


def test_numbers_that_are_left_out_do_not_make_calls_distinct():
    record = Recorder()
    for number in range(2000):
        record([sized(4), 2**40 + number, float("nan")])
    assert record.frame().rows == {(("L['x'][0]", Shape((4,))),): Count(2000)}


@pytest.mark.parametrize("limit", [16, 256])
def test_folding_keeps_each_kind_of_call_with_its_share(limit):
    rng = random.Random(limit)
    shapes = [Shape((rng.choice([1, rng.randint(2, 64)]), rng.randint(2, 999))) for _ in range(2000)]
    shapes += [Shape((5, 1)), Shape((0, 7)), Shape((6, 9), (1, 6)), Shape((3,))]
    rows = {((X, it),): Count(rng.randint(1, 9)) for it in shapes}
    inputs = seen_in(rows)

    def shares(of):
        return histogram.summed((planner.pattern_of(it, inputs), Count(count.calls)) for it, count in of.items())

    folded, lost = folding.bounded(rows, limit)
    assert len(folded) <= limit and not lost and shares(folded) == shares(rows)
    assert 0.5 < histogram.work(planner.typical(folded)) / histogram.work(planner.typical(rows)) < 2


def test_paced_thread_rests_unless_another_waits_for_it(monkeypatch):
    rests, pace = [], pacing.Pace()
    monkeypatch.setattr(pacing.time, "sleep", rests.append)
    monkeypatch.setattr(pacing, "_SLICE", -1)

    def work():
        with pace.kept(), pace.hurried():
            assert list(pacing.paced(range(3))) == [0, 1, 2]

    assert list(pacing.paced(range(3))) == [0, 1, 2] and not rests
    with pace.hurried():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert not rests
    work()
    assert len(rests) == 3


@pytest.fixture
def timers(monkeypatch):
    """Holds the timers that were started, which go off only when the test says so."""
    started = []
    start = threading.Timer.start
    monkeypatch.setattr(
        threading.Timer, "start", lambda it: started.append(it) if it.name == "preheat-profile" else start(it)
    )
    return started


def go_off(timer):
    timer.function(*timer.args)


def test_save_soon_only_starts_one_timer_which_uploads(preheat_sandbox, timers):
    remote = MemoryStore()
    stores.replace_tiers(MemoryStore(), remote)
    EntryFrame(lambda x: x, ()).record([sized(7)], {})
    for _ in range(100):
        live.save_soon()
    assert [it.interval for it in timers] == [2.0, 0.25] and not list(remote.scan())
    go_off(timers[1])
    stores.Stores.get().wait(explicit=False)
    assert ProfileStore(Cache(remote), jobs.name(), "").load().calls == 1


def test_reload_sees_what_another_machine_has_uploaded_since(preheat_sandbox):
    remote = MemoryStore()
    stores.replace_tiers(MemoryStore(), remote)
    assert live.stored().calls == 0
    ProfileStore(Cache(remote), jobs.name(), "").add(shapes({(4,): 2}), "another run")
    assert (live.stored().calls, live.reload().calls, live.stored().calls) == (0, 2, 2)


def test_fork_that_reads_anew_sees_its_parent_s_calls(preheat_sandbox):
    EntryFrame(lambda x: x, ()).record([sized(7)], {})
    state = live.LiveProfile.get()
    state.save(explicit=True)
    assert live.stored().calls == 0
    state.after_fork()
    assert live.stored(refresh=True).calls == 1


def test_save_soon_waits_longer_while_misses_go_on(preheat_sandbox, timers, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(live.time, "monotonic", lambda: now[0])
    for quiet in (0, 0, 0, 0, 0, 60, 0):
        live.save_soon()
        go_off(timers[-1])
        now[0] += timers[-1].interval + quiet
    assert [it.interval for it in timers] == [0.25, 0.5, 1, 2, 4, 4, 0.25]
