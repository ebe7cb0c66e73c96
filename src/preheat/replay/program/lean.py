"""The lean loader: runs a stored graph with neither Inductor nor AOTAutograd.

A compiled graph is pure at its edges. What the user's code did beyond that (changing an input under autograd,
returning a view) is restored here from the program's description.
"""

from __future__ import annotations

import marshal
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from preheat.compat import inductor, version
from preheat.entry.program import Alias, Base, Constant, Fold, LeanProgram, Part, Wrapper, WriteBack
from preheat.replay.devices import machine
from preheat.replay.devices.base import Boxed, Origin
from preheat.replay.program import folding
from preheat.replay.program.autograd import differentiable


def _tensor(constant: Constant) -> torch.Tensor:
    dtype = getattr(torch, constant.dtype)
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        flat = torch.frombuffer(bytearray(constant.data or bytes(16)), dtype=torch.uint8).to(constant.device, copy=True)
        return flat.view(dtype).as_strided(constant.sizes, constant.strides).detach()


def _require_operators(names: Sequence[str]) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            inductor.define_operators()
            operator.attrgetter(name)(torch.ops)


def _folded(fold: Fold, lifted: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    _require_operators(fold.operators)
    literals = {name: _tensor(constant) for name, constant in fold.literals.items()}
    return dict(folding.constants(fold.code, fold.weights, literals, lifted))


def load_wrapper(wrapper: Wrapper, origin: Origin, folded: Mapping[str, torch.Tensor]) -> Boxed:
    _require_operators(wrapper.operators)
    scope: dict[str, Any] = {"__name__": "preheat_graph", **folded}
    for device in machine.DEVICES:
        scope |= device.kernels(wrapper, origin)
    scope |= {name: _tensor(constant) for name, constant in wrapper.constants.items()}
    exec(marshal.loads(wrapper.code), scope)
    call: Boxed = scope["call"]
    for device in machine.DEVICES:
        call = device.prepare_call(call, scope, wrapper, origin)
    return call


def _write_back(change: WriteBack, target: torch.Tensor, state: torch.Tensor) -> None:
    if change.storage:
        with torch.no_grad():
            target.set_(state)
        return
    if change.layout:
        target.as_strided_(state.size(), state.stride(), state.storage_offset())
    if change.data:
        # Autograd forbids writing to a leaf, so the user's code must have hidden the write from it.
        (target.detach() if change.is_leaf and target.requires_grad else target).copy_(state)


def _view(alias: Alias, steps: Any, base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor equal to ``like``, as a view that autograd can follow back to ``base``."""
    view = None
    if steps is not None:
        view = torch._C._functionalization.apply_view_meta_sequence(base, steps)
    elif (root := like._base) is not None:
        layout = (root.size(), root.stride(), root.storage_offset())
        same_layout = layout == (base.size(), base.stride(), base.storage_offset())
        view = like._view_func(base if same_layout else base.as_strided(*layout))
    if view is None or view.shape != like.shape:
        if base.is_complex() != like.is_complex():
            base = torch.view_as_real(base) if base.is_complex() else torch.view_as_complex(base)
        view = base.as_strided(like.size(), like.stride(), like.storage_offset())
    if view.requires_grad != alias.requires_grad and base.requires_grad != alias.requires_grad:
        view = view.requires_grad_() if alias.requires_grad else view.detach()
    return view if view.dtype == like.dtype else view.view(like.dtype)


def _without_tokens(call: Boxed, count: int) -> Boxed:
    """Returns ``call`` without its tokens, which order side effects in a compile and carry nothing at run time."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        inputs[:0] = [None] * count
        return call(inputs)[count:]

    return run


def _without_autocast(call: Boxed) -> Boxed:
    """Returns ``call``, made to run with autocast off. The casts are in the graph already."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        with torch._C._DisableAutocast():
            return call(inputs)

    return run


def _without_grad(call: Boxed) -> Boxed:
    def run(inputs: list[Any]) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            return call(inputs)
        torch._C._set_grad_enabled(False)
        try:
            return call(inputs)
        finally:
            torch._C._set_grad_enabled(True)

    return run


def _fetcher(part: Part) -> Callable[[Any], Any] | None:
    if part.measure is None:
        return operator.attrgetter(".".join(part.route)) if part.route else None
    method, dim = operator.attrgetter(".".join((*part.route, part.measure[0]))), part.measure[1]
    return lambda wrapper: method(wrapper)()[dim]


def _flattened(call: Boxed, parts: Sequence[Part]) -> Boxed:
    steps = [(part.input, _fetcher(part)) for part in parts]

    def run(inputs: list[Any]) -> Sequence[Any]:
        flat = [inputs[index] if fetch is None else fetch(inputs[index]) for index, fetch in steps]
        inputs.clear()
        return call(flat)

    return run


def _with_effects(call: Boxed, program: LeanProgram) -> Boxed:
    """Returns ``call``, made to change its inputs, return views and set grad mode as the user's code did."""
    steps = [pickle.loads(alias.steps) if alias.steps else None for alias in program.aliases]
    kept = {change.input for change in program.write_backs}
    kept |= {alias.base for alias in program.aliases if alias.kind is not Base.VIEW_OF_RESULT}

    def run(inputs: list[Any]) -> Sequence[Any]:
        originals = {index: inputs[index] for index in kept}
        if program.version_bumps:
            torch.autograd.graph.increment_version([inputs[index] for index in program.version_bumps])
        results = call(inputs)
        for change, state in zip(program.write_backs, results, strict=False):
            _write_back(change, originals[change.input], state)
        results = results[len(program.write_backs) :]
        outputs = list(results[: program.outputs])
        for alias, known in zip(program.aliases, steps, strict=True):
            base = results[alias.base] if alias.kind is Base.VIEW_OF_RESULT else originals[alias.base]
            same = alias.kind is Base.SAME_INPUT
            outputs[alias.output] = base if same else _view(alias, known, base, outputs[alias.output])
        for index, dims in program.dynamic_dims:
            # Dynamo reads this when the tensor enters another graph, and starts with those sizes dynamic.
            vars(outputs[index]).setdefault(version.DYNAMIC_SIZES_MARK, set()).update(dims)
        if program.grad_mode_after is not None:
            torch._C._set_grad_enabled(program.grad_mode_after)
        return outputs

    return run


def load(program: LeanProgram, origin: Origin, lifted: Sequence[torch.Tensor]) -> Boxed:
    """``lifted`` are the graph's first inputs. If it is frozen, its constants are made from them."""
    folded = _folded(program.fold, lifted) if program.fold else {}

    def prepared(wrapper: Wrapper) -> Boxed:
        call = load_wrapper(wrapper, origin, folded)
        return _without_autocast(call) if program.without_autocast else call

    call = prepared(program.forward)
    if program.tokens:
        call = _without_tokens(call, program.tokens)
    if program.fold or program.parts:
        call = _flattened(call, program.fold.inputs if program.fold else program.parts)
    if program.backward is None:
        call = _without_grad(call)
    else:
        call = differentiable(call, prepared(program.backward.wrapper), program.backward)
    effects = (program.write_backs, program.aliases, program.version_bumps, program.dynamic_dims)
    return _with_effects(call, program) if any(effects) or program.grad_mode_after is not None else call
