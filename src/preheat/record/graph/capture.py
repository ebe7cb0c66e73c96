"""Turns what AOTAutograd and Inductor built into a program that can be stored."""

from __future__ import annotations

import contextlib
import functools
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.eval_frame import innermost_fn
from torch._functorch._aot_autograd.runtime_wrappers import (
    AOTDispatchAutograd,
    RuntimeWrapper,
    SerializableCompiledFunction,
)
from torch._inductor.output_code import CompiledFxGraph

from preheat.compat import dynamo, patches
from preheat.entry.gpu import Setting
from preheat.entry.program import (
    Alias,
    Backward,
    Base,
    Fold,
    Layout,
    LeanProgram,
    Part,
    TorchProgram,
    Wrapper,
    WriteBack,
)
from preheat.errors import NotLean, NotReplayable
from preheat.notices import logger
from preheat.record.gpu import layers
from preheat.record.graph import subclasses, wrapper
from preheat.record.graph.freezing import Freezing, refuse_unless_storable
from preheat.record.graph.wrapper import Shelves
from preheat.replay.identity.fingerprint import cells

_DIFFERENTIATED = ("non_alias", "unsafe_view_alias", "custom_function_view")


@dataclass
class AotPieces:
    """The pieces that AOTAutograd put together last."""

    wrapper: Any = None
    inner: Any = None
    metadata: Any = None
    result: Any = None
    autograd: Any = None
    replays_views: bool = False
    graph_settings: dict[str, Setting] = field(default_factory=dict)
    freezing: Freezing = field(default_factory=Freezing)

    def mutated_inputs(self) -> list[int]:
        inputs = self.metadata.input_info
        return [index for index, each in enumerate(inputs) if each.mutates_data or each.mutates_metadata]

    def flat_inputs(self) -> list[Part]:
        """Returns where each input of the graph that Inductor was given comes from."""
        plain = [Part(index, ()) for index in range(len(self.metadata.input_info))]
        return subclasses.parts_of_inputs(self.metadata) or plain

    def frozen_inputs(self) -> list[int]:
        flat = self.flat_inputs() if self.freezing.frozen else []
        return sorted({flat[index].input for index in self.freezing.frozen})


@contextlib.contextmanager
def watching_assembly() -> Iterator[AotPieces]:
    """AOTAutograd takes these two steps both after a compile and after a hit in torch's own cache."""
    assembly = AotPieces()
    wrap, join = RuntimeWrapper.post_compile, AOTDispatchAutograd.post_compile

    def wrapping(self: Any, compiled: Any, config: Any, *, runtime_metadata: Any) -> Any:
        result = wrap(self, compiled, config, runtime_metadata=runtime_metadata)
        assembly.wrapper, assembly.inner, assembly.metadata, assembly.result = self, compiled, runtime_metadata, result
        assembly.replays_views = torch._functorch.config.view_replay_for_aliased_outputs
        assembly.graph_settings = layers.graph_settings()
        return result

    # The pieces of a split graph are watched inside the whole, and torch 2.11's arguments are read by their names.
    @functools.wraps(join)
    def joining(*args: Any, **kwargs: Any) -> Any:
        assembly.autograd = spec = dynamo.autograd_parts(join, args, kwargs)
        # At run time torch reads None as "some buffers may be donated", and refuses retain_graph.
        spec.fw_metadata.bw_donated_idxs = spec.fw_metadata.bw_donated_idxs or []
        return join(*args, **kwargs)

    with (
        patches.WRAP_GRAPH.replaced(wrapping),
        patches.JOIN_BACKWARD.replaced(staticmethod(joining)),
        assembly.freezing.watching(),
    ):
        yield assembly


def _bare(function: Any, *harmless: str) -> Any:
    """What is inside the wrappers that add no behaviour, or whose behaviour the lean loader has itself."""
    while True:
        function = innermost_fn(function)
        if isinstance(function, SerializableCompiledFunction):
            function = function.compiled_fn
        elif _qualname(function).startswith("FakifiedOutWrapper.") and cells(function).get("fakified_out", ...) is None:
            # It answered one call with fake tensors, for the next piece of a split graph to be compiled on.
            function = function.__wrapped__
        elif _qualname(function).startswith(dynamo.IDLE_WRAPPERS):
            function = cells(function)["compiled_fn"]
        elif getattr(getattr(function, "__code__", None), "co_name", None) in harmless:
            function = function.__wrapped__
        else:
            return function


