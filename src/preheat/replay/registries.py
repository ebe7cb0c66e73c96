"""The process-wide tables that Dynamo and torch read directly, where no traced line names them.

| Table | Where it is compared |
|---|---|
| pytree nodes and constants, optree's nodes | ``tree_roles``, for each class in a trace that uses pytrees |
| subclasses of a class | ``subclasses``, where the traced code asks for them |
| bytecode hooks | ``bytecode_hooks``, in the ambient state |
| hooks on every module | ``module_hooks``, for untraced code. A trace reaches them by a path. |
| ``builtins`` | by a path for each name that is loaded |
| attributes of ``Tensor`` and torch's namespaces, Inductor's tables, settings | the ambient state |
| classes registered with an ABC | by asking again what Dynamo asked |
"""

from __future__ import annotations

from typing import Any

import torch

from preheat.replay import compat
from preheat.replay.fingerprint import name_of


def tree_roles(kind: type) -> tuple[Any, ...]:
    """Returns how the pytree libraries take an instance of the class apart."""
    pytree = torch.utils._pytree
    node = pytree.SUPPORTED_NODES.get(kind)
    known = getattr(compat.loaded("optree.registry"), "_NODETYPE_REGISTRY", {})
    # torch copies its own nodes into optree's "torch" namespace whenever optree happens to be imported.
    spaces = {key[0] if type(key) is tuple else "" for key in known if kind in (key if type(key) is tuple else [key])}
    return node and (node.flatten_fn, node.unflatten_fn), kind in pytree.CONSTANT_NODES, sorted(spaces - {"torch"})


def subclasses(kind: type) -> tuple[str, ...]:
    return tuple(map(name_of, type.__subclasses__(kind)))


def bytecode_hooks() -> list[Any]:
    return list(getattr(compat.loaded("torch._dynamo.convert_frame"), "_bytecode_hooks", {}).values())


def module_hooks() -> dict[str, list[Any]]:
    tables = vars(torch.nn.modules.module).items()
    return {name: list(table.values()) for name, table in tables if name.startswith("_global_") and "_hooks" in name}
