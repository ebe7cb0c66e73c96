"""One process compiles all the programs, and the tests start others on its store."""

import collections
import re
import shutil

import pytest
from programs import ABOUT_INDICES
from support import finish

# In the order in which they run, since a process keeps its imports.
LEAN = ["softmax", "dynamic", "misaligned", "devices_passed_on", "training", "convolution", "descent"]
GRAPHS = ["graph", "graph_autotuned", "graph_training", "graph_decoding"]
MOVABLE = [*LEAN, *GRAPHS, "optimizer"]
OWN_KERNELS = ["own_kernel", "own_kernel_autotuned", "own_kernel_in_operator"]
ALL = [*MOVABLE, "dynamic_launcher", *OWN_KERNELS, *ABOUT_INDICES]


@pytest.fixture(scope="module")
def store(machine):
    return machine.root / "store"


@pytest.fixture(scope="module")
def cold(machine, store):
    return machine.run(*ALL, store=store)


@pytest.fixture(scope="module")
def warm(machine, store, cold):
    """Another seed would make autotuning choose other winners."""
    return machine.run(*ALL, store=machine.copy_of(store), compiler=False, STANDIN_SEED=1, STANDIN_DRIVER=13030)


@pytest.fixture(scope="module")
def second_gpu(machine, store, cold):
    """The programs that can move come first, so none of them is helped by an import or a kernel of another."""
    if machine.is_real:
        pytest.skip("needs the stand-in's second GPU")
    return machine.run(*MOVABLE, *ABOUT_INDICES, store=machine.copy_of(store), DEVICE=1, STANDIN_NAME="Another model")


def steady(result):
    """The last call's launches and arguments, less the GPU's index and which blocks the allocator happened to give."""
    events = (event[:7] + event[8:] if event[0] == "launch" else event for event in result.traces[-1])
    return [re.sub(r"p\d+%", "p%", str(event)) for event in events]


@pytest.mark.parametrize("name", ALL)
def test_warm_start_has_direct_hits_only_with_no_compiler(cold, warm, name):
    assert cold[name].served.keys() <= {"compiles", "graph_hits"}
    assert warm[name].served == {"direct_hits": sum(cold[name].served.values())}


@pytest.mark.parametrize("name", LEAN)
def test_lean_loader_imports_neither_triton_nor_the_compiler(warm, name):
    assert warm[name].imported == []


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("name", ALL)
def test_warm_start_tunes_nothing_and_launches_what_the_compile_ended_with(cold, warm, name):
    assert steady(warm[name]) == steady(cold[name]) != []
    # A CUDA graph's second call captures its launches, and its later calls make none.
    assert warm[name].launches(0) == cold[name].launches(1) > 0


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("name", ["softmax", "training", "descent", "dynamic_launcher", "own_kernel_autotuned"])
def test_compile_does_tune(cold, name):
    assert cold[name].launches(0) > cold[name].launches(1)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(("name", "graphs"), list(zip(GRAPHS, (1, 1, 2, 2), strict=True)))
def test_cuda_graphs_are_replayed(warm, name, graphs):
    kinds = collections.Counter(event[0] for event in warm[name].traces[-1])
    assert (kinds["graph launch"], kinds["launch"], kinds["begin capture"]) == (graphs, 0, 0)


@pytest.mark.parametrize("name", MOVABLE)
def test_entry_serves_another_gpu_of_the_same_kind(cold, second_gpu, name):
    assert second_gpu[name].served == {"direct_hits": sum(cold[name].served.values())}
    assert steady(second_gpu[name]) == steady(cold[name])
    assert {event[7] for trace in second_gpu[name].traces for event in trace if event[0] == "launch"} == {1}


@pytest.mark.parametrize("name", ABOUT_INDICES)
def test_program_that_depends_on_the_index_is_traced_again_on_another_gpu(second_gpu, name):
    assert second_gpu[name].served == {"compiles" if name.startswith("moves_to") else "graph_hits": 1}


@pytest.mark.usefixtures("stand_in", "cold")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"STANDIN_CC": 80}, "built for compute capability 9.0, and cuda:0 (Stand-in H100) has 8.0"),
        ({"STANDIN_SMS": 114}, "built for 132 multiprocessors, and cuda:0 (Stand-in H100) has 114"),
        ({"TRITON_F32_DEFAULT": "ieee"}, "other settings of Triton: none, and here TRITON_F32_DEFAULT=#"),
        ({"STANDIN_DRIVER": 12080}, "needs a driver for CUDA 13.0 or later, and this one is for 12.8"),
    ],
)
def test_doctor_says_why_another_machine_cannot_run_the_entries(machine, store, change, reason):
    shown = machine.cli("doctor", "--json", store=store, **change).json
    entries = next(each["text"] for each in shown if each["subject"] == "entries")
    assert entries.startswith("0 of ") and reason in entries


