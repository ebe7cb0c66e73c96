"""Writes an entry's per-call checks as one Python function.

torch's C++ guard tree cannot be built without importing Dynamo. Straight-line Python that fetches each path once
comes close to it. The function's globals are the helpers, ``G``, ``B``, one ``k<n>`` per pin, and two tensor checks.
"""

from __future__ import annotations

import collections
import marshal

from preheat.entry.guards import Check, Guards, Hold

_PIN_TESTS = {
    Hold.VALUE: "{0} is {k} or same({0}, {k})",
    Hold.IDENTITY: "{0} is {k}",
    Hold.WEAK: "{0} is {k}() is not None",
    Hold.VERSION: "dict_version({0}) == {k}",
    Hold.CONTEXT: "{k}({0})",
}


class _Writer:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.written: set[Check] = set()
        self.uses = collections.Counter(parent for path in guards.paths for parent in path.parents)
        self.uses.update(tensor.path for tensor in guards.tensors for _ in range(2))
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
            if self.uses[index] < 2:
                return f"({fetch})"
            self.names[index] = f"v{index}"
            self.lines.append(f"v{index} = {fetch}")
            # The type is checked before anything is fetched from a value, as in Dynamo.
            if index in self.type_checks:
                self.check(self.type_checks[index])
        return self.names[index]

    def check(self, check: Check) -> None:
        if check not in self.written:
            self.written.add(check)
            self.require(self.test(check).format(*map(self.value, check.paths)))

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def write(self) -> str:
        tensors = self.guards.tensors
        arguments = [tensor for tensor in tensors if tensor.is_argument]
        # Arguments and their sizes come first: they are what tells one variant of a frame from another.
        if 0 < len(arguments) < len(tensors):
            self.require(f"arguments_fit({', '.join([self.value(tensor.path) for tensor in arguments])})")
            for check in self.guards.shapes:
                self.check(check)
        if tensors:
            self.require(f"tensors_fit({', '.join([self.value(tensor.path) for tensor in tensors])})")
        for check in (*self.guards.shapes, *self.guards.checks):
            self.check(check)
        for tensor in tensors:
            name = self.value(tensor.path)
            self.require(f"unmarked({name}.__dict__) or marks_within({name}, {tensor.marks!r})")
        body = "\n        ".join(self.lines or ["pass"])
        return (
            f"def check(L):\n    try:\n        {body}\n    except Exception:\n        return False\n    return True\n"
        )


def compile_checks(guards: Guards) -> bytes:
    module = compile(_Writer(guards).write(), "<preheat guards>", "exec")
    return marshal.dumps(next(constant for constant in module.co_consts if hasattr(constant, "co_code")))
