"""What happens to a graph that Dynamo has traced: it is found in the store, or compiled and captured."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import decomposition
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx import GraphModule
from torch.utils._sympy.symbol import SymT, symbol_is_type

from preheat import process
from preheat.compat import dynamo
from preheat.counters import Outcome
from preheat.entry import records
from preheat.entry.digest import ContentDigest, of_content, of_inputs
from preheat.entry.program import LeanProgram, TorchProgram, gpu_parts_of, kernels_of, pieces_of, triton_modules_of
from preheat.entry.records import Graph, Record
from preheat.errors import NotReplayable, StoreError
from preheat.host import toolchain, unserved
from preheat.record.account.calls import RealCall
from preheat.record.containment import Containment
from preheat.record.cpu import assumptions, early_builds, kernels, precompiled_header, recipes, vectors
from preheat.record.cpu.assumptions import Assumptions
from preheat.record.gpu import placement
from preheat.record.gpu.shelf import GpuShelf
from preheat.record.graph import capture
from preheat.record.graph.facts import (
    GraphFacts,
    code_in_settings,
    input_facts,
    lifted_inputs,
    memory_layout,
    walked_by_settings,
)
from preheat.record.graph.split import Compile, Split
from preheat.record.graph.untraced import Ran, UntracedCode
from preheat.record.graph.weights import FreezableWeights
from preheat.record.graph.wrapper import Shelves
from preheat.record.regions import choice
from preheat.record.regions.joined import Joined
from preheat.record.request import CompileRequest
from preheat.record.trace import steering
from preheat.replay import lookup
from preheat.replay.devices import cpu, cuda, machine
from preheat.replay.devices.base import Origin
from preheat.replay.guards import helpers
from preheat.replay.identity import ambient
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.lookup import Query
from preheat.replay.program import programs, torch_loader

# A stored graph is compiled again only if the profile's sizes are this many times its own, or the other way round.
_WORTH_TUNING_AGAIN = 16
_LEAST_WORK_TO_TUNE = 256
# Triton has no class of error for this.
_NO_C_COMPILER = "Failed to find C compiler"


@dataclass
class BuiltGraph:
    """One graph's result. ``record`` is None if it cannot be stored."""

    call: Any
    outcome: Outcome
    sources: list[Any]
    lifted: list[torch.Tensor]
    facts: GraphFacts | None = None
    record: Graph | None = None
    ran: Ran = field(default_factory=Ran)
    # As in Shelves.
    pickled: list[Any] = field(default_factory=list)
    # False only where it is known to leave ``lifted`` as they are.
    may_change_lifted: bool = True


@dataclass
class GraphBuilder:
    """Builds the graphs of one frame, and publishes each as it is done."""

    query: Query
    request: CompileRequest
    containment: Containment
    built: list[BuiltGraph] = field(default_factory=list)
    blobs: dict[ContentDigest, bytes] = field(default_factory=dict)
    faults: list[StoreError] = field(default_factory=list)
    kernels_built: int = 0
    waited: float = 0.0
    # With suppress_errors, Dynamo skips a frame whose compile failed. The next process should try again.
    failed: bool = False
    # False where DistributedDataParallel cuts the graph itself.
    may_cut: bool = True
    # Gives the calls of the program's code that ran for real while Dynamo traced.
    real_calls: Callable[[], Iterable[RealCall]] = tuple

    @functools.cached_property
    def untraced(self) -> UntracedCode:
        return UntracedCode(self.query, self.containment)

    def build(self, graph: GraphModule, inputs: Sequence[Any], compile: Compile) -> BuiltGraph:
        job = _Job(self, graph, inputs)
        self.failed = True
        with dynamo.unset_settings_kept(), unserved.accounted_for():
            built = job.stored() or job.awaited_or_compiled(compile)
        self.failed = False
        self.built.append(built)
        return built


