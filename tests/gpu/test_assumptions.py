"""What a graph for a GPU takes as given, although Dynamo has no guard on it."""

import pytest
import torch

# In the order in which they run: the first needs a process that has not yet chosen a back end for attention.
PROGRAMS = [
    "after_attention",
    "buffer_across_break",
    "weight_in_flat_buffer",
    "graph_of_marked_input",
    "graph_without_allocator",
]


@pytest.fixture(scope="module")
def store(machine):
    machine.run(*PROGRAMS, store=(path := machine.root / "assumptions"))
    return path


@pytest.fixture(scope="module")
def edited(machine, store):
    return machine.run(*PROGRAMS, store=machine.copy_of(store), EDIT="offset unmarked uncached")


def test_frame_that_was_traced_after_attention_is_a_hit(edited):
    assert edited["after_attention"].served == {"direct_hits": 2}


def test_static_marks_that_a_trace_sets_are_not_required(edited):
    assert edited["buffer_across_break"].served == {"direct_hits": 2}


@pytest.mark.parametrize("name", ["weight_in_flat_buffer", "graph_of_marked_input"])
def test_change_to_a_static_input_is_a_miss(edited, name):
    assert edited[name].served == {"compiles": 1}


@pytest.mark.skipif(not hasattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled"), reason="torch does not ask")
def test_cuda_graph_is_a_miss_without_the_caching_allocator(edited):
    assert edited["graph_without_allocator"].served == {"compiles": 1}
