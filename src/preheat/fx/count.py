"""Counts the FLOPs and bytes of a graph, at any level from Dynamo's to Inductor's."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from preheat.errors import PreheatWarning
from preheat.fx import values
from preheat.fx.cost import Cost, dearest, total
from preheat.fx.errors import GraphError, one_line
from preheat.fx.fake_run import call, faking, is_gradient, is_input_check
from preheat.fx.formulas import Count
from preheat.fx.inplace import is_reshaper
from preheat.fx.inputs import bound_inputs
from preheat.fx.lowerings import fused_calls, is_lowering
from preheat.fx.operator_counter import OperatorCounter, cost_of_call, hides_axes, is_composite, label
from preheat.fx.operators import has_formula, operator_bytes, plain
from preheat.fx.regions import ModeSwitches, is_switch
from preheat.fx.subgraphs import SubgraphCall, calls_of, context_of, kind_of
from preheat.fx.values import MISSING, SYMBOLIC

Sizes = Mapping[Any, int]


def count_flops(
    graph_module: GraphModule, example_inputs: Sequence[Any] | None = None, *, sizes: Sizes | None = None
) -> Count:
    """Returns a graph's FLOPs, as ``measure`` finds them. It warns if a heavy operator is left out."""
    cost = measure(graph_module, example_inputs, sizes=sizes)
    if cost.uncounted:
        message = f"preheat: the FLOPs of {', '.join(cost.uncounted)} are uncounted; see preheat.fx.register_flops"
        warnings.warn(message, PreheatWarning, stacklevel=2)
    return cost.flops


def count_bytes(
    graph_module: GraphModule, example_inputs: Sequence[Any] | None = None, *, sizes: Sizes | None = None
) -> Count:
    """Returns the bytes that a graph's operators read and write if none is fused, as ``measure`` finds them."""
    return measure(graph_module, example_inputs, sizes=sizes).bytes


def measure(
    graph_module: GraphModule, example_inputs: Sequence[Any] | None = None, *, sizes: Sizes | None = None
) -> Cost:
    """Returns a graph's FLOPs and bytes, in total and for each node.

    It changes neither the graph nor its trace's guards.

    Shapes come from the graph's metadata, or from a run on fake copies of ``example_inputs``. ``sizes`` gives values
    to symbols, as ``Cost.at`` does.
    """
    module = values.module_of(graph_module)
    if example_inputs is None:
        mode, inputs = values.mode_of(module) or values.new_mode(), None
    else:
        mode = values.new_mode()
        inputs = {node: _concrete(it, mode) for node, it in bound_inputs(graph_module, example_inputs).items()}
    with faking(mode), contextlib.ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        cost = _Walk(module, mode, inputs).cost()
    if inputs is None and mode.shape_env is not None:
        hints = mode.shape_env.backed_var_to_val.items()
        cost = dataclasses.replace(cost, traced_sizes={str(name): int(hint) for name, hint in hints if hint.is_Integer})
    return cost if sizes is None else cost.at(sizes)


