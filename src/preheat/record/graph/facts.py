"""Reads a graph that Dynamo traced: what it depends on beyond its guards, and the key of its compiled form."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_static_address_type
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.fx import GraphModule, Node

from preheat.compat import dtensor
from preheat.entry.digest import InputDigest, of_inputs
from preheat.errors import NotReplayable
from preheat.record.account.calls import RealCall, function_of
from preheat.replay import subclasses
from preheat.replay.identity import custom_operators, opaque
from preheat.replay.identity.fingerprint import Fingerprinter, cells, is_torch_function, is_torch_name, literal, name_of
from preheat.replay.identity.origins import home_of
from preheat.replay.lookup import Query
from preheat.replay.tensors import device_name

# Higher-order operators whose whole meaning is in the graph. Others refer to tables that live in the process.
_SELF_CONTAINED = frozenset(
    {"autograd_function_apply", "tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph"}
    | {"cond", "switch", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention", "foreach_map"}
    | {"wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled", "hints_wrapper", "out_dtype", "print"}
)
_PLAIN_MODULES = ("builtins", "_operator", "operator", "math")


def _are_torch_own(held: Iterable[Any], depth: int) -> bool:
    return depth < 6 and all(_is_torch_own(each, depth + 1) for each in held)


def _is_torch_own(target: Any, depth: int = 0) -> bool:
    if isinstance(target, types.FunctionType):
        return is_torch_function(target) and _are_torch_own(cells(target).values(), depth)
    if isinstance(target, types.MethodType):
        return _is_torch_own(target.__func__, depth) and _is_torch_own(target.__self__, depth)
    if literal(target) is not None or isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return True
    if not isinstance(target, type | types.BuiltinFunctionType) and not hasattr(target, "__objclass__"):
        state = getattr(target, "__dict__", None)
        return is_torch_name(type(target).__module__) and state is not None and _are_torch_own(state.values(), depth)
    home = getattr(getattr(target, "__objclass__", target), "__module__", None)
    home = home or getattr(getattr(target, "__self__", None), "__module__", None)
    return is_torch_name(home) or home in _PLAIN_MODULES


def lifted_inputs(graph: GraphModule) -> dict[str, torch.Tensor]:
    """Tensors that Dynamo made attributes of the graph, as it does an optimizer's. They become its first inputs."""
    return {**dict(graph.named_parameters(remove_duplicate=False)), **dict(graph.named_buffers(remove_duplicate=False))}


