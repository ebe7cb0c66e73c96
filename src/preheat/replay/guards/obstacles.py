"""Finds one guard of an entry that fails for a frame, so that a later call can be ruled out by that guard alone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from preheat.compat.evaluator import Frame
from preheat.entry.guards import Check, Guards, Hold, Path, Probe, TensorCheck
from preheat.errors import NotReplayable
from preheat.replay.guards import bind, helpers
from preheat.replay.guards.paths import Unreachable, Values, kind_of
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.identity.outline import Outliner

# Values that cannot change in place, or that seldom do and take milliseconds to fingerprint.
_SETTLED = (str, bytes, int, float, type(None), type, types.FunctionType, types.ModuleType)
_NEW_LINE = "\n        "
_SLOW_PROBES = (Probe.OPAQUE, Probe.OPERATOR, Probe.CLASS)


@dataclass(frozen=True)
class Obstacle:
    """One guard of an entry, as a test that is true while the guard fails."""

    paths: Sequence[Path]
    test: Callable[[Values, Fingerprinter], bool]
    # The guard itself, if it is an expression.
    check: Check | None = None
    # The path whose fingerprint is compared, and whether that is too slow to do again for the same object.
    subject: int | None = None
    is_slow: bool = False

    def stands(self, values: Values, fingerprints: Fingerprinter) -> bool:
        try:
            return self.test(values, fingerprints)
        except (Unreachable, NotReplayable):
            return True


def _possible(guards: Guards) -> Iterator[Obstacle]:
    """Yields an obstacle for each guard, the cheap ones first."""

    def tensor_differs(expected: TensorCheck, values: Values, _: object) -> bool:
        return bool(bind.tensor_differences(expected, values[expected.path]))

    def check_fails(check: Check, values: Values, _: object) -> bool:
        return not values.passes(check)

    def pin_differs(path: int, hold: Hold, stored: str, values: Values, fingerprints: Fingerprinter) -> bool:
        return bind.pin_fingerprint(fingerprints, hold, values[path]) != stored

    def is_another(path: int, pinned: int, values: Values, _: object) -> bool:
        return values[path] is not values[pinned]

    def fact_differs(path: int, probe: Probe, stored: str, values: Values, fingerprints: Fingerprinter) -> bool:
        return bind.fact_fingerprint(Outliner(fingerprints, guards.names), probe, values[path]) != stored

    def sharing_differs(values: Values, _: object) -> bool:
        return bind.sharing([path for path, _ in guards.sharing], values) != guards.sharing

    paths, partial = guards.paths, functools.partial
    yield from (Obstacle(paths, partial(tensor_differs, it)) for it in guards.tensors if it.is_argument)
    yield from (Obstacle(paths, partial(check_fails, it), it) for it in (*guards.shapes, *guards.checks) if it.pin < 0)
    for pin in guards.pins:
        yield Obstacle(paths, partial(pin_differs, pin.path, pin.hold, pin.fingerprint), subject=pin.path)
    yield from (Obstacle(paths, partial(tensor_differs, it)) for it in guards.tensors if not it.is_argument)
    for fact in guards.facts:
        test = partial(fact_differs, fact.path, fact.probe, fact.fingerprint)
        yield Obstacle(paths, test, subject=fact.path, is_slow=fact.probe in _SLOW_PROBES)
    # A pin is taken at one path, and serves every other that had the same object or an equal value.
    for check in guards.checks:
        if check.pin < 0 or (path := check.paths[0]) == (pin := guards.pins[check.pin]).path:
            continue
        if pin.hold in (Hold.VALUE, Hold.CONTEXT):
            yield Obstacle(paths, partial(pin_differs, path, pin.hold, pin.fingerprint), subject=path)
        else:
            yield Obstacle(paths, partial(is_another, path, pin.path))
    yield Obstacle(paths, sharing_differs)


def has_other_sizes(guards: Guards, frame: Frame, fixed: Container[int]) -> bool:
    """Returns whether an entry is ruled out by the sizes of the arguments with the ids ``fixed``."""
    values = Values(guards.paths, frame)

    def differs(expected: TensorCheck) -> bool:
        try:
            return id(tensor := values[expected.path]) in fixed and not bind.sizes_fit(tensor.shape, expected.sizes)
        except Unreachable:
            return False

    return any(differs(each) for each in guards.tensors if each.is_argument)


def find(guards: Guards, frame: Frame, fingerprints: Fingerprinter) -> Obstacle | None:
    """Returns the first guard that fails, or None if the cause is not among the entry's guards."""
    values = Values(guards.paths, frame)
    return next((each for each in _possible(guards) if each.stands(values, fingerprints)), None)


