"""Reads how AOTAutograd takes a graph's tensor subclasses apart, and builds them again."""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from preheat.compat import dtensor
from preheat.entry.program import Part
from preheat.errors import NotLean, NotReplayable
from preheat.replay.identity.fingerprint import name_of
from preheat.replay.identity.origins import home_of, is_fixed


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


def _is_equal_only_to_itself(value: Any) -> bool:
    return not any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


class _Noter(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.held: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            self.held += [] if is_fixed(home_of(value)) else [value]
        elif isinstance(value, torch.SymInt):
            raise NotReplayable("it returns or differentiates a tensor subclass whose context holds a dynamic size")
        elif dtensor.is_mesh(value):
            self.held.append(value)
        elif _is_equal_only_to_itself(value) and not (is_fixed(home_of(value)) or isinstance(value, enum.Enum)):
            raise NotReplayable(f"the context of a tensor subclass holds {name_of(value)}, which no copy is equal to")
        return NotImplemented


def held_by_pickle(metadata: Any) -> list[Any]:
    """Returns the program's classes and functions that torch's own loader will look up by name, and any meshes."""
    described = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta, *metadata.subclass_tangent_meta)
    noter = _Noter()
    for each in _wrappers(described):
        kind = each.original_subclass_type or type(each.original_subclass)
        try:
            noter.dump((kind, each.meta))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise NotReplayable(f"{name_of(kind)} or its context cannot be pickled: {error}") from None
    return noter.held
