"""Finds one guard of an entry that fails for a frame, so that a later call can be ruled out by that guard alone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from preheat.compat.evaluator import Frame
from preheat.entry.guards import Guards, Probe, TensorCheck
from preheat.errors import NotReplayable
from preheat.replay.guards import bind
from preheat.replay.guards.paths import Unreachable, Values
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.identity.outline import Outliner

# Returns whether the entry still cannot fit.
Obstacle = Callable[[Frame], bool]
_Test = Callable[[Values, Fingerprinter | None], bool]

# Fingerprinting these again would take milliseconds, and they seldom change in place.
_SETTLED = (type, types.FunctionType, types.ModuleType, str, bytes)
_SLOW_PROBES = (Probe.OPAQUE, Probe.OPERATOR, Probe.CLASS)


def _differs(path: int, stored: str, of: Callable[[Fingerprinter, Any], str], is_slow: bool = False) -> _Test:
    differing: list[Any] = []

    def test(values: Values, fingerprints: Fingerprinter | None) -> bool:
        value = values[path]
        if differing and value is differing[0]:
            return True
        is_different = of(fingerprints or Fingerprinter(), value) != stored
        if is_different and (is_slow or issubclass(type(value), _SETTLED)):
            differing[:] = [value]
        return is_different

    return test


def _tensor_differs(expected: TensorCheck, values: Values, _: object) -> bool:
    return bool(bind.tensor_differences(expected, values[expected.path]))


def _tests(guards: Guards) -> Iterator[_Test]:
    """Yields a test for each guard, which is true if the guard fails. The cheap ones come first."""

    def outline(probe: Probe, fingerprints: Fingerprinter, value: Any) -> str:
        return bind.fact_fingerprint(Outliner(fingerprints, guards.names), probe, value)

    yield from (functools.partial(_tensor_differs, each) for each in guards.tensors if each.is_argument)
    for check in (*guards.shapes, *guards.checks):
        if check.pin < 0:
            yield lambda values, _, check=check: not values.passes(check)  # type: ignore[misc]
    for pin in guards.pins:
        pinned = lambda fingerprints, value, hold=pin.hold: bind.pin_fingerprint(fingerprints, hold, value)  # noqa: E731
        yield _differs(pin.path, pin.fingerprint, pinned)
    yield from (functools.partial(_tensor_differs, each) for each in guards.tensors if not each.is_argument)
    for fact in guards.facts:
        yield _differs(fact.path, fact.fingerprint, functools.partial(outline, fact.probe), fact.probe in _SLOW_PROBES)
    yield lambda values, _: bind.sharing([path for path, _ in guards.sharing], values) != guards.sharing


def _fails(test: _Test, values: Values, fingerprints: Fingerprinter | None = None) -> bool:
    try:
        return test(values, fingerprints)
    except (Unreachable, NotReplayable):
        return True


def _has_other_sizes(expected: TensorCheck, values: Values, known: Container[int]) -> bool:
    try:
        return id(tensor := values[expected.path]) in known and not bind.sizes_fit(tensor.shape, expected.sizes)
    except Unreachable:
        return False


def find(guards: Guards, frame: Frame, fingerprints: Fingerprinter, fixed: Container[int]) -> Obstacle | None:
    """Returns the first guard that fails. The caller knows that the tensors with the ids ``fixed`` keep their sizes.

    Returns None if those sizes rule the entry out, or if the cause is not among its guards.
    """
    values = Values(guards.paths, frame)
    with torch._C.DisableTorchFunction():
        if any(_has_other_sizes(each, values, fixed) for each in guards.tensors if each.is_argument):
            return None
        test = next((each for each in _tests(guards) if _fails(each, values, fingerprints)), None)
    return None if test is None else lambda later: _fails(test, Values(guards.paths, later))