class _Writer:
    """Writes straight-line code that says whether obstacles are as they were. Each path is fetched once."""

    def __init__(self) -> None:
        # As keys, since the entries of one frame often have the same obstacle.
        self.lines: dict[str, None] = {}
        self.scope: dict[str, Any] = {**helpers.NAMESPACE, "kind_of": kind_of}
        self._names: dict[str, str] = {}

    def _parents(self, paths: Sequence[Path], path: Path) -> list[str]:
        names = [self._value(paths, parent) for parent in path.parents]
        for name, parent in zip(names, path.parents, strict=True):
            if kind := paths[parent].kind:
                self.lines[f"if type({name}).__name__ != {kind!r} and kind_of({name}) != {kind!r}: return"] = None
        return names

    def _value(self, paths: Sequence[Path], index: int) -> str:
        fetch = paths[index].template.format(*self._parents(paths, paths[index]))
        name = self._names.setdefault(fetch, f"v{len(self._names)}")
        self.lines[f"{name} = {fetch}"] = None
        return name

    def add(self, obstacle: Obstacle, frame: Frame) -> bool:
        """Adds the lines for an obstacle. Returns False if it has no such form."""
        values, check, subject = Values(obstacle.paths, frame), obstacle.check, obstacle.subject
        try:
            found = [values[path] for path in (check.paths if check else () if subject is None else [subject])]
        except Unreachable as dead_end:
            self._add_dead_end(obstacle.paths, dead_end)
            return True
        if check is not None:
            self.lines[f"if {check.test.format(*(self._value(obstacle.paths, it) for it in check.paths))}: return"] = (
                None
            )
        elif subject is not None and (obstacle.is_slow or issubclass(type(found[0]), _SETTLED)):
            name = self._value(obstacle.paths, subject)
            self.scope[f"{name}_was"] = found[0]
            self.lines[f"if {name} is not {name}_was: return"] = None
        else:
            return False
        return True

    def _add_dead_end(self, paths: Sequence[Path], dead_end: Unreachable) -> None:
        path = paths[dead_end.path]
        if dead_end.found:
            self.lines[f"if kind_of({self._value(paths, dead_end.path)}) != {dead_end.found!r}: return"] = None
        else:
            fetch = path.template.format(*self._parents(paths, path))
            self.lines[f"try: {fetch}; return{_NEW_LINE}except Exception: pass"] = None

    def function(self) -> Callable[[Frame], bool | None]:
        scopes = "L, G, B, C = frame.f_locals, frame.f_globals, frame.f_builtins, frame.closure"
        body = _NEW_LINE.join([scopes, *self.lines, "return True"])
        exec(f"def unchanged(frame):\n    try:\n        {body}\n    except Exception:\n        return", self.scope)
        unchanged: Callable[[Frame], bool | None] = self.scope["unchanged"]
        return unchanged


def all_stand(obstacles: Sequence[Obstacle], frame: Frame) -> Callable[[Frame], bool]:
    """Returns a test of whether obstacles that were found for this frame stand for a later one too."""
    writer = _Writer()
    others = [each for each in obstacles if not writer.add(each, frame)]
    unchanged = writer.function()

    def test(later: Frame) -> bool:
        if not (doubtful := others if unchanged(later) else obstacles):
            return True
        fingerprints = Fingerprinter()
        return all(each.stands(Values(each.paths, later), fingerprints) for each in doubtful)

    return test
