"""Writes an entry's per-call checks as one Python function.

torch's C++ guard tree cannot be built without importing Dynamo. This is straight-line Python that fetches each path
once, and groups the checks that every layer repeats into loops. The function's globals are the helpers,
``G``, ``B``, one ``k<n>`` per pin, and two tensor checks.
"""

from __future__ import annotations

import collections
import marshal
import re
from collections.abc import Iterable

from preheat.entry.guards import Check, Guards, Hold

_PIN_TESTS = {
    Hold.VALUE: "{0} is {k} or same({0}, {k})",
    Hold.IDENTITY: "{0} is {k}",
    Hold.WEAK: "{0} is {k}() is not None",
    Hold.VERSION: "dict_version({0}) == {k}",
    Hold.CONTEXT: "{k}({0})",
}
_ITEM = re.compile(r"\{0\}\['(\w+)'\]")


class _Writer:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.written: set[Check] = set()
        self.uses = collections.Counter(parent for path in guards.paths for parent in path.parents)
        self.uses.update(
            tensor.path for tensor in guards.tensors for _ in range(1 + bool(tensor.is_argument or tensor.marks))
        )
        self.type_checks: dict[int, Check] = {}
        # For each path: how many layers it leads through, and whether it starts outside the frame's own variables.
        self.distances: list[tuple[int, bool]] = []
        for path in guards.paths:
            start = (0, not path.template.startswith("L["))
            layers, is_outside = max((self.distances[parent] for parent in path.parents), default=start)
            self.distances.append((layers + ("_modules" in path.template), is_outside))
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
            if self.uses[index] < 2:
                return f"({fetch})"
            self.names[index] = f"v{index}"
            self.lines.append(f"v{index} = {fetch}")
            # The type is checked before anything is fetched from a value, as in Dynamo.
            if index in self.type_checks:
                self.check(self.type_checks[index])
        return self.names[index]

    def check(self, check: Check) -> None:
        if check in self.written:
            return
        self.written.add(check)
        if check.test == "{0} == False" and self.guards.paths[check.paths[0]].template.endswith(" in {0}"):
            self.lines.append(f"if {self.value(check.paths[0])}: return False")
        else:
            self.require(self.test(check).format(*map(self.value, check.paths)))

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def listed(self, paths: Iterable[int]) -> str:
        return f"({''.join([f'{self.value(path)}, ' for path in paths])})"

    def empty_tables(self) -> dict[int, dict[str, Check]]:
        """Returns the checks that an item of a dict is empty, by the dict's path and the key. Most are on hooks."""
        paths, found = self.guards.paths, collections.defaultdict[int, dict[str, Check]](dict)
        for check in self.guards.checks:
            if check.test == "{0} == 0" and (length := paths[check.paths[0]]).template == "len({0})":
                item = paths[length.parents[0]]
                if key := _ITEM.fullmatch(item.template):
                    found[item.parents[0]][key[1]] = check
        return {owner: checks for owner, checks in found.items() if len(checks) > 1}

    def write(self) -> str:
        guards, tensors = self.guards, self.guards.tensors
        arguments = [tensor for tensor in tensors if tensor.is_argument]
        has_state = len(arguments) < len(tensors)
        # What is nearest to the arguments comes first: it is what tells one variant of a frame from another.
        if arguments:
            self.require(f"arguments_fit{self.listed(tensor.path for tensor in arguments)}")
        for check in guards.shapes:
            self.check(check)
        alike = collections.defaultdict(list)
        for owner, checks in self.empty_tables().items():
            alike[tuple(sorted(checks))].append(owner)
            self.written.update(checks.values())
        for check in sorted(guards.checks, key=lambda check: max(map(self.distances.__getitem__, check.paths))):
            self.check(check)
        for keys, owners in alike.items():
            has_any = " or ".join(f"len(owner[{key!r}])" for key in keys)
            self.lines += [f"for owner in {self.listed(owners)}:", f"    if {has_any}: return False"]
        self.lines.append(f"tensors = {self.listed(tensor.path for tensor in tensors)}")
        if has_state:
            self.require("tensors_fit(*tensors)")
        marked = [f"marks_within({self.value(each.path)}, {each.marks!r})" for each in tensors if each.marks]
        unmarked = self.listed(each.path for each in tensors if not each.marks) if marked else "tensors"
        self.require(" and ".join([f"all_unmarked({unmarked})", *marked]))
        body = "\n        ".join(self.lines)
        return (
            f"def check(L):\n    try:\n        {body}\n    except Exception:\n        return False\n    return True\n"
        )


def compile_checks(guards: Guards) -> bytes:
    module = compile(_Writer(guards).write(), "<preheat guards>", "exec")
    return marshal.dumps(next(constant for constant in module.co_consts if hasattr(constant, "co_code")))