def _wrappers_in(graph: GraphModule) -> list[Any]:
    nodes = (node for each in graph.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    examples = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    return list(filter(subclasses.is_wrapper, [*examples, *lifted_inputs(graph).values()]))


class GraphFacts:
    """Raises NotReplayable if the graph depends on something that cannot be fingerprinted."""

    def __init__(self, graph: GraphModule, fingerprints: Fingerprinter) -> None:
        self.fingerprints = fingerprints
        # The ids of the program's code that the digest covers, with all that it can read.
        self.walked: set[int] = set()
        self.opaque: list[Any] = []
        self.triton_kernels: list[Any] = []
        self.operators: set[str] = set()
        # The names of the functions, methods and operators that the nodes call.
        self.called: set[str] = set()
        self.numbers: set[int] = set()
        self.has_side_effects = False
        # Their code is too large to walk whole, so the graph has no key, and its entry checks the code that ran.
        self.has_subclasses = bool(wrappers := _wrappers_in(graph))
        # The classes that put their context into a new container each time, so that nothing else can hold that.
        kept = {type(it) for it in wrappers if subclasses.context_of(it) is subclasses.context_of(it)}
        self.with_new_contexts = set(map(type, wrappers)) - kept
        self.has_dtensors = any(map(dtensor.is_dtensor, wrappers))
        self._lifted = {id(tensor): index for index, tensor in enumerate(lifted_inputs(graph).values())}
        self.digest = self._graph(graph)

    def add_code_that_ran(self, calls: Iterable[RealCall], walked: Collection[int]) -> None:
        """Adds the program's code that a node ran without naming it, such as a method of a tensor subclass."""
        for call in () if self.has_subclasses else calls:
            for code, frame in call.frames.items() if call.is_in_graph else ():
                if code not in self.walked and code not in walked:
                    if (function := function_of(frame)) is None:
                        raise NotReplayable(f"{frame.f_code.co_qualname} ran outside Dynamo's sight")
                    self.digest = of_inputs(self.digest, self._opaque(function))

    def add_notes_for_passes(self, graph: GraphModule, code: Sequence[types.CodeType]) -> None:
        """Adds what only the program's own passes can read of the nodes: their names, and where they came from."""
        if any("stack_trace" in (*each.co_names, *each.co_consts) for each in code):
            raise NotReplayable("a pass reads the stack traces of its nodes, which hold file names and line numbers")
        if code:
            graphs = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
            self.digest = of_inputs(self.digest, [_origin(node) for each in graphs for node in each.nodes])

    def _covering(self, fingerprint: str) -> str:
        self.walked.update(map(id, self.fingerprints.walked.get(fingerprint, ())))
        return fingerprint

    def _opaque(self, target: Any) -> str:
        self.opaque.append(target)
        if self.has_subclasses:
            return name_of(target)
        return self._covering(opaque.opaque(self.fingerprints, target))

    def _graph(self, graph: GraphModule) -> InputDigest:
        positions = {node: index for index, node in enumerate(graph.graph.nodes)}
        described = [
            (node.op, self._target(graph, node), self._argument(self._given_to(node), positions), self._notes(node))
            for node in positions
        ]
        policy = graph.meta.get("_checkpoint_context_fn")
        # Dynamo notes here what override_cudagraphs asks for.
        marks = [repr(mark)] if (mark := graph.meta.get("cudagraph_annotation")) is not None else []
        return of_inputs(described, policy and self._callable(policy), *marks)

    def _given_to(self, node: Node) -> tuple[Any, Any]:
        """Returns a node's arguments, with fingerprints in place of the numbers that stand for a Triton kernel."""
        if node.target is not triton_kernel_wrapper_mutation:
            return node.args, node.kwargs
        self.triton_kernels.append(kernel := kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))
        constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
        return node.args, {
            **node.kwargs,
            "kernel_idx": self.fingerprints.of(kernel),
            "constant_args_idx": self.fingerprints.for_triton(dict(constants), "its arguments"),
        }

    def _notes(self, node: Node) -> str:
        if "nested_region_config" in node.meta:
            raise NotReplayable("a nested compile region has settings of its own")
        # "cuda" or a number in the arguments does not say whether that is the current GPU.
        results = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        gpus = "".join(device_name(each.device) for each in results if isinstance(each, torch.Tensor) and each.is_cuda)
        return repr([node.meta.get(name) for name in ("custom", "recompute", "unbacked_bindings")]) + gpus

    def _target(self, graph: GraphModule, node: Node) -> str:
        if node.op == "call_function":
            self.called.add(str(getattr(node.target, "__name__", "")).partition(".")[0])
            return self._callable(node.target)
        if node.op == "call_method":
            self.called.add(str(node.target))
            return str(node.target)
        if node.op in ("get_attr", "call_module"):
            held = torch.fx.graph_module._get_attr(graph, node.target)
            if id(held) in self._lifted:
                return f"lifted input {self._lifted[id(held)]}"
            if not isinstance(held, GraphModule):
                raise NotReplayable(f"its graph holds {name_of(held)} ({node.target}) as a constant")
            return self._graph(held)
        return ""

    def _callable(self, target: Any) -> str:
        if isinstance(target, functools.partial):
            # Dynamo makes a new one from parts that it has guarded, and those are what can be found again.
            return of_inputs(self._argument((target.func, target.args, target.keywords), {}))
        if isinstance(target, torch._ops.HigherOrderOperator):
            if target.name() not in _SELF_CONTAINED and target is not triton_kernel_wrapper_mutation:
                raise NotReplayable(f"its graph uses {target.name()}, which refers to objects of this process")
            self.has_side_effects |= target.name() == "print"
            return str(target.name())
        if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self.has_side_effects |= "c10d" in str(target) or str(target).startswith("aten._print")
        if names := custom_operators.names_of(target):
            self.operators.update(names)
            self.has_side_effects |= any(map(_has_effect, names))
            return " ".join(
                [str(target), *(self._covering(opaque.operator(self.fingerprints, name)) for name in names)]
            )
        if _is_torch_own(target):
            if str(getattr(target, "__module__", "")).startswith("torch._dynamo.graph_bytecode_inputs"):
                raise NotReplayable("its graph uses a stream, event or other object of this process")
            return self.fingerprints.of(target)
        if is_torch_function(target) and home_of(target).startswith("torch._dynamo."):
            # Dynamo wraps some callables in a closure of its own. What that holds is what can be found again.
            return of_inputs(self.fingerprints.function(target), self._argument(cells(target), {}))
        return self._opaque(target)

    def _argument(self, value: Any, positions: Mapping[Node, int]) -> Any:
        if isinstance(value, Node):
            return positions[value]
        if isinstance(value, tuple | list):
            return [type(value).__name__, *(self._argument(item, positions) for item in value)]
        if isinstance(value, dict):
            return ["dict", *(self._argument(pair, positions) for pair in value.items())]
        if isinstance(value, slice):
            return ["slice", self._argument((value.start, value.stop, value.step), positions)]
        if type(value) is torch.device and value.type == "cuda" and value.index is not None:
            return ["device", device_name(value)]
        if type(value) is int:
            self.numbers.add(value)
        if isinstance(value, set | frozenset):
            return [type(value).__name__, *(self._argument(item, positions) for item in value)]
        is_torch_own = literal(value) is not None or is_torch_name(type(value).__module__)
        return self.fingerprints.of(value) if is_torch_own and not callable(value) else self._callable(value)


