"""The functions that stored paths and tests may call. Their names are part of the stored format."""

from __future__ import annotations

import collections
import copy
import dataclasses
import importlib
import math
import operator
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from preheat.compat import evaluator, version
from preheat.replay import subclasses
from preheat.replay.identity import registries
from preheat.replay.identity.fingerprint import is_torch_name, literal, name_of
from preheat.replay.identity.opaque import Observed
from preheat.replay.identity.outline import attributes
from preheat.replay.tensors import GPU_ALIGNMENT, extent

# Less the mark that a graph leaves on its outputs, which is a hint that Dynamo does not guard on.
MARKS = frozenset(
    f"_dynamo_{mark}"
    for mark in (
        *("dynamic_indices", "weak_dynamic_indices", "static_indices", "unbacked_indices", "strict_unbacked_indices"),
        *("dynamic_range", "shape_ids", "unbacked_bounds"),
    )
) - {version.DYNAMIC_SIZES_MARK}
_ABSENT = object()
_own_attributes = operator.attrgetter("__dict__")


def same(live: Any, bound: Any) -> bool:
    """Equal in type and value at every depth, so that 1 is not True, 0.0 is not -0.0, and NaN is NaN."""
    if live is bound:
        return True
    kind = type(bound)
    if type(live) is not kind:
        return False
    if kind is float and live == bound != 0:
        return True
    if kind is float or kind is complex:
        return repr(live) == repr(bound)
    if kind is tuple or kind is list:
        return len(live) == len(bound) and (all(map(operator.is_, live, bound)) or all(map(same, live, bound)))
    return bool(live == bound)


def snapshot(value: Any) -> Any:
    """A copy that later changes to a mutable value do not reach."""
    if type(value) is list:
        return [snapshot(item) for item in value]
    return copy.copy(value) if isinstance(value, set | bytearray) else value


def dict_item(mapping: dict[Any, Any], key: Any) -> Any:
    """``mapping[key]``, past any override, and without a defaultdict's side effect."""
    value = dict.get(mapping, key, _ABSENT)
    if value is _ABSENT:
        raise KeyError(key)
    return value


def set_item(items: Any, index: int) -> Any:
    return list((set if isinstance(items, set) else frozenset).__iter__(items))[index]


def member_name(member: Any) -> str:
    return literal(member) or name_of(member)


def marks_of(tensor: torch.Tensor) -> dict[str, list[str]]:
    marked = {name: held or () for name, held in vars(tensor).items() if name in MARKS}
    return {name: sorted(map(repr, held.items() if isinstance(held, dict) else held)) for name, held in marked.items()}


def marks_within(tensor: torch.Tensor, allowed: Mapping[str, Sequence[str]]) -> bool:
    return all(name in allowed and set(held) <= set(allowed[name]) for name, held in marks_of(tensor).items())


def _all_unmarked(tensors: Sequence[torch.Tensor]) -> bool:
    return MARKS.isdisjoint(set().union(*map(_own_attributes, tensors)))


