"""Which operators are not torch's own, and what is registered for each."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from preheat.errors import NotReplayable
from preheat.replay.identity import composites, registries
from preheat.replay.identity.fingerprint import name_of
from preheat.replay.identity.origins import home_of, is_fixed

_TORCH_NAMESPACES = frozenset(
    {"aten", "prim", "prims", "inductor", "rngprims", "debugprims", "profiler", "streams", "mkl", "mkldnn", "onednn"}
    | {"quantized", "_quantized", "quantized_decomposed", "c10d", "c10d_functional", "_c10d_functional", "fsdp"}
    | {"_c10d_functional_autograd", "_dtensor", "symm_mem", "flex_lib", "export"}
)


class Registration(NamedTuple):
    operator: Any
    texts: dict[str, str]
    # What compiling the operator calls or consults, by its role.
    functions: dict[str, Any]


def defined() -> list[str]:
    return list(filter(_is_custom, torch._C._dispatch_get_all_op_names()))


def _is_custom(name: str) -> bool:
    """Returns True for an operator that is not torch's own. A program may define one in a namespace of torch's."""
    if name.partition("::")[0] not in _TORCH_NAMESPACES:
        return True
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return definition is not None and not is_fixed(home_of(definition._init_fn))


def names_of(value: Any) -> list[str]:
    """The overloads that ``value`` stands for, if it is a custom operator."""
    if isinstance(value, torch.library.CustomOpDef):
        value = value._opoverload
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [name for overload in value.overloads() for name in names_of(getattr(value, overload))]
    return [value.name()] if isinstance(value, torch._ops.OpOverload) and _is_custom(value.name()) else []


def registration_of(name: str) -> Registration:
    """Reads the operator ``namespace::name.overload``. Refuses one that is traced through code that cannot be read."""
    packet, _, overload = name.partition(".")
    namespace, _, short = packet.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    registered = torch._library.simple_registry.singleton.find(op.name())
    definition = torch._library.custom_ops.OPDEFS.get(packet)
    if definition is None and any(map(has_kernel, ("AutocastCPU", "AutocastCUDA"))):
        raise NotReplayable(f"the operator {packet} is traced through a kernel that cannot be read back")
    parts = {"schema": str(op._schema), "tags": str(sorted(map(str, op.tags)))}
    parts["kernels"] = " ".join(filter(has_kernel, registries.TRACED_THROUGH))
    if definition is not None:
        hooks = {"fake": "_abstract_fn", "backward": "_backward_fn", "setup_context": "_setup_context_fn"}
        hooks |= {"vmap": "_vmap_fn", "torch_dispatch": "_torch_dispatch_fns", "autocast": "_autocast_dtype"}
        functions = {role: getattr(definition, attribute, None) or None for role, attribute in hooks.items()}
        # The rule of ``triton_op`` is filed under one of torch's own modes, whose class changes as Dynamo starts.
        rules = (functions["torch_dispatch"] or {}).items()
        functions["torch_dispatch"] = {name_of(it) if is_fixed(home_of(it)) else it: rule for it, rule in rules} or None
    else:
        if has_kernel("CompositeImplicitAutograd"):
            functions = {"kernel": composites.kernel_of(op)}
        elif registered.fake_impl.kernel is None:
            raise NotReplayable(f"the operator {packet} has no fake registered from Python")
        else:
            functions = {"fake": registered.fake_impl.kernel.func}
        if rules := registered.torch_dispatch_rules._data:
            functions["torch_dispatch"] = dict(rules)
        if torch.is_grad_enabled() and any(map(has_kernel, ("Autograd", "AutogradCPU", "AutogradCUDA"))):
            raise NotReplayable(f"the backward of {packet} cannot be read back; define it with torch.library.custom_op")
    functions |= {f"{key} kernel": kernel for key, kernel in op.py_kernels.items()}
    functions["effect"] = str(getattr(getattr(registered, "effect", None), "effect", None))
    return Registration(op, parts, functions)
