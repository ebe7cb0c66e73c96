"""What preheat knows of the insides of DTensor and device meshes. It imports neither."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from preheat.compat import imports

_PACKAGE = "torch.distributed.tensor"
# Code that names one of these attributes can tell the ranks of a mesh apart.
RANK_NAMES = frozenset({"rank", "_rank", "_coordinate_on_dim"})
# This one only asks whether there is a coordinate, which a mesh's description says.
ASKS_FOR_MEMBERSHIP = "_is_current_rank_part_of_mesh"
# DTensor's dispatch in C++ calls this one, only to see whether it gives None.
COORDINATE = "get_coordinate"
_SWITCHES = {
    f"{_PACKAGE}._redistribute": (
        "_FORCE_MIN_COST_REDISTRIBUTION_PLAN",
        "_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION",
    ),
    "torch.distributed.config": ("compile_on_one_rank", "use_torchcomms"),
}


def _is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_mesh(value: Any) -> bool:
    return _is_instance(value, "torch.distributed.device_mesh", "DeviceMesh")


def is_dtensor(value: Any) -> bool:
    return _is_instance(value, f"{_PACKAGE}._api", "DTensor")


def is_placement(value: Any) -> bool:
    return _is_instance(value, f"{_PACKAGE}.placement_types", "Placement")


def is_spec(value: Any) -> bool:
    """In early versions a DTensor's context holds a whole spec."""
    return _is_instance(value, f"{_PACKAGE}._dtensor_spec", "DTensorSpec")


def spec_state(spec: Any) -> dict[str, Any]:
    """Leaves out the hash that a spec keeps once it has been asked for. It differs between processes."""
    return {name: held for name, held in vars(spec).items() if name != "_hash"}


def is_description(value: Any) -> bool:
    """Returns True for what says how a DTensor is laid out."""
    return is_placement(value) or is_mesh(value) or is_spec(value)


def _outline(mesh: Any) -> dict[str, Any]:
    names = tuple(getattr(mesh, "_dim_group_names", ()))
    groups = map(torch._C._distributed_c10d._resolve_process_group, names)
    return {
        "device type": mesh.device_type,
        "dimension names": mesh.mesh_dim_names,
        "layout": repr(mesh._layout),
        "ranks": mesh._flatten_rank_map,
        "group names": names,
        "groups": tuple((group.size(), group._get_backend_name()) for group in groups),
        "includes this rank": mesh._coordinate_on_dim is not None,
    }


def description(mesh: Any) -> dict[str, Any]:
    """Returns plain values that say all about a mesh, but for which of its ranks this process is."""
    root = mesh._root_mesh or mesh
    related = {"root": root, **{f"flattened {name}": each for name, each in root._flatten_mapping.items()}}
    return _outline(mesh) | {name: tuple(_outline(each).values()) for name, each in related.items()}


def _dispatcher() -> Any:
    module = imports.loaded(f"{_PACKAGE}._api")
    return module and module.DTensor._op_dispatcher


def switches() -> Iterator[tuple[str, Any]]:
    yield "implicit replication", bool(_dispatcher() and _dispatcher()._allow_implicit_replication)
    for module, names in _SWITCHES.items():
        yield from ((name, getattr(imports.loaded(module), name, None) or None) for name in names)


def rules() -> Iterator[tuple[str, Any]]:
    """Yields each function that says how DTensor shards or runs an operator, under the operator's name."""
    if dispatcher := _dispatcher():
        yield from ((f"the handler of {op}", rule) for op, rule in dispatcher._custom_op_handlers.items())
        for name in ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs"):
            table = getattr(dispatcher.sharding_propagator, name, {})
            yield from ((f"{name}[{op}]", rule) for op, rule in table.items())


def forget_plans() -> None:
    """Empties DTensor's caches. A plan from an earlier call would hide that making it asks for the rank."""
    if not (dispatcher := _dispatcher()):
        return
    dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    for module in [module for name, module in sys.modules.copy().items() if name.startswith(_PACKAGE)]:
        for each in list(vars(module).values()):
            if isinstance(each, functools._lru_cache_wrapper):
                each.cache_clear()
