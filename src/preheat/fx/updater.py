"""Keeps a graph's fake-tensor metadata right while the graph is edited, at a cost that follows the edit."""

from __future__ import annotations

import bisect
import functools
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from preheat.fx import compare, lowerings, subgraphs, unbacked, values
from preheat.fx.errors import GraphError, one_line
from preheat.fx.fake_run import faking, rerun
from preheat.fx.inplace import is_reshaper, latest
from preheat.fx.inputs import bound_inputs
from preheat.fx.regions import ModeSwitches, differentiates, is_switch
from preheat.fx.snapshot import Snapshot, held_by
from preheat.fx.values import MISSING


class FakeTensorUpdater:
    """Keeps a graph's fake values right. Make one before editing, and call ``update`` afterwards, as often as you like.

    The metadata that is there at the start is trusted, and the first update fills in any that is missing.
    ``example_inputs`` take the place of what the placeholders hold.
    """

    def __init__(self, graph_module: GraphModule, example_inputs: Sequence[Any] | None = None) -> None:
        module = values.module_of(graph_module)
        self._tree = _GraphTree()
        self._root = self._tree.state_of(module, values.mode_of(module) or values.new_mode())
        if example_inputs is not None:
            for node, value in bound_inputs(graph_module, example_inputs).items():
                values.record(node, values.faked(value, self._root.mode), self._root.key)

    def update(self, *, full: bool = False) -> int:
        """Returns the number of nodes whose metadata it changed, subgraphs included. ``full`` runs every node.

        After a GraphError, mend the graph and call it again: nothing that was left to do is forgotten.
        """
        self._tree.callers.clear()
        updated = self._root.update(full)
        self._tree.check_callers()
        return updated


class _GraphTree:
    """A graph and all its subgraphs. A subgraph has one state, however many nodes call it."""

    def __init__(self) -> None:
        self.states: dict[GraphModule, _GraphState] = {}
        self.callers: defaultdict[_GraphState, list[tuple[_GraphState, Node]]] = defaultdict(list)
        self.rebound: set[_GraphState] = set()

    def state_of(
        self, module: GraphModule, mode: FakeTensorMode, key: str = "val", is_new: bool = False
    ) -> _GraphState:
        if module not in self.states:
            self.states[module] = _GraphState(module, values.mode_of(module) or mode, key, self, is_new)
        return self.states[module]

    def check_callers(self) -> None:
        for state in self.rebound:
            callers = self.callers[state]
            for caller, node in callers if len(callers) > 1 else ():
                if any(state.differing(each) for each in caller.operands_for(node, state)):
                    names = ", ".join(each.name for _, each in callers)
                    raise GraphError(f"{names} share a subgraph but give it different inputs: give each its own copy")
        self.rebound.clear()


