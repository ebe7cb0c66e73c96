"""Reads how AOTAutograd takes a graph's tensor subclasses apart, and builds them again."""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from preheat.compat import dtensor
from preheat.entry.program import Part
from preheat.errors import NotLean, NotReplayable
from preheat.replay.identity.fingerprint import name_of
from preheat.replay.identity.origins import home_of, is_fixed

_BY_NAME = (type, types.FunctionType, enum.Enum)
# A SymInt gets a refusal of its own, as it is pickled.
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.layout, torch.SymInt)


def _wrappers(descriptions: Any) -> Iterator[Any]:
    for each in descriptions:
        if isinstance(each, SubclassCreationMeta):
            yield each
            yield from _wrappers(each.attrs.values())


def _parts(description: Any, input: int, route: tuple[str, ...] = ()) -> Iterator[Part]:
    if not isinstance(description, SubclassCreationMeta):
        yield Part(input, route)
        return
    for name, inner in description.attrs.items():
        yield from _parts(inner, input, (*route, name))
    for measure, numbers in (("size", description.outer_size), ("stride", description.outer_stride)):
        if not all(each is None or type(each) is int for each in numbers):
            raise NotLean("the sizes of a tensor subclass are still symbols")
        yield from (Part(input, route, (measure, dim)) for dim, each in enumerate(numbers) if each is None)


def parts_of_inputs(metadata: Any) -> list[Part]:
    """Returns where each input of the flat graph comes from, or nothing if no input is a wrapper."""
    if any(_wrappers(metadata.subclass_fw_graph_out_meta)):
        raise NotLean("it returns a tensor subclass")
    if getattr(metadata, "act_input_indices", None):
        raise NotLean("an input is the result of a collective that is under way")
    inputs = metadata.subclass_inp_meta
    if not any(_wrappers(inputs)):
        return []
    return [part for index, each in enumerate(inputs) for part in _parts(each, index)]


def _refuse_unless_a_value(value: Any, kind: type) -> None:
    """Refuses a part of a context unless a copy of it is as good as itself, now and after any change."""
    if isinstance(value, tuple | frozenset) and not getattr(value, "__dict__", None):
        for each in value:
            _refuse_unless_a_value(each, kind)
    elif not (isinstance(value, _BY_NAME) or type(value) in _VALUES or dtensor.is_description(value)):
        raise NotReplayable(
            f"it makes a {name_of(kind)} whose context holds a {name_of(type(value))}, which can change"
        )


class _Noter(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.held: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            self.held += [] if is_fixed(home_of(value)) else [value]
        elif isinstance(value, torch.SymInt | torch.Tensor):
            raise NotReplayable("the context of a tensor subclass holds a dynamic size or a tensor")
        elif dtensor.is_mesh(value):
            self.held.append(value)
        return NotImplemented


def _class_of(description: Any) -> type:
    kind: type = description.original_subclass_type or type(description.original_subclass)
    return kind


def held_by_pickle(metadata: Any, autograd: Any, with_new_contexts: Container[type]) -> list[Any]:
    """Returns the program's classes and functions that torch's own loader will look up by name, and any meshes.

    That loader builds wrappers from copies of their contexts, so a context that a copy cannot stand for is refused.
    """
    gradients = getattr(getattr(autograd, "maybe_subclass_meta", None), "grad_input_metas", None) or ()
    made = list(_wrappers((*metadata.subclass_fw_graph_out_meta, *metadata.subclass_tangent_meta, *gradients)))
    for each in made:
        kind, context = _class_of(each), each.meta
        if kind in with_new_contexts and type(context) in (dict, list):
            context = tuple(context.items() if type(context) is dict else context)
        _refuse_unless_a_value(context, kind)
    noter = _Noter()
    for each in (*_wrappers(metadata.subclass_inp_meta), *made):
        try:
            noter.dump((_class_of(each), each.meta))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise NotReplayable(f"{name_of(_class_of(each))} or its context cannot be pickled: {error}") from None
    return noter.held
