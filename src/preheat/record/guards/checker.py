"""Writes an entry's per-call checks as one Python function.

It is straight-line Python that fetches each path once. Its globals are the helpers, ``G``, ``B``, one ``k<n>`` per pin,
and two tensor checks. torch's C++ guard tree would import Dynamo, and is no faster for the same checks.
"""

from __future__ import annotations

import collections
import heapq
import marshal
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from preheat.entry.guards import Check, Guards, Hold, Path
from preheat.replay.identity.outline import HOOK_TABLES

_PIN_TESTS = {
    Hold.VALUE: "{0} is {k} or same({0}, {k})",
    Hold.IDENTITY: "{0} is {k}",
    Hold.WEAK: "{0} is {k}() is not None",
    Hold.VERSION: "dict_version({0}) == {k}",
    Hold.CONTEXT: "{k}({0})",
}
_HOOKS = frozenset(f"{{0}}[{name!r}]" for name in HOOK_TABLES)
_NUMBERED = re.compile(r"'\d+'")
# Stands for a path's variable until it has a name. No source text can hold a NUL.
_UNNAMED = re.compile("\0(\\d+)\0")


class _Distance(NamedTuple):
    """How far a path leads from the arguments. What is nearest is what tells one variant of a frame from another."""

    # The path of the outermost numbered layer that it leads through, or -1. One such block is done before the next.
    block: int
    layers: int
    starts_outside: bool


def _distances(paths: list[Path]) -> list[_Distance]:
    found: list[_Distance] = []
    for index, path in enumerate(paths):
        start = _Distance(-1, 0, not path.template.startswith("L["))
        block, layers, starts_outside = max((found[parent] for parent in path.parents), default=start)
        is_layer = any("_modules" in paths[parent].template for parent in path.parents)
        if block < 0 and is_layer and _NUMBERED.search(path.template):
            block = index
        found.append(_Distance(block, layers + ("_modules" in path.template), starts_outside))
    return found


def _with_names(lines: list[str]) -> list[str]:
    """Names the variables, and uses a name again once its value is done with. Python is quicker with the first 256."""
    last_lines = {path: number for number, line in enumerate(lines) for path in _UNNAMED.findall(line)}
    names: dict[str, int] = {}
    free: list[int] = []

    def name(found: re.Match[str]) -> str:
        if found[1] not in names:
            names[found[1]] = heapq.heappop(free) if free else len(names)
        return f"v{names[found[1]]}"

    named = []
    for number, line in enumerate(lines):
        named.append(_UNNAMED.sub(name, line))
        for path in set(_UNNAMED.findall(line)):
            if last_lines[path] == number:
                heapq.heappush(free, names.pop(path))
    return named


class _Writer:
    def __init__(self, guards: Guards, never_dynamic: Collection[int]) -> None:
        self.guards = guards
        self.never_dynamic = never_dynamic
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.written: set[Check] = set()
        self.tensors = {tensor.path for tensor in guards.tensors}
        self.uses = collections.Counter(parent for path in guards.paths for parent in path.parents)
        self.type_checks: dict[int, Check] = {}
        for check in (*guards.checks, *guards.shapes):
            self.uses.update(
                path for n, path in enumerate(check.paths) for _ in range(self.test(check).count(f"{{{n}}}"))
            )
            if check.pin >= 0 and guards.paths[check.paths[0]].template == "type({0})":
                self.type_checks[guards.paths[check.paths[0]].parents[0]] = check

    def test(self, check: Check) -> str:
        return (
            check.test
            if check.pin < 0
            else _PIN_TESTS[self.guards.pins[check.pin].hold].replace("{k}", f"k{check.pin}")
        )

    def value(self, index: int) -> str:
        if index not in self.names:
            path = self.guards.paths[index]
            fetch = path.template.format(*map(self.value, path.parents))
            if self.uses[index] < 2 and index not in self.tensors:
                return f"({fetch})"
            self.names[index] = f"t{index}" if index in self.tensors else f"\0{index}\0"
            self.lines.append(f"{self.names[index]} = {fetch}")
            # The type is checked before anything is fetched from a value, as in Dynamo.
            if index in self.type_checks:
                self.check(self.type_checks[index])
        return self.names[index]

    def check(self, check: Check) -> None:
        if check in self.written:
            return
        self.written.add(check)
        if (flaw := self.must_be_false(check)) is not None:
            self.lines.append(f"if {self.value(flaw)}: return False")
        else:
            self.require(self.test(check).format(*map(self.value, check.paths)))

    def must_be_false(self, check: Check) -> int | None:
        """Returns the path whose truth alone fails the check, if there is one."""
        if len(check.paths) != 1:
            return None
        path = self.guards.paths[check.paths[0]]
        if check.test == "{0} == False" and path.template.endswith(" in {0}"):
            return check.paths[0]
        # A module's call asks no more of its tables of hooks.
        is_empty = check.test == "{0} == 0" and path.template == "len({0})"
        return path.parents[0] if is_empty and self.guards.paths[path.parents[0]].template in _HOOKS else None

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def listed(self, paths: Iterable[int]) -> str:
        return f"({''.join([f'{self.value(path)}, ' for path in paths])})"

    def write(self) -> str:
        guards, tensors = self.guards, self.guards.tensors
        arguments = [tensor.path for tensor in tensors if tensor.is_argument]
        if arguments:
            self.require(f"arguments_fit{self.listed(arguments)}")
        for check in guards.shapes:
            self.check(check)
        distances = _distances(guards.paths)
        steps: list[tuple[_Distance, Check | int]]
        steps = [(max(map(distances.__getitem__, check.paths)), check) for check in guards.checks]
        steps += [(distances[each.path], each.path) for each in tensors if distances[each.path].block >= 0]
        for _, step in sorted(steps, key=lambda it: it[0]):
            if isinstance(step, Check):
                self.check(step)
            else:
                self.value(step)
        if len(arguments) < len(tensors):
            self.require(f"tensors_fit{self.listed(tensor.path for tensor in tensors)}")
        if unmarked := [it.path for it in tensors if not it.marks and it.path not in self.never_dynamic]:
            self.require(f"all_unmarked({self.listed(unmarked)})")
        for tensor in tensors:
            if tensor.marks:
                self.require(f"marks_within({self.value(tensor.path)}, {tensor.marks!r})")
        body = "\n        ".join(_with_names([*self.lines, "return True"]))
        return f"def check(L):\n    try:\n        {body}\n    except Exception:\n        return False\n"


def compile_checks(guards: Guards, never_dynamic: Collection[int] = ()) -> bytes:
    """``never_dynamic`` are the paths of tensors whose ``mark_dynamic`` marks a trace would not read."""
    module = compile(_Writer(guards, never_dynamic).write(), "<preheat guards>", "exec")
    return marshal.dumps(next(constant for constant in module.co_consts if hasattr(constant, "co_code")))
