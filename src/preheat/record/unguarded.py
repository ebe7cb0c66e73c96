"""Facts for what Dynamo folds into a constant with no guard, because within one process it does not change."""

from __future__ import annotations

import abc
import types
from collections.abc import Sequence
from typing import Any

import torch

from preheat.entry.guards import Probe
from preheat.errors import NotReplayable
from preheat.record.backend import Built
from preheat.record.folds import ConstantCall, Folds
from preheat.record.guards import Translator
from preheat.record.paths import as_source, escaped, is_process_group
from preheat.replay.fingerprint import is_torch_name

# If the traced code mentions the name, the answer is recorded for each of its tensors, or functions and classes.
_OF_TENSORS = {
    "storage_offset": "{0}.storage_offset()",
    "grad_fn": "type({0}.grad_fn).__name__",
    "is_leaf": "{0}.is_leaf",
    "retains_grad": "{0}.retains_grad",
    "_base": "{0}._base is None",
    "_is_view": "{0}._is_view()",
}
_OF_DEFINITIONS = ("__annotations__", "__doc__", "__name__", "__qualname__")


def _answer(guards: Translator, template: str, *paths: int) -> None:
    guards.fact(guards.table.add(template, *paths), Probe.RESULT)


def _slots(paths: Sequence[int]) -> str:
    return "".join(f"{{{slot}}}, " for slot in range(1, len(paths) + 1))


def _call_path(guards: Translator, function: int, call: ConstantCall) -> int:
    parents = [function]

    def spelled(value: Any) -> str:
        if not is_process_group(value):
            return escaped(as_source(value))
        parents.append(guards.table.locate(value))
        return f"{{{len(parents) - 1}}}"

    arguments = [*map(spelled, call.args), *(f"{name}={spelled(value)}" for name, value in call.kwargs.items())]
    return guards.table.add(f"{{0}}({', '.join(arguments)}){call.then}", *parents)


def _constant_calls(guards: Translator, folds: Folds) -> None:
    for call in folds.calls:
        function = guards.table.locate(call.function)
        guards.fact(function, Probe.FUNCTION)
        result = _call_path(guards, function, call)
        if isinstance(guards.values[result], torch.Tensor):
            raise NotReplayable(f"{guards.table.name(result)} is a tensor that was taken as a constant")
        if call.results and guards.prints.of(call.results[0]) != guards.prints.of(guards.values[result]):
            raise NotReplayable(f"{guards.table.name(result)} is marked constant, and gives another result each time")
        guards.fact(result, Probe.RESULT)


def _questions(guards: Translator, folds: Folds) -> None:
    for source in folds.ranks:
        guards.answer("{0}.rank()", guards.table.of_source(source))
    for source, template in folds.questions:
        try:
            owner = guards.table.of_source(source)
        except (NotReplayable, NotImplementedError):
            continue  # An owner with no path is one that the traced code made itself.
        _answer(guards, template, owner)


def _instance_checks(guards: Translator) -> None:
    """isinstance() can turn on ABCMeta.register(), or on a protocol's look at an object. Neither shows in a class."""
    classes = [pin.path for pin in guards.pins if isinstance(guards.values[pin.path], type)]
    for base in classes:
        value = guards.values[base]
        test: Any = type(value).__instancecheck__
        if test is abc.ABCMeta.__instancecheck__:
            if not issubclass(value, torch.nn.Module):
                _answer(guards, f"subclasses_of({{0}}, {_slots(classes)})", base, *classes)
        elif isinstance(test, types.FunctionType) and not is_torch_name(test.__module__):
            objects = list(guards.objects)
            _answer(guards, f"instances_of({{0}}, {_slots(objects)})", base, *objects)


def _properties(guards: Translator, names: set[str], graphs: Sequence[Built]) -> None:
    # An offset given to as_strided counts from the storage, and Inductor builds the input's own into the kernel.
    hidden = any(built.facts and built.facts.opaque for built in graphs)
    if hidden or any(name.startswith("as_strided") for name in names):
        names = names | {"storage_offset"}
    for name in sorted(names & _OF_TENSORS.keys()):
        for tensor in guards.tensors.values():
            _answer(guards, _OF_TENSORS[name], tensor.path)
    definitions = [fact.path for fact in guards.facts.values() if fact.probe is Probe.FUNCTION]
    definitions += [pin.path for pin in guards.pins if isinstance(guards.values[pin.path], type)]
    own = [path for path in definitions if not is_torch_name(getattr(guards.values[path], "__module__", None))]
    for name in sorted(names.intersection(_OF_DEFINITIONS)):
        for path in own:
            _answer(guards, f"repr(getattr({{0}}, {name!r}, None))", path)


def add(guards: Translator, folds: Folds, traced: Sequence[types.CodeType], graphs: Sequence[Built]) -> None:
    _constant_calls(guards, folds)
    _questions(guards, folds)
    _instance_checks(guards)
    codes = {id(code): code for code in traced}.values()
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    _properties(guards, names, graphs)
