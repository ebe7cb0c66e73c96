"""``--check``: compares a stored graph with a fresh compile of the same frame, on copies of the first inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.bytecode import input_names
from preheat.replay import subclasses
from preheat.replay.devices import machine
from preheat.replay.tensors import copy_with_strides

# Both are Inductor's code for the same graph; they may differ in the order of a sum, but in nothing more.
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_NUMBERED = re.compile(r"(?<=_)\d{6,}(_c[\d/]+)?|(?<=__builtins_dict___)\d+")


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with torch.no_grad():
        copied = subclasses.rebuilt(value, lambda plain: copy_with_strides(plain.detach()).detach())
        return copied.requires_grad_(value.requires_grad)


def _observe(call: Callable[..., Any], inputs: Sequence[Any], order: Sequence[int]) -> dict[str, Any]:
    """Runs a graph on copies of ``inputs``, and returns its outputs, changed inputs and gradients by name.

    The random state is left as it was.
    """
    leaves = [_copy(each) for each in inputs]
    # A leaf cannot be changed in place, so an input that is not a leaf gets a copy that is not one either.
    copies = [
        it.clone() if torch.is_tensor(it) and not real.is_leaf else it for it, real in zip(leaves, inputs, strict=True)
    ]
    with machine.generators_restored(), torch.set_grad_enabled(torch.is_grad_enabled()):
        outputs = list(call(*(copies[index] for index in order)))
        seen = {f"output {index}": each for index, each in enumerate(outputs)}
        seen |= {f"input {index} afterwards": each for index, each in enumerate(copies)}
        tracked = [each for each in outputs if torch.is_tensor(each) and each.grad_fn is not None]
        wanted = {index: each for index, each in enumerate(leaves) if torch.is_tensor(each) and each.requires_grad}
        if tracked and wanted:
            seeds = [torch.randn_like(each) for each in tracked]
            gradients = torch.autograd.grad(tracked, list(wanted.values()), seeds, allow_unused=True)
            seen |= {f"the gradient of input {index}": each for index, each in zip(wanted, gradients, strict=True)}
    return {label: each for name, value in seen.items() for label, each in _taken_apart(name, value)}


def _taken_apart(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if subclasses.is_wrapper(value):
        for part, inner in subclasses.parts_of(value).items():
            yield from _taken_apart(f"{part} of {name}", inner) if isinstance(inner, torch.Tensor) else ()
    else:
        yield name, value


def _disagreement(stored: dict[str, Any], fresh: dict[str, Any]) -> str:
    if stored.keys() != fresh.keys():
        return "it has other outputs"
    for name, expected in fresh.items():
        tolerance = _TOLERANCE.get(getattr(expected, "dtype", None), 1e-4)
        try:
            torch.testing.assert_close(stored[name], expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        except (AssertionError, TypeError) as error:
            detail = next((line for line in str(error).splitlines() if "absolute" in line.lower()), str(error))
            return f"{name} differs: {detail.splitlines()[0]}"
    return ""


def comparing(
    built: BuiltGraph, stored: Callable[..., Any], stored_inputs: Sequence[str], report: Callable[[str], None]
) -> Callable[..., Any]:
    """Returns the fresh graph, made to tell ``report`` at its first call how the stored one disagrees, if it does."""
    fresh_names, stored_names = (
        [_NUMBERED.sub("", it) for it in names] for names in (input_names(built.sources), stored_inputs)
    )
    pending = True

    def call(*inputs: Any) -> Any:
        nonlocal pending
        if pending:
            pending = False
            # Each graph holds its lifted inputs itself.
            given, wanted = fresh_names[len(built.lifted) :], stored_names[len(built.lifted) :]
            if sorted(fresh_names) != sorted(stored_names) or sorted(given) != sorted(wanted):
                report("a fresh trace reads other inputs")
            else:
                order = range(len(inputs)) if given == wanted else list(map(given.index, wanted))
                report(_disagreement(_observe(stored, inputs, order), _observe(built.call, inputs, range(len(inputs)))))
        return built.call(*inputs)

    return call
