"""What a frame is called, and where its entries are kept."""

from __future__ import annotations

import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from preheat.compat.evaluator import Frame
from preheat.entry.digest import InputDigest, of_inputs
from preheat.replay import trampoline
from preheat.replay.identity.fingerprint import cells, code_digest, code_name, is_torch_name, module_name, name_of

_MAX_INPUTS = 64
_MAX_NAMES = 16
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Identity(NamedTuple):
    name: str
    # Holds no code digest, so that the entries of an edited function are found, and can explain the miss.
    key: InputDigest


def is_own_file(file: str) -> bool:
    return file.startswith(_OWN_FOLDER)


def is_trampoline(frame: Frame | types.FrameType) -> bool:
    """Returns True for the frame that stands in for a callable which has none that Dynamo would trace."""
    return frame.f_globals is vars(trampoline)


def _wrapped_names(function: Any, depth: int = 0) -> Iterator[str]:
    if type(function) is types.FunctionType and depth < 8:
        yield name_of(function)
        for held in cells(function).values():
            yield from _wrapped_names(held, depth + 1)


def owner_of(frame: Frame) -> str:
    """Returns the class name of the module whose method the frame is, or "" if it is none."""
    names = frame.f_code.co_varnames
    first = frame.f_locals.get(names[0]) if names else None
    first = first[0] if type(first) is tuple and first else first
    return name_of(type(first)) if issubclass(type(first), torch.nn.Module) else ""


def identify(frame: Frame) -> Identity:
    """Returns a frame's name, and the key of its entries.

    One decorator's wrapper is the top frame of many models, so what it wraps and who owns it are in the key.
    """
    code, local = frame.f_code, frame.f_locals
    module = module_name(frame.f_globals.get("__name__"))
    name = f"{module}.{code_name(code)}"
    # Lambdas, and the parts of a function between graph breaks, share their names.
    which = code_digest(code) if name.endswith(("<lambda>", " (resumed)")) else ""
    if is_torch_name(module):
        return Identity(name, of_inputs(name, which))
    if is_trampoline(frame):
        model = local["model"]
        model = getattr(model, "__self__", model) if isinstance(model, types.MethodType) else model
        name = name_of(model if hasattr(model, "__qualname__") else type(model))
        return Identity(shown(name), of_inputs("trampoline", name))
    wrapped = [each for cell in code.co_freevars for each in _wrapped_names(local.get(cell))]
    key = of_inputs(name, which, wrapped, owner_of(frame))
    if wrapped and "<locals>" in name:
        name = next((each for each in reversed(wrapped) if "<locals>" not in each), name)
    return Identity(shown(name), key)


def shown(name: str) -> str:
    """Returns a name with the script's name in the place of ``__main__``."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and name.startswith("__main__."):
        return os.path.splitext(os.path.basename(str(script)))[0] + name.removeprefix("__main__")
    return name


def leaves(value: Any) -> Iterator[Any]:
    """Yields what a value holds in lists, dicts and tuples, at any depth."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if type(value) is not list and type(value) is not dict and not issubclass(type(value), tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if type(value) is dict else value)


def may_use_tensors(frame: Frame) -> bool:
    """Returns false for a frame with no sign of tensors, which Dynamo would leave alone without tracing it."""
    numpy = sys.modules.get("numpy")
    arrays = (numpy.ndarray, numpy.generic) if numpy else ()
    for value in map(frame.f_globals.get, frame.f_code.co_names):
        if issubclass(type(value), arrays) or (
            isinstance(value, types.ModuleType) and (value is numpy or is_torch_name(value.__name__))
        ):
            return True
    return any(
        issubclass(type(value), (torch.Tensor, torch.nn.Module, *arrays))
        or (type(value) is type and issubclass(value, torch.nn.Module))
        for value in leaves(frame.f_locals)
    )


class Names(tuple[str, ...]):
    """The keys of a dict among a frame's inputs."""


def inputs(frame: Frame) -> list[Any]:
    """Returns a frame's locals, with what their lists, tuples and dicts hold in their place: the nearest ones first."""
    waiting, found = list(frame.f_locals.values()), list[Any]()
    for value in waiting:
        kind = type(value)
        if kind is dict:
            found.append(Names(key for key in itertools.islice(value, _MAX_NAMES) if type(key) is str))
            value = value.values()
        elif issubclass(kind, tuple):
            value = tuple.__iter__(value)
        elif kind is not list:
            found.append(value)
            continue
        waiting += itertools.islice(value, max(0, _MAX_INPUTS - len(waiting)))
    return found


def call_signature(frame: Frame) -> tuple[Any, ...]:
    """Returns a key for this kind of call, which is exact enough to report each miss only once."""

    def kind_of(value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            has_sizes = not (value.is_nested or torch.nn.parameter.is_lazy(value))
            return value.dtype, value.requires_grad, str(value.shape) if has_sizes else None
        if issubclass(kind, torch.nn.Module):
            return id(kind), vars(value).get("training")
        return value if kind is bool else id(kind)

    with torch._C.DisableTorchFunction():
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled())
        return (*modes, *map(kind_of, inputs(frame)))
