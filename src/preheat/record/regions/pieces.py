"""A run of a graph's nodes as a graph of its own, and the key by which equal pieces are known."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from preheat import lazy
from preheat.entry.guards import Hold
from preheat.record.regions import modes
from preheat.replay import subclasses
from preheat.replay.guards.bind import pin_fingerprint
from preheat.replay.identity.fingerprint import Fingerprinter, literal

# What the compilers read of a node, besides its call.
_NOTES = ("custom", "recompute")


class Indivisible(Exception):
    """The graph cannot be cut in this way. It is compiled whole."""


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of_call(node: Node) -> str:
    return str(node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")).partition(".")[0]


def storage_of(node: Node) -> int | None:
    value = value_of(node)
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided and not subclasses.is_wrapper(value)
    return value.untyped_storage()._cdata if is_plain else None


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(is_non_overlapping_and_dense_or_false(tensor))


def _is_view(node: Node) -> bool:
    """Returns True for a call that only makes views of its argument, or picks one from a tuple of them."""
    if node.target is operator.getitem and isinstance(value_of(node.args[0]), tuple | list):
        return _is_view(node.args[0])
    results = tree_leaves(value_of(node))
    given = [each for each in map(value_of, node.all_input_nodes) if isinstance(each, torch.Tensor)]
    name = name_of_call(node)
    is_torchs = node.op == "call_method" or node.target in (operator.getitem, getattr, getattr(torch, name, None))
    if not is_torchs or len(given) != 1 or name.endswith("_") or subclasses.is_wrapper(given[0]):
        return False
    storage = given[0].untyped_storage()._cdata
    return all(isinstance(each, torch.Tensor) and each.untyped_storage()._cdata == storage for each in results)


class Whole:
    """The graph that is cut."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.module = module
        self.inputs = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.body = [node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
        self.modes = modes.before_each(module.graph)
        self.has_grad = any(each.grad for each in self.modes.values())
        self.symbols = {it.node.expr: node for node, it in self.inputs.items() if isinstance(it, torch.SymInt)}
        self.fingerprints = Fingerprinter()

    def is_repeated_where_used(self, node: Node) -> bool:
        """Returns True for a node that each piece works out for itself, and False for one that is handed on.

        Inductor keeps the exact strides of dense results only, so a view with gaps or repeats is made anew.
        """
        value = value_of(node)
        if node.op == "placeholder" or isinstance(value, torch.SymInt):
            return False
        if node.op == "get_attr" or (isinstance(value, torch.Size | int) and node.target in ("size", operator.getitem)):
            return True
        if storage_of(node) is not None and _is_dense(value):
            return False
        if _is_view(node) and self.modes[node].grad == self.modes[next(iter(self.inputs))].grad:
            return True
        raise Indivisible(f"{node.name} cannot be handed from one piece to another")


def _sizes(value: Any) -> Iterator[Any]:
    """Yields the numbers that describe a value, each as a Python integer or a SymPy expression."""
    if subclasses.is_wrapper(value):
        yield from (size for part in subclasses.unwrapped([value]) for size in _sizes(part))
    numbers = [value] if isinstance(value, torch.SymInt) else ()
    if isinstance(value, torch.Tensor):
        numbers = [*value.shape, *value.stride(), value.storage_offset()]
    yield from (each.node.expr if isinstance(each, torch.SymInt) else each for each in numbers)


@dataclass(eq=False)
class Piece:
    whole: Whole
    own: Sequence[Node]

    @lazy.attribute
    def _contents(self) -> tuple[list[Node], list[Node]]:
        repeated, inputs = dict[Node, None](), dict[Node, None]()
        at_hand = {*self.own, *self.whole.modes[self.own[0]].autocasts}

        def require(needed: Iterable[Node]) -> None:
            for node in (each for each in needed if each not in at_hand and each not in repeated):
                if self.whole.is_repeated_where_used(node):
                    require(node.all_input_nodes)
                    repeated[node] = None
                else:
                    inputs[node] = None

        for node in self.own:
            require(node.all_input_nodes)
        return list(repeated), list(inputs)

    @property
    def repeated(self) -> list[Node]:
        """The nodes of earlier pieces that it works out again, before anything else."""
        return self._contents[0]

    @lazy.attribute
    def symbols(self) -> list[Any]:
        """The dynamic sizes of its inputs, in the order in which they are met."""
        sizes = (size for node in self._contents[1] for size in _sizes(value_of(node)) if not isinstance(size, int))
        return list(dict.fromkeys(symbol for size in sizes for symbol in sorted(size.free_symbols, key=str)))

    @lazy.attribute
    def inputs(self) -> list[Node]:
        """Inductor cannot solve a size such as ``s + 1`` for ``s``, so each symbol is an input too."""
        if not self.whole.symbols.keys() >= set(self.symbols):
            raise Indivisible("one of its sizes is no input of the graph")
        return list(dict.fromkeys([*self._contents[1], *map(self.whole.symbols.__getitem__, self.symbols)]))

    @lazy.attribute
    def key(self) -> Hashable:
        """Is equal for two pieces that do the same to the same kinds of input, but for the names of their sizes."""
        start, end = self.whole.modes[self.own[0]], self.whole.modes[self.own[-1].next]
        nodes = [*self.repeated, *start.autocasts, *self.own]
        calls = _calls(self.whole.module, nodes, {node: index for index, node in enumerate([*self.inputs, *nodes])})
        return len(self.own), start.grad, end.grad, self._is_last, tuple(map(self._described, self.inputs)), calls

    @property
    def _is_last(self) -> bool:
        """Whether it ends the graph in another grad mode than the graph began in, which then has to last."""
        modes = self.whole.modes
        return self.own[-1] is self.whole.body[-1] and modes[self.own[-1].next].grad != modes[self.whole.body[0]].grad

    def _described(self, node: Node) -> Any:
        # SymPy's names for the symbols differ between pieces.
        renamed = {symbol: type(symbol)(f"size{index}") for index, symbol in enumerate(self.symbols)}
        value, real = value_of(node), self.whole.inputs.get(node)
        sizes = tuple(size if isinstance(size, int) else size.xreplace(renamed) for size in _sizes(value))
        if not isinstance(value, torch.Tensor):
            if not isinstance(value, torch.SymInt):
                raise Indivisible(f"its input {node.name} is neither a tensor nor a size")
            return sizes
        traits = (value.dim(), value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg())
        if subclasses.is_wrapper(real):
            return sizes, traits, pin_fingerprint(self.whole.fingerprints, Hold.WEAK, real)
        return sizes, traits, type(real) if type(real) not in (type(None), torch.nn.Parameter) else torch.Tensor

    def module(self, outputs: Sequence[Node]) -> GraphModule:
        """Returns the piece as a graph that takes ``inputs``. It ends in the modes that the whole began in."""
        graph, copies = Graph(), dict[Node, Node]()
        outer, start, end = (self.whole.modes[it] for it in (self.whole.body[0], self.own[0], self.own[-1].next))
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["example_value"] = value_of(node)
        for node in self.repeated:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if start.grad != outer.grad:
            graph.call_function(torch._C._set_grad_enabled, (start.grad,))
        for node in (*start.autocasts, *self.own):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for node in reversed(end.autocasts):
            graph.call_function(torch.amp._exit_autocast, (copies[node],))
        if end.grad != outer.grad and not self._is_last:
            graph.call_function(torch._C._set_grad_enabled, (outer.grad,))
        graph.output(tuple(map(copies.__getitem__, outputs)))
        return GraphModule(self.whole.module, graph)


def _calls(module: GraphModule, nodes: Iterable[Node], places: Mapping[Node, int]) -> Hashable:
    def target(node: Node) -> Hashable:
        if node.op in ("get_attr", "call_module"):
            return _subgraph(torch.fx.graph_module._get_attr(module, node.target))
        return None if node.op == "placeholder" else _argument(node.target, places.__getitem__)

    return tuple(
        (node.op, target(node), _argument((node.args, node.kwargs), places.__getitem__), _notes(node)) for node in nodes
    )


def _notes(node: Node) -> str:
    return repr([node.meta.get(name) for name in _NOTES])


def _subgraph(held: Any) -> Hashable:
    if not isinstance(held, GraphModule):
        raise Indivisible("its graph holds a tensor or a module")
    places = {node: index for index, node in enumerate(held.graph.nodes)}
    return _calls(held, places, places), id(held.meta.get("_checkpoint_context_fn"))


def _argument(value: Any, place: Callable[[Node], int]) -> Any:
    if isinstance(value, Node):
        return place(value)
    if isinstance(value, tuple | list | dict | slice):
        parts: Any = value.items() if isinstance(value, dict) else value
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else parts
        return type(value), *(_argument(part, place) for part in parts)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Indivisible("a node holds a dynamic number")
    # The graph keeps the object alive, so its id stands for it. A bound method is made anew at each reading.
    held = (value.__self__, value.__name__) if hasattr(type(value), "__self__") and hasattr(value, "__name__") else None
    return type(value), literal(value) or (
        (id(held[0]), held[1], id(getattr(value, "__func__", None))) if held else id(value)
    )