def _wrapper(function: Any, assembly: AotPieces, shelves: Shelves) -> Wrapper:
    function = _bare(function, "_effect_tokens_wrapper")
    if isinstance(function, CompiledFxGraph):
        return wrapper.from_inductor(function, shelves, assembly.graph_settings)
    if _qualname(function).startswith("make_boxed_func"):
        module = getattr(cells(function).get("f"), "__self__", None)
        if isinstance(module, torch.fx.GraphModule):
            return wrapper.from_empty_graph(module)
    raise NotLean(f"AOTAutograd wraps it in {_qualname(function) or type(function).__name__}")


def _qualname(function: Any) -> str:
    return getattr(getattr(function, "__code__", None), "co_qualname", "")


def _aliases(assembly: AotPieces) -> Iterator[Alias]:
    outputs = assembly.metadata.output_info
    for index, output in enumerate(outputs):
        kind, base = output.output_type.name, output.base_idx
        if kind in _DIFFERENTIATED:
            continue
        steps = output.view_meta_sequence.sequence if assembly.replays_views and output.view_meta_sequence else None
        pickled = b"" if steps is None or any(step.has_symbolic_inputs for step in steps) else pickle.dumps(steps)
        if kind in ("is_input", "alias_of_input"):
            yield Alias(
                index,
                Base.SAME_INPUT if kind == "is_input" else Base.VIEW_OF_INPUT,
                base,
                output.requires_grad,
                pickled,
            )
        elif kind == "alias_of_intermediate_base_is_user_output":
            yield Alias(index, Base.VIEW_OF_RESULT, base, output.requires_grad, pickled)
        elif kind in ("alias_of_intermediate", "alias_of_intermediate_save_as_output"):
            yield Alias(index, Base.VIEW_OF_RESULT, len(outputs) + base, output.requires_grad, pickled)
        else:
            raise NotLean(f"an output is of the kind {kind}")


def _write_backs(metadata: Any) -> Iterator[WriteBack]:
    if any(stream is not None for stream in metadata.mutated_inp_stream_indices or ()):
        raise NotLean("it changes an input on another stream")
    for index in metadata.mutated_inp_runtime_indices:
        each = metadata.input_info[index]
        if getattr(each, "mutation_is_shallow_copy_data", False):
            raise NotLean("it assigns to an input's .data")
        yield WriteBack(index, each.mutates_data, each.mutates_metadata, each.mutates_storage_metadata, each.is_leaf)


def _layout(tangent: Any) -> Layout:
    expected = tangent.memory_format
    if expected.memory_format is not None:
        return Layout(memory_format=str(expected.memory_format).removeprefix("torch."))
    return Layout(tuple(map(int, expected.size)), tuple(map(int, expected.stride)))


def _span(part: slice) -> tuple[int | None, int | None]:
    return part.start, part.stop


def _backward(assembly: AotPieces, shelves: Shelves) -> Backward:
    spec, meta = assembly.autograd, assembly.metadata
    if spec.compiled_bw_func is None:
        raise NotReplayable("its backward was not compiled with its forward")
    if spec.backward_state_indices or meta.num_graphsafe_rng_states or meta.bw_donated_idxs:
        raise NotLean("its backward shares state with its forward")
    changed = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
    first = len(changed)
    returned = first + meta.num_outputs + meta.num_intermediate_bases
    if meta.num_opaque_objects_saved_for_bw:
        raise NotLean("it saves objects for its backward")
    differentiated = [i for i, each in enumerate(changed) if each.mutates_data and each.requires_grad]
    differentiated += [
        first + i
        for i, each in enumerate(meta.output_info)
        if each.output_type.name in _DIFFERENTIATED
        and issubclass(each.raw_type, torch.Tensor)
        and dynamo.takes_gradient(each)
    ]
    differentiated += range(first + meta.num_outputs, returned)
    hidden = [i for i, each in enumerate(changed) if each.mutates_metadata and not each.mutates_data]
    return Backward(
        wrapper=_wrapper(spec.compiled_bw_func, assembly, shelves),
        returned=returned,
        saved=_span(meta.tensors_saved_for_backwards_with_vc_check_slice),
        saved_unchecked=_span(meta.tensors_saved_for_backwards_no_vc_check_slice),
        saved_sizes=_span(meta.symints_saved_for_backwards_slice),
        saved_inputs=dynamo.saved_inputs(meta),
        tangents=list(zip(differentiated, map(_layout, meta.subclass_tangent_meta), strict=True)),
        hidden=hidden + [first + i for i in meta.aliased_out_indices],
        unsafe_views=[first + i for i in meta.unsafe_view_out_indices],
        non_differentiable=[i for i, each in enumerate([*changed, *meta.output_info]) if not each.requires_grad],
        detached_inputs=list(spec.indices_of_inps_to_detach),
        tokens=meta.num_backward_tokens,
        deterministic=meta.deterministic is not False,
        mutates_inputs=bool(meta.indices_of_inputs_that_requires_grad_with_mutations_in_bw),
    )