class _Job:
    def __init__(self, builder: GraphBuilder, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self.builder = builder
        self.cache = builder.request.cache
        self.records: list[tuple[str, Record]] = []
        self.graph = graph
        self.arguments = inputs
        self.lifted = lifted_inputs(graph)
        self.inputs = [*self.lifted.values(), *inputs]
        self.sources = [(getattr(graph, "_param_name_to_source", None) or {}).get(name) for name in self.lifted]
        self.sources += [getattr(node, "_dynamo_source", None) for node in graph.graph.find_nodes(op="placeholder")]
        self.symbols = [each for each in inputs if isinstance(each, torch.SymInt)]
        self.context = torch._guards.TracingContext.get()
        self.shape_env = self.context.fake_mode.shape_env
        self.hints = builder.request.steering.symbol_hints(self.shape_env.tracked_fakes or ())
        self.facts: GraphFacts | None = None
        self.devices = placement.devices_in(graph, self.inputs)
        self.on_cpu = all(device.type in machine.HOST.types for device in self.devices)
        self.weights = FreezableWeights(list(self.lifted.values()))
        self.guards_before = len(self.shape_env.guards)
        # ``portable_key`` is the key that a build for a portable target gives this graph.
        self.key = self.portable_key = ""
        with builder.containment.step(), torch._C.DisableTorchFunction():
            self._identify()

    def _identify(self) -> None:
        query = self.builder.query
        self.weights.read(query.options)
        if overruled := [name for name in kernels.build_settings() if f"options.{name}" in query.options]:
            raise NotReplayable(f"the option {overruled[0]} overrules the setting `target`")
        if unknown := machine.unknown_among(device.type for device in self.devices):
            raise NotReplayable(f"it runs on {unknown[0]}, and only code for CPUs and NVIDIA GPUs is stored")
        if helpers.inlines_saved_tensor_hooks():
            raise NotReplayable("hooks on saved tensors are compiled into its graph")
        # Its own fingerprinter, so that the key does not depend on which stored entries were tried before.
        facts = GraphFacts(self.graph, Fingerprinter())
        facts.add_code_that_ran(self.builder.real_calls(), walked_by_settings(query))
        facts.add_notes_for_passes(self.graph, code_in_settings(query))
        self.facts = facts
        if facts.has_subclasses:
            return
        portable = {name: value for name, value in query.ambient.items() if name != ambient.THREADS}
        # Without a key the graph is still stored with its frame; it only cannot be found from another trace.
        with contextlib.suppress(NotReplayable):
            sizes = InstructionTranslator.current_tx().output.input_source_to_sizes_strides
            pairs = zip(self.inputs, self.sources, strict=True)
            inputs = [input_facts(value, sizes.get(source), facts.fingerprints) for value, source in pairs]
            rest = (sorted(query.options.items()), memory_layout(self.inputs))
            self.key, self.portable_key = (
                of_inputs(of_inputs(facts.digest, sorted(state.items()), *rest), inputs, self._known_about_sizes())
                for state in (portable if kernels.build_settings() else query.ambient, portable)
            )

    def _has_subclasses(self) -> bool:
        return self.facts is not None and self.facts.has_subclasses

    def _is_for_one_rank(self) -> bool:
        """Returns True for a graph that is likely to make DTensors. torch's loader then holds this rank's mesh."""
        return bool(self.facts and self.facts.has_dtensors and (torch.is_grad_enabled() or self.lifted))

    def _has_symbolic_floats(self) -> bool:
        return any(symbol_is_type(each, SymT.FLOAT) for each in self.shape_env.var_to_range)

    def _keys(self) -> list[str]:
        """Returns the keys to look under. A portable entry also serves a process that has no `target` setting."""
        return list(dict.fromkeys([self.key, self.portable_key] if self.builder.request.is_confirming else [self.key]))

    def _built(self, call: Any, outcome: Outcome, record: Graph | None = None) -> BuiltGraph:
        return BuiltGraph(call, outcome, self.sources, list(self.lifted.values()), self.facts, record)

    def _known_about_sizes(self) -> list[str]:
        env = self.shape_env
        asserts = (each.expr for group in env.deferred_runtime_asserts.values() for each in group)
        known = [*(guard.expr for guard in env.guards), *asserts, *env.var_to_range.items(), *env.replacements.items()]
        # The first recorder may have stored such a graph with another call's float built in.
        return sorted(map(str, known)) + ["floats"] * self._has_symbolic_floats()

    def awaited_or_compiled(self, compile: Compile) -> BuiltGraph:
        builder, cache = self.builder, self.cache
        is_shared = bool(self.key and cache and builder.request.reuse)
        # With no key, others can still load the frame's entry, unless it is tied to this GPU or rank.
        is_untied = self.on_cpu and self.facts and self.facts.has_subclasses and not self._is_for_one_rank()
        if not (is_shared or (is_untied and cache and builder.request.reuse)):
            builder.request.stop_sharing()
        started = time.perf_counter()
        with contextlib.ExitStack() as lease:
            if is_shared:
                lease.enter_context(builder.request.lease(self.key))
            builder.waited += time.perf_counter() - started
            if cache is not None and is_shared:
                with builder.containment.step(required=False):
                    for key in self._keys():
                        cache.fetch(Graph, key)
                    if any(cuda.is_tied_to_another(it.target) for it in cache.find(Graph, self.key).records.values()):
                        # Each GPU needs a compile of its own, so the ranks must not take turns.
                        lease.close()
                        builder.request.stop_sharing()
            built = self.stored() or self.compiled(compile)
            with builder.containment.step():
                for key, record in self.records if cache else ():
                    cache.publish(key, record, builder.blobs)  # type: ignore[union-attr]
        return built

    def _tuned_for(self) -> int:
        """The product of the dynamic sizes that kernels would be tuned for."""
        hints = (self.hints.get(it.node.expr, it.node.hint) for it in self.symbols)
        # The hint of a ragged size is no number.
        return min(math.prod(max(1, it or 1) for it in hints if not isinstance(it, torch.SymInt)), 2**62)

    def _is_well_tuned(self, record: Graph) -> bool:
        if not (self.hints and record.tuned_for and self.builder.request.may_build):
            return True
        smaller, larger = sorted((record.tuned_for, self._tuned_for()))
        return larger < _WORTH_TUNING_AGAIN * smaller or larger < _LEAST_WORK_TO_TUNE or not toolchain.has_compiler()

    def stored(self) -> BuiltGraph | None:
        return next(filter(None, map(self._stored_under, self._keys())), None)

    def _stored_under(self, key: str) -> BuiltGraph | None:
        cache = self.cache
        if not (key and cache and self.builder.request.reuse):
            return None
        with self.builder.containment.step(required=False):
            listing = cache.find(Graph, key)
            self.builder.faults += listing.faults
            for name, record in listing.records.items():
                if (
                    self._fits(record)
                    and self._is_well_tuned(record)
                    and not lookup.is_quarantined(cache, record.program)
                ):
                    try:
                        if assumptions.are_unrecorded(record.target, map(cache.blob, record.blobs)):
                            continue
                        call = programs.load(cache, record.program, list(self.lifted.values()))
                    except StoreError as fault:
                        self.builder.faults.append(fault)
                        cache.discard(name)
                        continue
                    # Evaluated on the symbols, they become guards of this trace, as Inductor's did of the first.
                    if self._hold(record.shape_guards, self.symbols):
                        process.note_use(name)
                        return self._built(call, Outcome.GRAPH_HIT, record)
        return None

    def _hold(self, guards: str, sizes: Sequence[Any]) -> bool:
        return not guards or bool(self.shape_env.evaluate_guards_expression(guards, sizes))

    def _fits(self, record: Graph) -> bool:
        hints = [symbol.node.hint for symbol in self.symbols]
        if machine.shortfalls(record.target) or (record.shape_guards and None in hints):
            return False
        if not self.weights.have(record.frozen):
            return False
        # An older recorder's key left out some of what can change a graph. Its kernels are still reused.
        if record.recorder < records.RECORDER and self.builder.request.may_build and toolchain.has_compiler():
            return False
        return self._hold(record.shape_guards, hints) and self._apart(record.mutated_inputs)

    def _apart(self, mutated: list[int]) -> bool:
        others = [each for i, each in enumerate(self.inputs) if i not in mutated and isinstance(each, torch.Tensor)]
        return not mutated or helpers.apart([self.inputs[i] for i in mutated], others)

    def compiled(self, compile: Compile) -> BuiltGraph:
        request = self.builder.request
        # With symbolic floats, AOTAutograd may yet ask Dynamo for another trace, whose graph may be stored.
        may_restart = self._has_symbolic_floats()
        try:
            if (request.is_confirming or not request.may_build) and (built := self._from_stored_kernels(compile)):
                return built
            if request.may_build and (not self.on_cpu or may_restart or toolchain.has_compiler()):
                self._prepare_compiler()
                return self._compile_and_capture(compile)
        except Exception as error:
            if isinstance(getattr(error, "inner_exception", error), InvalidCxxCompiler) or _NO_C_COMPILER in str(error):
                pass
            elif not any("bw_compile" in frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise
            elif request.may_build:
                # torch compiles a backward only when it is needed, and this one may never be.
                self.builder.containment.refuse("its backward does not compile")
                with dynamo.without_graph_caches(serialisable=False):
                    return self._built(compile(self.graph, self.arguments), Outcome.COMPILE)
        return self._built(_uncompiled(self.graph, self.arguments), Outcome.EAGER_FALLBACK)

    def _prepare_compiler(self) -> None:
        with self.builder.containment.step(required=False):
            precompiled_header.begin()
            if self.on_cpu and toolchain.has_compiler():
                with torch._inductor.config.patch(kernels.build_settings()):
                    vectors.probe()

    def _from_stored_kernels(self, compile: Compile) -> BuiltGraph | None:
        """Runs Inductor with no compiler. Returns None if the graph needs a kernel that the store lacks."""
        builder = self.builder
        if not (self.on_cpu and self.cache and builder.request.reuse):
            return None
        found = []
        with builder.containment.step(required=False):
            # Each guess costs a run of Inductor, which is worth it only if the other way is to run eagerly.
            can_build = builder.request.may_build and toolchain.has_compiler()
            found = recipes.of_frame(builder.query, self.cache, guess_threads=not can_build)
        for attempt in map(recipes.RecipeRun, found or [recipes.of_this_machine()]):
            try:
                built = self._compile_and_capture(compile, attempt)
            except Exception:
                if not attempt.needed_compiler:
                    raise
            else:
                recipes.note_success(attempt.recipe)
                return built
        return None

    def _run(self, compile: Compile) -> Any:
        query = self.builder.query
        if not self.builder.may_cut:
            return compile(self.graph, self.arguments)
        if query.arguments.get("regions"):
            return choice.by_regions_or_whole(query, self.facts, compile, self.graph, self.arguments)
        started = time.perf_counter()
        call = compile(self.graph, self.arguments)
        if (seconds := time.perf_counter() - started) > choice.LONG_SECONDS:
            # Inductor has changed the graph by now, perhaps beyond reading.
            with contextlib.suppress(Exception):
                choice.suggest(query, self.facts, self.graph, self.arguments, seconds)
        return call

    def _compile_and_capture(self, compile: Compile, attempt: recipes.RecipeRun | None = None) -> BuiltGraph:
        builder = self.builder
        shelf = kernels.KernelCache(self.cache, builder.faults, attempt)
        builder.request.steering.had_effect |= bool(self.hints)
        # Inductor keeps a copy of its table, which would lack a decomposition that the key already holds.
        decomposition.fast_random_decomps.cache_clear()
        started = time.perf_counter()
        is_stored = bool(self.facts and self.cache)
        # torch cannot serialise a frozen graph.
        is_serialised = is_stored and not self.weights.may_freeze
        with (
            dynamo.without_graph_caches(serialisable=is_serialised),
            torch._functorch.config.patch(
                {**(_STORABLE if is_stored else {}), **(_SERIALISABLE if is_serialised else {})}
            ),
            torch._inductor.config.patch(kernels.build_settings(attempt.recipe.label if attempt else "")),
            attempt.applied() if attempt else early_builds.starting(),
            assumptions.watching(probes=attempt is None and toolchain.has_compiler()) as assumed,
            torch_loader.kernels_from(shelf.request),
            steering.tuning_for(self.hints),
            capture.watching_assembly() as assembly,
            builder.untraced.watching(self.facts.walked if self.facts else set(), self._has_subclasses()),
        ):
            call = self._run(compile)
        # An autotuner passes over the choices that it cannot build, and a template is fit only for its own count.
        if attempt and (attempt.needed_compiler or (attempt.recipe.threads and assumed.thread_count)):
            attempt.refuse_compiler()
        is_hit = attempt or (builder.request.is_confirming and self.on_cpu and not shelf.built)
        built = self._built(call, Outcome.GRAPH_HIT if is_hit else Outcome.COMPILE)
        built.ran = builder.untraced.observed
        if assembly.metadata is not None and not isinstance(call, Split | Joined):
            built.may_change_lifted = any(index < len(self.lifted) for index in assembly.mutated_inputs())
        builder.kernels_built += len(shelf.built)
        if assumed.failed_probe:
            builder.containment.refuse(assumed.failed_probe)
        elif self.cache is not None:
            with builder.containment.step(required=False):
                self.records += shelf.records()
            if self.facts is not None and builder.untraced.is_covered:
                with builder.containment.step(), torch._C.DisableTorchFunction():
                    self._capture(built, assembly, shelf, assumed, time.perf_counter() - started)
            builder.blobs |= shelf.blobs
        return built

    def _capture(
        self,
        built: BuiltGraph,
        assembly: capture.AotPieces,
        shelf: kernels.KernelCache,
        assumed: Assumptions,
        seconds: float,
    ) -> None:
        builder, cache = self.builder, self.cache
        assert cache is not None and self.facts is not None
        if assembly.metadata is None:
            raise NotReplayable("its graph did not pass through AOTAutograd")
        split = built.call if isinstance(built.call, Split | Joined) else None
        mutated = (split or assembly).mutated_inputs()
        if not (split or len(assembly.metadata.input_info) == len(self.inputs)) or not self._apart(mutated):
            raise NotReplayable("it changes an input that shares memory with another input")
        shelves = Shelves(shelf, GpuShelf(), built.pickled, self.facts.with_new_contexts, list(self.lifted.values()))
        captured = split.capture(shelves) if split else capture.capture(built.call, assembly, shelves)
        data = records.pack(captured)
        digest = of_content(data)
        if lookup.is_quarantined(cache, digest):
            raise NotReplayable("--check has quarantined this very graph")
        binaries = sorted(kernels_of(captured))
        builder.blobs |= shelves.gpu.blobs | {digest: data}
        shape_guards = self._shape_guards(self.guards_before)
        gpu_blobs = sorted({*(part.kernels for part in gpu_parts_of(captured)), *triton_modules_of(captured)})
        facts = self.facts
        runs_unseen_code = bool(facts.walked or facts.opaque or facts.operators or walked_by_settings(builder.query))
        runs_unseen_code |= facts.has_subclasses
        needs = shelf.target_of(binaries, assumed.thread_count)
        if assembly.freezing.needs_this_cpu:
            needs = kernels.for_this_cpu(needs)
        features = {
            "freezing": any(isinstance(piece, LeanProgram) and piece.fold for piece in pieces_of(captured)),
            "regions": isinstance(split, Joined),
            "cpp-wrapper": any(cpu.is_whole_graph(shelf.blobs[each]) for each in binaries),
        }
        built.record = Graph(
            blobs=[digest, *binaries, *gpu_blobs],
            target=placement.target_of(needs, self.graph, self.devices, runs_unseen_code, shelves.gpu.tie),
            program=digest,
            shape_guards=shape_guards or "",
            mutated_inputs=mutated,
            seconds=round(seconds, 2),
            tuned_for=self._tuned_for(),
            recorder=records.RECORDER,
            requires=[name for name, is_used in features.items() if is_used],
            frozen={} if split else self.weights.digests_of(assembly.frozen_inputs(), facts.called),
        )
        if self.key and shape_guards is not None:
            self.records.append((self.key, built.record))
        shelves.gpu.keep_tuning(gpu_parts_of(captured), Origin(cache, digest))
        if any(isinstance(piece, TorchProgram) for piece in pieces_of(captured)):
            built.call = torch_loader.keeping_tuning(built.call, cache, digest)

    def _shape_guards(self, before: int) -> str | None:
        """The conditions on sizes that the compiled graph needs, or None if they cannot be put in terms of inputs."""
        env = self.shape_env
        inputs = {each.node._expr for each in self.symbols}
        if self.context.guards_context.aotautograd_guards:
            return None
        if any(not guard.expr.free_symbols <= inputs for guard in env.guards[before:]):
            return None
        if not self.symbols:
            return ""
        return env.produce_guards_expression(self.symbols, guards=env.get_pruned_guards(self.symbols)) or ""


def _uncompiled(graph: GraphModule, inputs: Sequence[Any]) -> Any:
    """Returns a function that runs the graph eagerly."""
    names = (str(getattr(node.target, "__name__", "")) for node in graph.graph.nodes if node.op == "call_function")
    # A graph has no ``finally``, so an error would leave such a mode switched on. AOTAutograd traces the modes away.
    return aot_eager(graph, inputs) if any(map(_SWITCHES_A_MODE.match, names)) else graph.forward


_SWITCHES_A_MODE = re.compile(r"_*(enter|set|push)_|.*_increment_nesting|_sdpa_kernel")
_STORABLE: Mapping[str, bool] = {
    # An entry holds forward and backward together: a warm process could not compile the backward later.
    "force_non_lazy_backward_lowering": True,
    # A backward that is compiled early cannot know whether retain_graph will want its buffers back.
    "donated_buffer": False,
}
# These keep the graph in the form that torch's own loader reads, in case the lean one does not cover it.
_SERIALISABLE: Mapping[str, bool] = {"bundled_autograd_cache": True, "bypass_autograd_cache_key": True}
