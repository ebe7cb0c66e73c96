"""Notices an object that changes between the trace and the entry, as one that another thread uses can.

Guards and facts are written from the objects as they are after the compile. They would describe the new state, and the
graph the old one.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from preheat.replay.identity.fingerprint import literal
from preheat.replay.identity.outline import HOOK_TABLES, MODULE_TABLES, SEQUENCES, attributes, ordered_keys

_COLLECTIONS: tuple[Any, ...] = (*SEQUENCES, set)
_LOADED_ON_USE = (types.ModuleType, torch._ops.OpOverloadPacket, torch._ops.OperatorBase)


class Glance(NamedTuple):
    """What a trace can learn from an object without wrapping a part of it. A part is compared by its own source."""

    # Held, so that no id is used again.
    value: Any
    members: list[Any]
    attributes: frozenset[Any]
    layout: Any


def _members(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return ordered_keys(value)
    base = next((each for each in _COLLECTIONS if issubclass(kind, each)), None)
    return list(base.__iter__(value)) if base else []


def _layout(value: Any, state: dict[str, Any]) -> Any:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [_members(state.get(name)) for name in (*MODULE_TABLES, *HOOK_TABLES)]
    if not issubclass(kind, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        is_dense = value.layout is torch.strided and not value.is_nested
        return value.dtype, value.device, value.requires_grad, is_dense and (value.shape, value.stride())


def glance(value: Any) -> Glance:
    # Python modules and torch's operators gain attributes as the trace uses them.
    state = {} if issubclass(type(value), _LOADED_ON_USE) else attributes(value)
    return Glance(value, _members(value), frozenset(state), _layout(value, state))


def _identities(members: Iterable[Any]) -> list[object]:
    return [literal(each) or id(each) for each in members]


def has_changed(before: Glance, names: Collection[str], keys: Collection[Any] | None = None) -> bool:
    """``names`` are the attributes that the trace can have asked for, and ``keys`` the only members that it did."""
    now = glance(before.value)
    if now.layout != before.layout or any(name in names for name in now.attributes ^ before.attributes):
        return True
    if list(map(id, now.members)) == list(map(id, before.members)):
        return False
    old, new = _identities(before.members), _identities(now.members)
    return old != new if keys is None else not (set(old) ^ set(new)).isdisjoint(_identities(keys))