def _frozen(function: Any, assembly: AotPieces, shelves: Shelves) -> tuple[Wrapper, Fold]:
    """Returns a frozen graph's wrapper, and how to make the constants that it lacks."""
    freezing, meta = assembly.freezing, assembly.metadata
    if _bare(function) is not freezing.wrapper or meta.tokens:
        raise NotLean("it is frozen, and has side effects that must keep their order")
    derived: dict[str, Any] = {}

    def to_store(constants: dict[str, Any]) -> dict[str, Any]:
        derived.update((name, it) for name, it in constants.items() if freezing.is_derived(it))
        rest = {name: it for name, it in constants.items() if name not in derived}
        refuse_unless_storable(rest, shelves.lifted)
        return rest

    if isinstance(graph := _bare(freezing.graph), CompiledFxGraph):
        forward = wrapper.from_inductor(graph, shelves, assembly.graph_settings, to_store)
    else:
        forward = _wrapper(graph, assembly, shelves)
    return forward, freezing.fold(derived, assembly.flat_inputs(), shelves.lifted)


def _lean(compiled: Any, assembly: AotPieces, shelves: Shelves) -> LeanProgram:
    meta = assembly.metadata
    if _bare(compiled, "forward") is not assembly.result:
        raise NotLean("AOTAutograd rearranges its inputs")
    training = assembly.wrapper.trace_joint
    if meta.is_rng_op_functionalized or (training and assembly.autograd.maybe_subclass_meta is not None):
        raise NotLean("it has tensor subclasses or functional random state")
    parts = subclasses.parts_of_inputs(meta)
    forward = assembly.autograd.compiled_fw_func if training else assembly.inner
    forward = _bare(forward).__wrapped__ if parts else forward
    is_frozen = assembly.freezing.wrapper is not None
    stored, fold = _frozen(forward, assembly, shelves) if is_frozen else (_wrapper(forward, assembly, shelves), None)
    return LeanProgram(
        forward=stored,
        backward=_backward(assembly, shelves) if training else None,
        outputs=meta.num_outputs,
        write_backs=list(_write_backs(meta)),
        aliases=list(_aliases(assembly)),
        version_bumps=list(meta.mutated_graph_handled_indices_seen_by_autograd) if meta.keep_input_mutations else [],
        dynamic_dims=[(i, sorted(each.dynamic_dims)) for i, each in enumerate(meta.output_info) if each.dynamic_dims],
        tokens=len(meta.tokens),
        without_autocast=assembly.wrapper.disable_amp,
        grad_mode_after=meta.grad_enabled_mutation,
        parts=parts,
        fold=fold,
    )


def _for_torch(compiled: Any, assembly: AotPieces, shelves: Shelves, why: NotLean) -> TorchProgram:
    if assembly.freezing.wrapper is not None:
        raise NotReplayable(f"{why}, and torch's own loader takes no frozen graph")
    if getattr(compiled, "serialize", None) is None:
        raise NotReplayable(f"{why}, and torch cannot serialise it")
    shelves.pickled.extend(subclasses.held_by_pickle(assembly.metadata, assembly.autograd, shelves.with_new_contexts))
    bundled = BundledAOTAutogradSerializableCallable
    pickled = bundled.serialize_compile_artifacts(bundled(compiled))
    entry = compiled.serialize()
    graphs = [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part is not None]
    sources = [graph.source_code for graph in graphs]
    for graph in graphs:
        wrapper.refuse_cpp_for_gpus(graph)
    kernels = {
        name: shelves.cpu.digest_by_source(name) for source in sources for name in wrapper.kernel_sources(source)
    }
    # Stack traces and comments name this machine's folders. The same length keeps the pickle whole.
    folders = re.compile(rb'(?:(?<=File ")|(?<=# kernel path: ))/[\x20\x21\x23-\x7e]*/(?=\w+\.py)')
    pickled = folders.sub(lambda found: b"_" * len(found[0]), pickled)
    if not any(map(wrapper.uses_gpu, graphs)):
        return TorchProgram(pickled, kernels)
    triton_platform = patches.TRITON_PLATFORM.owner.platform_key()
    return TorchProgram(pickled, kernels, assembly.graph_settings, shelves.gpu.triton_modules(), triton_platform)


def capture(compiled: Any, assembly: AotPieces, shelves: Shelves) -> LeanProgram | TorchProgram:
    try:
        return _lean(compiled, assembly, shelves)
    except NotLean as why:
        logger.debug("a graph needs torch's own loader, because %s", why)
        return _for_torch(compiled, assembly, shelves, why)
