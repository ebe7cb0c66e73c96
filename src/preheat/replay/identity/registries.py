"""The process-wide tables that Dynamo and torch read directly, where no traced line names them.

| Table | Where it is compared |
|---|---|
| pytree nodes and constants, optree's nodes | ``tree_roles``, for each class in a trace that uses pytrees |
| subclasses of a class | ``subclasses``, where the traced code asks for them |
| bytecode hooks | the ambient state |
| hooks on every module | ``module_hooks``, for untraced code. A trace reaches them by a path. |
| ``builtins`` | by a path for each name that is loaded |
| attributes of ``Tensor`` and torch's namespaces, Inductor's tables, settings | the ambient state |
| classes registered with an ABC | by asking again what Dynamo asked; ``virtual_subclasses``, for untraced code |
| kernels registered over torch's operators | ``overrides``, in the ambient state |
| DTensor's sharding rules and switches | ``dtensor_rules``, where a trace has met a device mesh |
| the program's operators for jagged tensors | ``jagged_rules``, where a trace has met a tensor subclass |
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from preheat.compat import dtensor, imports
from preheat.entry.digest import of_inputs
from preheat.replay.identity.fingerprint import cells, name_of
from preheat.replay.identity.origins import home_of, is_fixed

# The dispatch keys whose kernels run while a graph is compiled. Those of a device are called live, or not at all.
TRACED_THROUGH = (
    *("Autograd", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "Functionalize"),
    "CompositeImplicitAutograd",
)
_DEEPEST_RULE = 4


def tree_roles(kind: type) -> tuple[Any, ...]:
    """Returns how the pytree libraries take an instance of the class apart."""
    pytree = torch.utils._pytree
    node = pytree.SUPPORTED_NODES.get(kind)
    known = getattr(imports.loaded("optree.registry"), "_NODETYPE_REGISTRY", {})
    # torch copies its own nodes into optree's "torch" namespace whenever optree happens to be imported.
    spaces = {key[0] if type(key) is tuple else "" for key in known if kind in (key if type(key) is tuple else [key])}
    return node and (node.flatten_fn, node.unflatten_fn), kind in pytree.CONSTANT_NODES, sorted(spaces - {"torch"})


def subclasses(kind: type) -> tuple[str, ...]:
    return tuple(map(name_of, type.__subclasses__(kind)))


def virtual_subclasses(classes: Sequence[type]) -> dict[str, str]:
    """Returns, for each ABC among the classes, which of the others and of the built-in types derive from it."""
    candidates = [*classes, bool, int, float, str, bytes, tuple, list, dict, set, type(None), torch.Tensor]
    bases = [each for each in classes if type(each).__subclasscheck__ is vars(abc.ABCMeta)["__subclasscheck__"]]
    found = {}
    for base in bases:
        # A protocol or another class with a hook of its own answers from members, which are compared anyway.
        if not getattr(base, "_is_protocol", False):
            derived = [name_of(each) for each in candidates if issubclass(each, base)]
            found[f"the set of subclasses of {name_of(base)}"] = " ".join(derived)
    return found


def overrides() -> list[str]:
    """Returns the program's own kernels for ATen's operators, each as its operator and dispatch key."""
    names = (name for name in list(torch.library._impls) if name.endswith(TRACED_THROUGH) and name.startswith("aten/"))
    return sorted(filter(_is_registered_outside_torch, names))


@functools.cache
def _is_registered_outside_torch(name: str) -> bool:
    _, operator, key = name.split("/")
    lines = torch._C._dispatch_dump(f"aten::{operator}").splitlines()
    return not any(line.startswith((f"{key}:", f"{key}[alias]:")) and torch.__path__[0] in line for line in lines)


def module_hooks() -> dict[str, list[Any]]:
    tables = vars(torch.nn.modules.module).items()
    return {name: list(table.values()) for name, table in tables if name.startswith("_global_") and "_hooks" in name}


def _functions_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the callables that a rule is made of, down to the first that is the program's."""
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif not is_fixed(home_of(value)):
        held = []
        yield value
    elif isinstance(value, types.FunctionType):
        held = list(cells(value).values())
        yield value
    else:
        held = list(vars(value).values()) if dataclasses.is_dataclass(type(value)) else []
    for each in held if depth < _DEEPEST_RULE else ():
        yield from _functions_in(each, depth + 1)


def jagged_rules() -> dict[str, Any]:
    """Returns the program's own functions in the table that says how a jagged tensor runs each operator."""
    table = getattr(imports.loaded("torch.nested._internal.ops"), "JAGGED_OPS_TABLE", {})
    own = ((op, [each for each in _functions_in(rule) if not is_fixed(home_of(each))]) for op, rule in table.items())
    return {str(op): functions for op, functions in own if functions}


def dtensor_rules() -> dict[str, Any]:
    """Returns DTensor's switches, the program's own rules, and a digest of which of torch's applies to what."""
    found: dict[str, Any] = dict(dtensor.switches())
    stock = []
    for label, rule in dtensor.rules():
        functions = list(_functions_in(rule))
        stock.append((label, [name_of(each) for each in functions]))
        if own := [each for each in functions if not is_fixed(home_of(each))]:
            found[label] = own
    return found | {"the table of rules": of_inputs(sorted(stock))}