class _GraphState:
    """What is known of one graph's nodes, and which of them must be run again."""

    def __init__(self, module: GraphModule, mode: FakeTensorMode, key: str, tree: _GraphTree, is_new: bool) -> None:
        self.module, self.mode, self.tree = module, mode, tree
        self.key = values.key_of(module) or key
        self.seen: dict[Node, Snapshot] = {}
        # Kept between updates, so that an error loses nothing.
        self.stale: set[Node] = set(module.graph.nodes) if is_new else set()
        # Counts the changes to what the graph returns.
        self.revision = 0
        self.switches: list[Node] = []
        self.reshapers: list[Node] = []
        for node in module.graph.nodes:
            value = values.known(node, module)
            seen = self._remember(node, value)
            is_missing = seen.recorded is MISSING and (value is MISSING or isinstance(value, torch.Tensor))
            if is_missing and node.users and not seen.is_switch and node.op != "placeholder":
                self.stale.add(node)
            self.switches += [node] * seen.is_switch
            self.reshapers += [node] * seen.is_reshaper
            for graph in seen.subgraphs:
                tree.state_of(graph, mode, self.key, is_new)

    def _remember(self, node: Node, value: Any) -> Snapshot:
        position = bisect.bisect_left(self.switches, node)
        region = self.switches[position - 1] if position else None
        sources = {each: self.seen[each] for each in node._input_nodes if each in self.seen}
        seen = self.seen[node] = Snapshot(node, value, sources, region)
        return seen

    def _scan(self) -> tuple[list[Node], list[Node]]:
        """Returns the nodes that were edited, and those that need a closer look. Most of an update is spent here."""
        seen_of, recorded = self.seen.get, values.recorded
        edited, special = [], []
        region = None
        for node in self.module.graph.nodes:
            seen = seen_of(node)
            if (
                seen is None
                or seen.args is not node._args
                or seen.kwargs is not node._kwargs
                or seen.target is not node.target
                or seen.op is not node.op
                or seen.region is not region
                or seen.recorded is not recorded(node)
            ):
                edited.append(node)
            elif not seen.is_special:
                continue
            special.append(node)
            if is_switch(node):
                region = node
        return edited, special

    def _find_work(self, full: bool) -> tuple[list[Node], bool]:
        """Returns the nodes to start from, and whether every node is among them."""
        edited, special = self._scan()
        self.stale.update(edited)
        self.stale.update(node for node in special if node in self.seen and self.seen[node].held != held_by(node))
        switches, reshapers = list(filter(is_switch, special)), list(filter(is_reshaper, special))
        # A switch or a call such as t_() acts on nodes that are not its users, and a gradient needs all its history.
        full = full or switches != self.switches or not self.stale.isdisjoint(switches)
        if full or (self.stale and (reshapers or self.reshapers or any(map(differentiates, switches)))):
            self.stale.update(self.module.graph.nodes)
        self.switches, self.reshapers = switches, reshapers
        self.stale = {node for node in self.stale if self._is_live(node)}
        if len(self.seen) > 2 * len(self.module.graph.nodes):
            self.seen = {node: seen for node, seen in self.seen.items() if self._is_live(node)}
        return [*self.stale.union(node for node in special if node in self.seen and self.seen[node].subgraphs)], full

    def _is_live(self, node: Node) -> bool:
        return node.graph is self.module.graph and not node._erased

    def update(self, full: bool, is_subgraph: bool = False) -> int:
        queue, full = self._find_work(full)
        if not queue:
            return 0
        if is_subgraph and self.stale:
            # Its caller is about to run its code.
            self.module.recompile()
        heapq.heapify(queue)
        queued, updated = set(queue), 0
        with faking(self.mode), ModeSwitches(self.switches, self._value) as switches:
            while queue:
                node = heapq.heappop(queue)
                try:
                    switches.reach(node)
                    updated += self._enter_subgraphs(node, full)
                    if node in self.stale:
                        updated += self._refresh(node)
                except GraphError:
                    raise
                except Exception as error:
                    raise GraphError(f"{node.name} cannot be run on fake tensors: {one_line(error)}") from error
                for user in self.stale.intersection(node.users) - queued:
                    queued.add(user)
                    heapq.heappush(queue, user)
        return updated

    def _value(self, node: Node) -> Any:
        value = self.seen[node].value if node in self.seen else MISSING
        if value is MISSING:
            hint = ": pass example_inputs" if node.op == "placeholder" else ""
            raise GraphError(f"{node.name} has no fake value{hint}")
        return values.faked(value, self.mode)

    def _arguments(self, node: Node) -> tuple[Any, Any]:
        def value_of(source: Node) -> Any:
            if not (source < node and self._is_live(source)):
                raise GraphError(f"{node.name} uses {source.name}, which does not come before it")
            return None if is_switch(source) else self._value(latest(source, node, self.reshapers))

        return map_arg(node.args, value_of), map_arg(node.kwargs, value_of)

    def _refresh(self, node: Node) -> bool:
        seen = self.seen.get(node)
        old = seen.value if seen else values.recorded(node)
        new = self._compute(node, seen, old)
        if node.op == "output":
            self.revision += 1
        if not node.op.startswith("call_") or seen is None:
            is_same = seen is not None and compare.interchangeable(new, old, (), ())
        else:
            borrowed = {each for source in node._input_nodes for each in self.seen[source].storages}
            is_same = compare.interchangeable(new, old, borrowed, seen.owned)
        value = old if is_same else new
        is_written = value is not values.recorded(node) and values.belongs(node, value)
        if is_written:
            values.record(node, value, self.key)
        fresh = self._remember(node, value)
        fresh.subgraphs = {graph: self.tree.states[graph].revision for graph in fresh.subgraphs}
        self.stale.discard(node)
        if not is_same:
            self.stale.update(node.users)
        return is_written and node.op != "output"

    def _compute(self, node: Node, seen: Snapshot | None, old: Any) -> Any:
        if node.op == "placeholder" or is_switch(node):
            value = values.recorded(node)
            return old if value is MISSING else values.faked(value, self.mode)
        if node.op == "get_attr":
            if seen and seen.recorded is not MISSING and seen.target == node.target and seen.held == held_by(node):
                # The tracer's fake may be symbolic, and is the one that its users alias.
                return old
            return values.faked(values.attribute(self.module, node.target), self.mode)
        if node.op == "output":
            return map_arg(node.args[0], lambda each: self.seen[each].value if each in self.seen else MISSING)
        args, kwargs = self._arguments(node)

        def is_same_call() -> bool:
            return seen is not None and seen.is_call_like(node, args, kwargs)

        if lowerings.is_lowering(node):
            is_outdated = seen is not None and seen.recorded is values.recorded(node) and not is_same_call()
            return lowerings.value_of(node, args, kwargs, is_outdated)
        run = functools.partial(rerun, node, self.module, args, kwargs, self.mode)
        return unbacked.run_and_bind(node, run, self.mode, (args, kwargs), old, is_same_call)

    def _enter_subgraphs(self, node: Node, full: bool) -> int:
        """Updates the subgraphs that a node calls, and makes the node stale if what they return has changed."""
        if node.op != "call_function":
            return 0
        inputs = [self.seen[each].value for each in node._input_nodes if each in self.seen]
        updated = 0
        for graph in subgraphs.graphs_in(inputs):
            state = self.tree.state_of(graph, self.mode, self.key, is_new=True)
            self.tree.callers[state].append((self, node))
            for operands in self.operands_for(node, state) if node in self.stale else ():
                updated += state.bind(operands)
            with subgraphs.context_of(node):
                updated += state.update(full, is_subgraph=True)
            if node not in self.seen or self.seen[node].subgraphs.get(graph) != state.revision:
                self.stale.add(node)
        return updated

    def operands_for(self, node: Node, state: _GraphState) -> list[Sequence[Any]]:
        with faking(self.mode):
            calls = subgraphs.calls_of(node, *self._arguments(node))
        return [each.operands for each in calls if each.graph is state.module and each.operands is not None]

    def differing(self, operands: Sequence[Any]) -> dict[Node, Any]:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        if len(placeholders) != len(operands):
            raise GraphError(f"a subgraph that takes {len(placeholders)} inputs is given {len(operands)}")
        pairs = zip(placeholders, operands, strict=True)
        return {node: value for node, value in pairs if not compare.alike(value, values.recorded(node))}

    def bind(self, operands: Sequence[Any]) -> int:
        """Gives the placeholders new values where they differ from ``operands``, and returns how many did.

        Each gets storage of its own, because other callers pass other tensors.
        """
        differing = self.differing(operands)
        with faking(self.mode):
            for node, value in differing.items():
                values.record(node, values.unshared(value), self.key)
                self.tree.rebound.add(self)
        return len(differing)
