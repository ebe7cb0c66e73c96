"""Writes the facts about input tensors that their guards leave out, where the trace or the graph depends on them."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Sequence

import torch

from preheat.entry.guards import Probe
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.translator import Translator
from preheat.replay.guards import helpers

_TRAITS = {
    "storage_offset": "{0}.storage_offset()",
    "grad_fn": "{0}.grad_fn is None",
    "is_leaf": "{0}.is_leaf",
    "retains_grad": "{0}.retains_grad",
    "_is_view": "{0}._is_view()",
    "_base": "{0}._base is not None and (tuple({0}._base.shape), {0}._base.stride(), {0}._base.requires_grad)",
    "untyped_storage": "{0}.untyped_storage().nbytes()",
    "is_shared": "{0}.is_shared()",
    "output_nr": "{0}.output_nr",
}
# Questions whose answer follows from a tensor's type, dtype, device, dispatch keys, sizes and strides, or that
# Dynamo leaves to the graph.
_GUARDED = re.compile(
    r"_*(sym_)?(shape|size|stride|dim|ndim|ndimension|numel|nelement|len|dtype|device|layout|requires_grad|grad|item)_*"
    r"|is_(cuda|cpu|xpu|mps|meta|xla|mtia|sparse\w*|nested|quantized|mkldnn|contiguous|floating_point|complex|signed)"
    r"|is_(conj|neg|inference|tensor|tensor_like|same_size|fake|\w+_tensor|\w+tensor)|has_torch_function\w*"
    r"|_has_torch_function\w*|tolist|element_size|itemsize|nbytes|get_device|type|result_type|_dispatch_keys|_assert\w*"
    r"|_check\w*|__(bool|int|float|index|contains|setitem|class)__|register_\w*hook|guard\w+|sym_\w+"
    r"|statically_known\w+|has_static_value|_unsafe_set_version_counter|_version|_?is_acceptable|can_use_\w+"
)


def write(guards: Translator, questions: Collection[str], names: Collection[str], graphs: Sequence[BuiltGraph]) -> None:
    asked = {name for name in questions if not _GUARDED.fullmatch(name)}
    if "backward" in asked:
        asked = asked - {"backward"} | {"grad_fn", "is_leaf"}
    # A question that is not known may be about anything.
    asked = set(_TRAITS) if asked - _TRAITS.keys() else asked
    traits = set()
    names = set(names).union(*(built.facts.called for built in graphs if built.facts))
    # An offset given to as_strided counts from the storage, and Inductor builds the input's own into the kernel.
    if any(name.startswith("as_strided") or name in ("resize_", "resize_as_", "set_") for name in names):
        traits.add("storage_offset")
    if any(built.facts and (built.facts.opaque or built.facts.has_subclasses) for built in graphs):
        traits |= {"storage_offset", "is_leaf", "_is_view"}
    paths = [tensor.path for tensor in guards.tensors.values()]
    # Dynamo knows these by identity, and so has no guard on any of their traits.
    lifted = (each for built in graphs for each in built.lifted if id(each) not in guards.tensors)
    paths += dict.fromkeys(map(guards.table.locate, lifted))
    for path in paths:
        # The next call has other tensors, so what the code asks of them is checked each time.
        for name in sorted(asked):
            guards.answer(_TRAITS[name], path)
        for name in sorted(traits - asked):
            guards.fact(guards.table.add(_TRAITS[name], path), Probe.ANSWER)
    for built in graphs:
        # Autograd treats a change to a leaf, a view and any other tensor in three ways.
        for index in built.record.mutated_inputs if built.record else ():
            if built.sources[index] is None or not torch.is_grad_enabled():
                continue
            if getattr(guards.values[path := guards.table.of_source(built.sources[index])], "requires_grad", False):
                guards.fact(guards.table.add("({0}.is_leaf, {0}._is_view())", path), Probe.ANSWER)
    # An output that is a view of one input may have been put down to another with the same storage.
    owners = [owner for owner, _ in helpers.storages(*(guards.values[path] for path in paths))]
    sharers = collections.Counter(owners)
    shared = [path for path, owner in zip(paths, owners, strict=True) if sharers[owner] > 1]
    chosen = paths if asked == set(_TRAITS) else shared
    if len(chosen) > 1:
        slots = ", ".join(f"{{{slot}}}" for slot in range(len(chosen)))
        guards.fact(guards.table.add(f"storages({slots})", *chosen), Probe.ANSWER)