def _concrete(value: Any, mode: FakeTensorMode) -> Any:
    """Returns example inputs as fakes in ``mode`` with fixed sizes.

    A back end's may be symbolic, or in another mode.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            if leaf.node.hint is None:
                raise GraphError(f"the example input {leaf} depends on data; leave example_inputs out")
            return leaf.node.hint
        if isinstance(leaf, torch.Tensor) and leaf.dim() == 0 and leaf.is_cpu and not is_fake(leaf):
            # Dynamo passes a float that varies as such a tensor, and the graph reads its value.
            return mode.fake_tensor_converter.from_real_tensor(mode, leaf.detach().clone(), make_constant=True)
        if isinstance(leaf, torch.Tensor) and is_fake(leaf):
            shape, strides = ([convert(each) for each in sizes] for sizes in (leaf.shape, leaf.stride()))
            with mode:
                return torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.device)
        return values.faked(leaf, mode)

    return map_aggregate(value, convert)


class _Walk:
    """One pass over one graph. With ``inputs`` every node is run; without, only those that must be."""

    def __init__(self, module: GraphModule, mode: FakeTensorMode, inputs: Mapping[Node, Any] | None) -> None:
        self.module = module
        self.mode = mode
        if inputs is None and any(map(needs_full_run, module.graph.nodes)):
            inputs = {node: values.aliases(values.recorded(node)) for node in module.graph.find_nodes(op="placeholder")}
        self.trusts_metadata = inputs is None
        self.values = dict(inputs or {})

    def cost(self) -> Cost:
        costs = {}
        with ModeSwitches(filter(is_switch, self.module.graph.nodes), self._value) as switches:
            for node in self.module.graph.nodes:
                if is_switch(node):
                    switches.reach(node)
                elif node.op.startswith("call_") and not is_input_check(node):
                    costs[node] = self._visit(node)
        return dataclasses.replace(total(costs.values()), nodes=costs)

    def _value(self, node: Node) -> Any:
        if node not in self.values:
            if node.op == "get_attr" and not self.trusts_metadata:
                value = _concrete(values.attribute(self.module, node.target), self.mode)
            else:
                value = values.known(node, self.module)
            if value is MISSING:
                raise GraphError(f"{node.name} has no fake value: pass example_inputs")
            self.values[node] = values.faked(value, self.mode)
        return self.values[node]

    def _visit(self, node: Node) -> Cost:
        result = values.recorded(node) if self.trusts_metadata else MISSING
        if is_lowering(node):
            return self._lowering(node, result)
        if self.trusts_metadata and any(self._is_unknown(each) for each in node.all_input_nodes):
            # Tracers leave the metadata off some values that are not tensors, such as tokens.
            return self._without_arguments(node, result)
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        is_idle = result is MISSING and not node.users and not values.tensors_in([args, kwargs])
        if is_idle or (isinstance(result, (int, float, *SYMBOLIC)) and not has_formula(node.target)):
            return Cost()
        try:
            return self._count(node, args, kwargs, result)
        except GraphError:
            raise
        except Exception as error:
            if result is not MISSING and node.op != "call_module":
                # Its name still tells whether it is heavy.
                return cost_of_call(node.target, args, kwargs, result)
            raise GraphError(f"{node.name} cannot be run on fake tensors: {one_line(error)}") from error

    def _lowering(self, node: Node, result: Any) -> Cost:
        if result is MISSING:
            raise GraphError(f"{node.name} is an Inductor lowering, which is counted from metadata and not from inputs")
        moved = operator_bytes(None, [self._value(each) for each in node.all_input_nodes], {}, result)
        parts = fused_calls(node)
        if parts is None:
            return Cost(0, moved, (label(node.target),))
        return dataclasses.replace(total(cost_of_call(*each, None) for each in parts), bytes=moved)

    def _is_unknown(self, node: Node) -> bool:
        return node not in self.values and values.known(node, self.module) is MISSING

    def _without_arguments(self, node: Node, result: Any) -> Cost:
        if result is MISSING and node.users:
            unknown = next(filter(self._is_unknown, node.all_input_nodes))
            raise GraphError(f"{unknown.name} has no fake value: pass example_inputs")
        return cost_of_call(node.target if callable(node.target) else label(node.target), (), {}, result)

    def _count(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Cost:
        target, layer = node.target, []
        if node.op == "call_module":
            layer = [values.attribute(self.module, node.target)]
            target = type(layer[0])
        is_leaf = isinstance(target, OpOverload) and not is_composite(target)
        is_whole = node.op != "call_method" and has_formula(target)
        if not kind_of(node) and (hides_axes(args) or not (is_leaf or is_whole)):
            counter = OperatorCounter()
            self._run(node, args, kwargs, result, counter.watching())
            return total(counter.costs)
        if result is MISSING and (node.users or not kind_of(node)):
            result = self._run(node, args, kwargs, result, contextlib.nullcontext())
        if kind_of(node) and not has_formula(target):
            return self._higher_order(node, args, kwargs, result)
        return cost_of_call(target, (*layer, *args), kwargs, result)

    def _run(self, node: Node, args: Any, kwargs: Any, result: Any, watching: Any) -> Any:
        if self.trusts_metadata:
            args, kwargs = values.aliases((args, kwargs))
        with watching:
            computed = call(node, self.module, args, kwargs, self.mode)
        if result is MISSING:
            self.values[node] = computed
        return computed

    def _higher_order(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Cost:
        kind = kind_of(node)
        if calls := calls_of(node, args, kwargs):
            with context_of(node):
                costs = [self._subgraph(each, label(node.target)) for each in calls if not _is_zero(each.times)]
            return dearest(costs) if kind in ("cond", "switch") else total(costs)
        if kind == "with_effects":
            return cost_of_call(args[1], args[2:], kwargs, result)
        if kind == "out_dtype":
            return cost_of_call(args[0], args[2:], kwargs, result)
        if kind in ("auto_functionalized", "auto_functionalized_v2"):
            return cost_of_call(args[0], (), _own_keywords(args[0], kwargs), result)
        if kind in ("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"):
            first = 1 if kind == "run_with_rng_state" else 0
            return cost_of_call(args[first], args[first + 1 :], kwargs, result)
        return cost_of_call(node.target, args, kwargs, result)

    def _subgraph(self, use: SubgraphCall, caller: str) -> Cost:
        placeholders = use.graph.graph.find_nodes(op="placeholder")
        is_described = self.trusts_metadata and not any(values.recorded(each) is MISSING for each in placeholders)
        if is_described or use.operands is None:
            once = _Walk(use.graph, self.mode, None).cost()
        else:
            once = _Walk(use.graph, self.mode, dict(zip(placeholders, use.operands, strict=True))).cost()
        if use.times is None or use.operands is None:
            # One trip is counted, and the operator is named, because there may be any number of them.
            return total([once, Cost(uncounted=(caller,) if once.flops != 0 else ())])
        times = plain(use.times.node.expr) if isinstance(use.times, SYMBOLIC) else use.times
        return Cost(once.flops * times, once.bytes * times, once.uncounted)


def needs_full_run(node: Node) -> bool:
    """Returns whether a graph with this node has to be run from its inputs, whatever its metadata says."""
    if is_gradient(node):
        # The trace has already run this backward, and autograd allows that only once.
        return True
    if is_reshaper(node):
        # Dynamo records only the last shape of the tensor.
        return "example_value" in node.meta
    # Inside vmap, export records the shapes of one example.
    return getattr(node.target, "__name__", None) == "_add_batch_dim" and not hides_axes(values.recorded(node))


def _is_zero(times: Any) -> bool:
    return isinstance(times, int) and times <= 0


def _own_keywords(operator: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a functionalized call's keywords as its operator takes them.

    Such a call describes each tensor that it mutates as a view of one in a list.
    """
    from torch._higher_order_ops.auto_functionalize import get_mutable_args, read_view_information_from_args

    own = dict(kwargs)
    if (bases := own.pop("_all_bases", None)) is not None and isinstance(operator, OpOverload):
        views = read_view_information_from_args(*get_mutable_args(operator), own, bases)
        own |= map_aggregate(views, lambda view: view and view.regenerate_view(bases))
    return own