@pytest.mark.usefixtures("stand_in", "cold")
def test_another_compute_capability_is_an_explained_miss_and_one_store_holds_both(machine, store):
    both = machine.copy_of(store)
    assert machine.run("softmax", store=both, STANDIN_CC=80)["softmax"].served == {"compiles": 1}
    assert "built for compute capability 9.0, and cuda:0 (Stand-in H100) has 8.0" in machine.why(both)
    for capability in (80, 90):
        result = machine.run("softmax", store=both, compiler=False, STANDIN_CC=capability)["softmax"]
        assert result.served == {"direct_hits": 1}


@pytest.mark.usefixtures("stand_in")
def test_kernels_that_never_ran_are_tuned_once_by_the_first_warm_start(machine, store, cold):
    untuned = machine.copy_of(store)
    shutil.rmtree(untuned / "v1" / "autotune")
    first, second = (machine.run("training", store=untuned, compiler=False)["training"] for _ in range(2))
    assert (first.served, first.imported) == (second.served, second.imported) == ({"direct_hits": 1}, [])
    assert first.launches(0) > second.launches(0) == cold["training"].launches(1)
    assert steady(second) == steady(first)


@pytest.mark.usefixtures("cold")
@pytest.mark.parametrize("edit", ["helper", "constant", "argument"])
def test_edit_to_what_a_triton_kernel_reads_is_a_miss(machine, store, edit):
    results = machine.run(*OWN_KERNELS, store=machine.copy_of(store), EDIT=edit)
    assert [results[name].served for name in OWN_KERNELS] == [{"compiles": 1}] * 3


@pytest.mark.usefixtures("stand_in")
def test_two_ranks_compile_a_graph_once_and_its_tuning_reaches_an_empty_machine(machine, tmp_path):
    shared = {"remote": tmp_path / "shared"}
    ranks = [machine.start("runner.py", "softmax", store=tmp_path / "node", DEVICE=rank, **shared) for rank in (0, 1)]
    served = sorted(str(machine.results(rank)["softmax"].served) for rank in ranks)
    assert served == ["{'compiles': 1}", "{'direct_hits': 1}"]
    elsewhere = machine.run("softmax", store=tmp_path / "empty", compiler=False, **shared)["softmax"]
    assert (elsewhere.served, elsewhere.launches(0)) == ({"direct_hits": 1}, 1)


@pytest.fixture(scope="module")
def reports(machine, store, cold):
    if machine.is_real:
        pytest.skip("needs the stand-in, whose clock can be read")
    run = finish(machine.start("reported.py", store=machine.copy_of(store), compiler=False)).succeeded()
    assert "stand-in:" not in run.stderr and "Failed to" not in run.stderr
    return run.json


def test_report_does_not_start_cuda(reports):
    assert reports["on_cpu"] == {"operators": 2, "started_cuda": False}


@pytest.mark.parametrize("name", ["softmax", "training", "graph", "graph_training"])
def test_report_times_graphs_on_the_gpu(reports, name):
    """On the stand-in only Triton's kernels take time, a tenth of a second or more each, and all are in the graphs."""
    shown = reports[name]
    assert shown["hits"] == 1 and shown["calls"] == [4, 4 * ("training" in name)]
    # torch announces the call that records a CUDA graph as a compile.
    timed_calls = 3 if name in GRAPHS else 4
    assert shown["forward"] + shown["backward"] == pytest.approx(shown["clock"] * timed_calls / 4, abs=0.05)
    assert shown["forward"] >= 0.3 and (shown["backward"] >= 0.3) == ("training" in name)
    assert shown["notes"] == ["Times are the GPU's, on the current stream. Work on other streams is left out."]


def test_report_times_eager_operators_by_the_same_clock(reports):
    assert reports["eager"] == pytest.approx({"tests::slow": 100}, abs=0.05)


def test_report_leaves_the_program_s_own_capture_whole_and_says_that_it_is_not_measured(reports):
    shown = reports["own_capture"]
    assert shown["value"] == 20 and "value = x.item()" in shown["lines"] and "x.add_(1)" not in shown["lines"]
    assert any("captures and replays by itself" in note for note in shown["notes"])


def test_forked_child_touches_no_event_of_its_parent_s_report(reports):
    assert reports["fork"] == pytest.approx({"status": 0, "seconds": 200}, abs=0.05)


def test_miss_with_no_compiler_runs_eagerly(machine, tmp_path):
    result = machine.run("softmax", store=tmp_path, compiler=False, strict=0)["softmax"]
    assert result.served == {"eager_fallbacks": 1}


@pytest.mark.usefixtures("cold")
def test_check_compares_a_stored_graph_with_a_fresh_one(machine, store):
    checked = machine.copy_of(store)
    results = machine.run("softmax", "training", store=checked, check=1)
    assert [each.served.get("direct_hits") for each in results.values()] == [1, 1]
    assert not list(checked.glob("v1/quarantine/*"))
