"""Reads how AOTAutograd takes a graph's tensor subclasses apart, and builds them again."""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from preheat.compat import dtensor
from preheat.entry.program import Part
from preheat.errors import NotLean, NotReplayable
from preheat.replay.identity.fingerprint import name_of
from preheat.replay.identity.origins import home_of, is_fixed

_MEASURES = ("size", "stride")
_BY_NAME = (type, types.FunctionType, enum.Enum)
# A SymInt gets a refusal of its own, as it is pickled.
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.layout, torch.SymInt)


def _wrappers(descriptions: Any) -> Iterator[Any]:
    for each in descriptions:
        if isinstance(each, SubclassCreationMeta):
            yield each
            yield from _wrappers(each.attrs.values())


def _measures(input: int, route: tuple[str, ...], sizes: Iterable[bool], strides: Iterable[bool]) -> Iterator[Part]:
    """Yields a part for each size and stride that is marked as dynamic."""
    for measure, marks in zip(_MEASURES, (sizes, strides), strict=True):
        yield from (Part(input, route, (measure, dim)) for dim, is_dynamic in enumerate(marks) if is_dynamic)


def _parts(description: Any, input: int, route: tuple[str, ...] = ()) -> list[Part]:
    if not isinstance(description, SubclassCreationMeta):
        # Only later versions of torch pass an inner tensor's own sizes.
        marks = (getattr(description, f"{name}_symbol_placeholders", ()) if route else () for name in _MEASURES)
        return [Part(input, route), *_measures(input, route, *marks)]
    parts = [part for name, inner in description.attrs.items() for part in _parts(inner, input, (*route, name))]
    outer = (description.outer_size, description.outer_stride)
    parts += _measures(input, route, *([each is None for each in numbers] for numbers in outer))
    if len(parts) != description.arg_count:
        raise NotLean("a tensor subclass is taken apart in an unknown way")
    return parts


def parts_of_inputs(metadata: Any) -> list[Part]:
    """Returns where each input of the flat graph comes from, or nothing if no input is a wrapper."""
    if any(_wrappers(metadata.subclass_fw_graph_out_meta)):
        raise NotLean("it returns a tensor subclass")
    if any(getattr(metadata, name, None) for name in ("act_input_indices", "act_input_paths")):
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
        elif isinstance(value, torch.SymInt):
            raise NotReplayable("the context of a tensor subclass holds a dynamic size")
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
