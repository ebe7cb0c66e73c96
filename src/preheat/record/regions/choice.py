"""Decides whether a graph is compiled by regions, and says so when one should have been."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx import GraphModule

from preheat import notices
from preheat.record.graph.facts import GraphFacts, code_in_settings, lifted_inputs
from preheat.record.graph.split import Compile
from preheat.record.regions import blocks, joined
from preheat.record.regions.pieces import Indivisible, Whole
from preheat.replay import frames
from preheat.replay.lookup import Query

# A shorter compile is not worth a word.
LONG_SECONDS = 30
_LEAST_SHARE_TO_MENTION = 0.5


def _refuse_unsuitable(query: Query, graph: GraphModule, facts: GraphFacts | None) -> None:
    env = torch._guards.TracingContext.get().fake_mode.shape_env
    options = {name: it for name, it in query.options.items() if not name.startswith("passes[")}
    has_cuda_graphs = options["mode"] in ("reduce-overhead", "max-autotune") or torch._inductor.config.triton.cudagraphs
    has_cuda_graphs |= options.get("options.triton.cudagraphs") == "True"
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    obstacles = {
        "it has collectives or other side effects": facts is None or facts.has_side_effects or facts.has_dtensors,
        "it is frozen, or is an optimizer's": lifted_inputs(graph),
        "it has a dynamic float, or a size that depends on data": any(it.name[0] != "s" for it in env.var_to_range),
        "a CUDA graph is best kept whole": has_cuda_graphs and any(getattr(it, "is_cuda", False) for it in values),
        "the program's own passes for Inductor may treat its layers differently": code_in_settings(query, options),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise Indivisible(obstacle)


def by_regions_or_whole(
    query: Query, facts: GraphFacts | None, compile: Compile, graph: GraphModule, inputs: Sequence[Any]
) -> Any:
    try:
        _refuse_unsuitable(query, graph, facts)
        return joined.compile_by_regions(compile, graph, inputs)
    except Indivisible as why:
        notices.tell(f"{frames.identify(query.frame).name} is compiled whole, since {why}")
    except InvalidCxxCompiler:
        raise
    except Exception as error:  # If the program is at fault, the whole graph raises it again.
        if isinstance(getattr(error, "inner_exception", None), InvalidCxxCompiler):
            raise
        notices.logger.info("a graph is compiled whole, since a piece failed", exc_info=True)
    return compile(graph, inputs)


def suggest(query: Query, facts: GraphFacts | None, graph: GraphModule, inputs: Sequence[Any], seconds: float) -> None:
    """Says, once in a process, that a long compile of a whole graph would have been shorter by regions."""
    try:
        _refuse_unsuitable(query, graph, facts)
        share = blocks.calls_saved(blocks.cut(whole := Whole(graph, inputs))) / len(whole.body)
    except Indivisible:
        return
    if share >= _LEAST_SHARE_TO_MENTION and notices.is_first("regions"):
        # No warning, since nothing is wrong.
        print(
            f"preheat: {frames.identify(query.frame).name} took {seconds:.0f} s to compile, and {share:.0%} of it "
            'repeats other blocks. regions="auto" (or PREHEAT_REGIONS=auto) compiles each kind of block once',
            file=sys.stderr,
            flush=True,
        )