def apart(mutated: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """True if no mutated tensor shares memory with another input. Graphs are compiled on that assumption."""
    spans = []
    for is_mutated, tensors in ((True, mutated), (False, others)):
        for tensor in subclasses.unwrapped(tensors):
            if tensor.layout is torch.strided and (size := tensor.nbytes):
                if not tensor.is_contiguous():
                    size = extent(tensor) * tensor.element_size()
                spans.append((tensor.data_ptr(), size, is_mutated))
    spans.sort()
    any_end = mutated_end = 0
    for start, size, is_mutated in spans:
        if start < (any_end if is_mutated else mutated_end):
            return False
        any_end = max(any_end, start + size)
        if is_mutated:
            mutated_end = max(mutated_end, start + size)
    return True


def inlines_saved_tensor_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and all(isinstance(hook, torch.fx.GraphModule) for hook in hooks)


def registry_names(registry: Mapping[Any, Any]) -> tuple[str, ...]:
    """The classes in a registry, less torch's own: which of those are in it depends on what has been imported."""
    return tuple(sorted(name for name in map(name_of, registry) if not is_torch_name(name)))


def module(name: str) -> Any:
    return sys.modules[name]


def import_module(name: str) -> Any:
    with evaluator.frames_unwatched():
        return importlib.import_module(name)


def _from_numpy(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    return torch.as_tensor(array) if isinstance(array, numpy.generic | numpy.ndarray) else array


def _rest_of(iterator: Any) -> Any:
    """What a built-in iterator has left, without consuming it."""
    return list(copy.copy(iterator))


def in_insertion_order(mapping: collections.OrderedDict[Any, Any]) -> bool:
    """False once ``move_to_end`` has made an OrderedDict's order differ from the underlying dict's."""
    return len(mapping) < 2 or all(map(operator.is_, collections.OrderedDict.keys(mapping), dict.keys(mapping)))


def _instances_of(base: type, *objects: Any) -> tuple[bool, ...]:
    try:
        return tuple(isinstance(each, base) for each in objects)
    except TypeError:  # A protocol that is not checkable at run time.
        return ()


def _outcome(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the function's result, or the name of the exception that it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:  # A hook may answer with any exception, and Dynamo acts on that too.
        return "raises", name_of(type(error))


def _blank(kind: type) -> Any:
    """Returns an instance for which none of the class's own code has run."""
    native: Any = next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinMethodType))
    return native.__new__(kind)


def _place_of(mapping: dict[Any, Any], key: Any) -> int | None:
    """Returns a key's position. Dynamo reaches a value by position wherever a dict's keys are not all literals."""
    if not dict.__contains__(mapping, key):
        return None
    return next(index for index, each in enumerate(dict.keys(mapping)) if each is key or {each: 0}.__contains__(key))


def _lineage(*classes: type) -> tuple[tuple[int, ...], ...]:
    """Returns each class's ancestors by number, which tells apart classes that have the same name and content."""
    numbers: dict[int, int] = {}
    return tuple(tuple(numbers.setdefault(id(base), len(numbers)) for base in each.__mro__) for each in classes)


def storages(*tensors: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Returns, for each tensor, the first of them that has the same storage, and the distance from that one."""
    first: dict[int, int] = {}
    owners = [first.setdefault(each.untyped_storage()._cdata, index) for index, each in enumerate(tensors)]
    return tuple((i, it.storage_offset() - tensors[i].storage_offset()) for i, it in zip(owners, tensors, strict=True))


def _optimizer_layout(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
    """Returns the parameters, gradients and state in order, with a number in the place of each distinct tensor."""
    numbers: dict[int, int] = {}

    def described(value: Any) -> Any:
        return (..., numbers.setdefault(id(value), len(numbers))) if isinstance(value, torch.Tensor) else value

    groups = [tuple((described(it), described(it.grad)) for it in group["params"]) for group in optimizer.param_groups]
    state = [(described(key), *held, *map(described, held.values())) for key, held in optimizer.state.items()]
    return groups, state


def _dense(*sizes_then_strides: int) -> int:
    rank = len(sizes_then_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_then_strides[rank:], sizes_then_strides[:rank], strict=True)):
        if size != 1:
            if stride != expected and not (rank == 1 and size < 2):
                return 0
            expected *= size
    return 1


NAMESPACE: dict[str, Any] = {
    "torch": torch,
    "math": math,
    "device": torch.device,
    "inf": math.inf,
    "nan": math.nan,
    "module": module,
    "same": same,
    "apart": apart,
    "dict_item": dict_item,
    "dict_version": evaluator.guards.dict_version,
    "marks_within": marks_within,
    "all_unmarked": _all_unmarked,
    "unmarked": MARKS.isdisjoint,
    "inlines_saved_tensor_hooks": inlines_saved_tensor_hooks,
    # These two are in entries of the first recorder only.
    "subclasses_of": lambda base, *classes: tuple(issubclass(each, base) for each in classes),
    "instances_of": _instances_of,
    "outcome": _outcome,
    "blank": _blank,
    "by_name": lambda members: sorted(members, key=member_name),
    "place_of": _place_of,
    "lineage": _lineage,
    "storages": storages,
    "is_aligned": lambda tensor: tensor.storage_offset() * tensor.element_size() % GPU_ALIGNMENT == 0,
    "optimizer_layout": _optimizer_layout,
    "tree_roles": registries.tree_roles,
    "subclasses": registries.subclasses,
    "attributes": attributes,
    "context_of": subclasses.context_of,
    "observed": lambda ran, *roots: Observed(frozenset(ran.split()), roots),
    "dtensor_rules": registries.dtensor_rules,
    "jagged_rules": registries.jagged_rules,
    "own_rank": lambda: torch.distributed.get_rank(),
    "in_insertion_order": in_insertion_order,
    "ordered_keys": lambda mapping: list(collections.OrderedDict.keys(mapping)),
    # The rest keep the names that Dynamo's own expressions use.
    "___from_numpy": _from_numpy,
    "___as_tensor": torch._as_tensor_fullprec,
    "___dataclass_fields": dataclasses.fields,
    "___namedtuple_fields": lambda value: value._fields,
    "___tuple_iterator_getitem": lambda iterator, index: _rest_of(iterator)[index],
    "___set_getitem": set_item,
    "___get_torch_function_mode_stack_at": torch._C._get_function_stack_at,
    "cast_symbool_to_symint_guardless": int,
    "IsNonOverlappingAndDenseIndicator": _dense,
}