def code_in_settings(query: Query, options: Mapping[str, str] | None = None) -> list[types.CodeType]:
    """Returns the program's code that the options and the ambient state cover: passes, patches, lowerings."""
    settings = " ".join([*(options or query.options).values(), *query.ambient.values()])
    return [code for key, walked in query.fingerprints.walked.items() if key in settings for code in walked]


def walked_by_settings(query: Query) -> set[int]:
    return set(map(id, code_in_settings(query)))


def _origin(node: Node) -> list[str]:
    stacks = [*node.meta.get("nn_module_stack", {}).values(), *node.meta.get("source_fn_stack", ())]
    return [node.name, *(part if type(part) is str else name_of(part) for pair in stacks for part in pair)]


def _has_effect(name: str) -> bool:
    entry = torch._library.simple_registry.singleton.find(name)
    return getattr(getattr(entry, "effect", None), "effect", None) is not None


def memory_layout(inputs: Sequence[Any]) -> list[tuple[int, int] | None]:
    """For each plain tensor, the position of the first input with the same storage, and its offset in that."""
    first: dict[int, int] = {}
    return [
        (first.setdefault(each.untyped_storage()._cdata, index), each.storage_offset())
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout is torch.strided
        else None
        for index, each in enumerate(inputs)
    ]


def input_facts(value: Any, sizes: Mapping[str, Any] | None, fingerprints: Fingerprinter) -> Any:
    """What compilation can see of one input, with dynamic sizes as symbols."""
    if isinstance(value, torch.SymInt):
        return str(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        raise NotReplayable(f"an input of the graph is {name_of(value)}")
    layout = (sizes["size"], sizes["stride"]) if sizes else (value.shape, value.stride())
    flags = (value.requires_grad, value.is_leaf, value.is_inference(), not value._is_view())
    keys = str(torch._C._dispatch_keys(value))
    return (
        fingerprints.of(type(value)),
        str(value.dtype),
        device_name(value.device),
        str(layout),
        flags,
        keys,
        get_static_address_type(value),
    )
