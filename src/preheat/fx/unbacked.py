"""Sizes that depend on data, such as that of ``nonzero``. Each run of such a node makes a new symbol.

Where the node still means what it did, the new symbol is renamed to the old: the rest of the graph, and all that is
known about the size, are in terms of that one. ``meta["unbacked_bindings"]`` says which node defines which symbol.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.utils._pytree import key_get

from preheat.fx.values import SYMBOLIC, leaves, recorded

BINDINGS = "unbacked_bindings"


def run_and_bind(
    node: Node, run: Callable[[], Any], mode: FakeTensorMode, inputs: Any, old: Any, is_same_call: Callable[[], bool]
) -> Any:
    """Returns what ``run`` does, and brings the node's bindings up to date."""
    env = mode.shape_env
    if env is None:
        return run()
    from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

    pending = env.pending_fresh_unbacked_symbols
    others = pending[:]
    pending.clear()
    try:
        new = run()
        if not pending and _lacks_definition(node, _symbols(new, env) - _symbols(inputs, env), env):
            # A fake tensor remembers the symbol that it gave a node which has since gone.
            mode.epoch += 1
            new = run()
        fresh = compute_unbacked_bindings(env, new) or {}
    finally:
        pending[:] = others
    before = node.meta.pop(BINDINGS, None) or {}
    bindings = {}
    for symbol, path in fresh.items():
        previous = _symbol_at(old, path, env)
        # A pass may have copied the metadata from a node that is still there, and still defines the symbol.
        is_own = previous is not None and _lacks_definition(node, {previous}, env)
        if is_own and (is_same_call() or env.var_to_range[symbol].issubset(env.var_to_range[previous])):
            env._rename_unbacked_to(symbol, previous)
            symbol = previous
        bindings[symbol] = path
    if not fresh:
        own = _symbols(new, env) - _symbols(inputs, env)
        bindings = {symbol: path for symbol, path in before.items() if _renamed(symbol, env) in own}
    if bindings:
        node.meta[BINDINGS] = bindings
    return new


def _renamed(symbol: Any, env: Any) -> Any:
    return env.unbacked_renamings.get(symbol, symbol)


def _symbols(value: Any, env: Any) -> set[Any]:
    found = set()
    for leaf in leaves(value):
        for size in leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]:
            if isinstance(size, SYMBOLIC) and size.node.is_symbolic() and size.node.hint is None:
                found |= {_renamed(each, env) for each in size.node._expr.free_symbols if each.name[0] in "uz"}
    return found


def _symbol_at(value: Any, path: Any, env: Any) -> Any:
    """Returns the symbol that a node's old value had at ``path``, if any."""
    try:
        size = key_get(value, path)
    except (AttributeError, IndexError, KeyError, TypeError, RuntimeError, AssertionError):
        return None
    found = _symbols(size, env) if isinstance(size, SYMBOLIC) and size.node._expr.is_Symbol else ()
    return next(iter(found), None)


def _lacks_definition(node: Node, symbols: set[Any], env: Any) -> bool:
    """Returns whether any of the symbols is defined neither by the node nor before it."""
    for earlier in node.graph.nodes:
        if not symbols or earlier > node:
            break
        defined = _symbols(recorded(earlier), env) if earlier.op == "placeholder" else earlier.meta.get(BINDINGS)
        symbols = symbols - {_renamed(each, env) for each in defined or ()}
    return bool(symbols)
