"""Says how a frame differs from a stored entry, in the user's terms."""

from __future__ import annotations

import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from preheat import wording
from preheat.compat.evaluator import Frame
from preheat.counters import Reason
from preheat.entry.guards import Check, Fact, Guards, Hold, Parts, Probe
from preheat.errors import NotReplayable
from preheat.replay.guards.bind import CONTEXT, fact_fingerprint, pin_fingerprint, tensor_differences
from preheat.replay.guards.paths import Unreachable, Values, expression, imported_by, spelled
from preheat.replay.identity.fingerprint import Fingerprinter, name_of
from preheat.replay.identity.outline import MODULE_TABLES, ORDER, Outliner

_FUNCTION_PARTS = {"code": "{} was edited", "defaults": "the defaults of {} were edited"}


class Difference(NamedTuple):
    reason: Reason
    text: str


def place(code: types.CodeType) -> str:
    """Returns the code's file and line, without the folders that belong to this machine."""
    file = wording.short_path(code.co_filename)
    return f"{os.path.basename(file) if os.path.isabs(file) else file}:{code.co_firstlineno}"


def _names_changed(subject: str, before: list[str], now: list[str]) -> str:
    changes = [f"{subject}.{name} was added" for name in now if name not in before]
    changes += [f"{subject}.{name} was removed" for name in before if name not in now]
    return ", ".join(changes[:3]) or f"the layers or weights of {subject} are in another order"


def _names_a_value(label: str) -> bool:
    """Returns False for the label of a fingerprint that stands for one aspect of an object."""
    return label != ORDER and not label.startswith("what ")


class Comparison:
    """Compares stored fingerprints with live ones, down to the parts that differ."""

    def __init__(self, stored: Mapping[str, Parts], fingerprints: Fingerprinter) -> None:
        self.stored = stored
        self.fingerprints = fingerprints

    def of(self, subject: str, before: str | None, now: str | None, reason: Reason) -> Iterator[Difference]:
        if before == now:
            return
        old, new = self.stored.get(before or ""), self.fingerprints.parts.get(now or "")
        if old is not None and new is not None and old.label == new.label:
            yield from self._inside(subject, old, new, self.fingerprints.objects[now or ""], reason)
            return
        if new is None and before and isinstance(live := self.fingerprints.objects.get(now or ""), types.FunctionType):
            same_name = subject.rpartition(".")[2] in (live.__name__, live.__code__.co_name) or subject.endswith(")")
            change = f"{name_of(live)} was edited" if same_name else f"{subject} was edited or replaced"
            yield Difference(Reason.CODE, f"{change} ({place(live.__code__)})")
            return
        was, is_now = (old.label if old else before or "unset"), (new.label if new else now or "unset")
        if is_now.startswith("what the replaced ") and not before:
            yield Difference(reason, f"{subject} has been replaced")
        elif was.startswith("what the replaced ") and not now:
            yield Difference(reason, f"{subject} is no longer replaced")
        elif "#" not in was + is_now and _names_a_value(was) and _names_a_value(is_now):
            yield Difference(reason, f"{subject} is {is_now} (stored: {was})")
        else:
            yield Difference(reason, f"{subject} {'was removed' if not now else 'has changed' if before else 'is new'}")

    def _inside(self, subject: str, old: Parts, new: Parts, live: Any, reason: Reason) -> Iterator[Difference]:
        code = live.__code__ if isinstance(live, types.FunctionType) else live
        changed = [name for name in {**new.parts, **old.parts} if old.parts.get(name) != new.parts.get(name)]
        for name in changed:
            before, now = old.parts.get(name), new.parts.get(name)
            if new.label == CONTEXT:
                if name != CONTEXT or len(changed) == 1:
                    yield from self.of(f"{name} of {subject}", before, now, reason)
            elif isinstance(code, types.CodeType) and name in _FUNCTION_PARTS:
                named = new.label if code is not live else self._function_name(code) or new.label
                yield Difference(Reason.CODE, f"{_FUNCTION_PARTS[name].format(named)} ({place(code)})")
            elif new.label.startswith("class "):
                member = f"{new.label.removeprefix('class ')}.{name}"
                if before is None or now is None:
                    yield Difference(Reason.CODE, f"{member} was {'added' if now else 'removed'}")
                else:
                    yield from self.of(member, before, now, Reason.CODE)
            elif new.label.startswith("what "):
                yield from self.of(f"{name} (part of {new.label})", before, now, Reason.CODE)
            elif new.label.startswith("the operator "):
                yield from self.of(f"the {name} of {new.label}", before, now, Reason.CODE)
            elif new.label == ORDER:
                if name == "members" or old.parts["members"] == new.parts["members"]:
                    change = "has other keys or members" if name == "members" else "is in another order"
                    yield Difference(reason, f"{subject} {change}")
            elif name in ("attributes", *MODULE_TABLES) and new.label.startswith("a "):
                yield Difference(reason, _names_changed(subject, (before or "").split(), (now or "").split()))
            elif name == "hooks":
                yield Difference(reason, f"the hooks of {subject} have changed, or are in another order")
            elif isinstance(live, type):
                if name == "bases":
                    yield Difference(Reason.CODE, f"the base classes of {new.label} have changed")
                elif before and now:
                    yield from self.of(name, before, now, Reason.CODE)
            else:
                yield from self.of(f"{subject} ({name})", before, now, reason)

    def _function_name(self, code: types.CodeType) -> str:
        owners = (it for it in self.fingerprints.objects.values() if isinstance(it, types.FunctionType))
        return next((name_of(it) for it in owners if it.__code__ is code), "")


class _Explainer:
    def __init__(self, guards: Guards, frame: Frame, comparison: Comparison) -> None:
        self.guards = guards
        self.values = Values(guards.paths, frame)
        self.comparison = comparison
        self.fingerprints = comparison.fingerprints
        self.outliner = Outliner(self.fingerprints, guards.names)
        self.observed = [it for it in guards.facts if guards.paths[it.path].template.startswith("observed(")]
        self._firsts: dict[int, int] = {}
        self.compared: set[tuple[str, str]] = set()

    def name(self, path: int) -> str:
        text = expression(self.guards.paths, path)
        return spelled(re.sub(r"^type\((.*)\)$", r"the type of \1", text))

    def reason(self, path: int) -> Reason:
        text = expression(self.guards.paths, path)
        is_argument = "L[" in text and "['_modules']" not in text and ".__dict__" not in text
        return Reason.INPUT if is_argument else Reason.VALUE

    def tensor(self, index: int) -> Iterator[Difference]:
        check = self.guards.tensors[index]
        for what, now, before in tensor_differences(check, self.values[check.path]):
            name = f"{'argument ' * check.is_argument}{self.name(check.path)}"
            reason = Reason.INPUT if check.is_argument else Reason.VALUE
            same_rank = now.count(",") == before.count(",")
            reason = Reason.SHAPE if what in ("size", "strides") and same_rank and check.is_argument else reason
            yield Difference(reason, f"{name} has {what} {now} (stored: {before})".replace("torch.", ""))

    def shape(self, index: int) -> Iterator[Difference]:
        check = self.guards.shapes[index]
        if not self.values.passes(check):
            now = ", ".join(f"{self.name(path)} is {self.values[path]}" for path in check.paths)
            yield Difference(Reason.SHAPE, f"{now} (stored for: {self.test(check)})")

    def test(self, check: Check) -> str:
        return check.test.format(*map(self.name, check.paths))

    def check(self, index: int) -> Iterator[Difference]:
        check = self.guards.checks[index]
        path = check.paths[0]
        value = self.values[path]
        if check.pin >= 0:
            pin = self.guards.pins[check.pin]
            now = pin_fingerprint(self.fingerprints, pin.hold, value)
            if now == pin.fingerprint or (now in self.fingerprints.parts and (pin.fingerprint, now) in self.compared):
                return
            self.compared.add((pin.fingerprint, now))
            reason = self.reason(path)
            if pin.hold is Hold.VALUE and type(value) in (int, float) and reason is Reason.INPUT:
                reason = Reason.SHAPE  # Dynamo makes a number dynamic once it has varied, like a size.
            yield from self.comparison.of(self.name(path).removesuffix(".__code__"), pin.fingerprint, now, reason)
        elif self.values.passes(check):
            return
        elif check.test.startswith("apart("):
            yield Difference(Reason.INPUT, "a tensor that the graph changes shares memory with another input")
        elif check.expected:
            shown = repr(value) if value is None or type(value) in (bool, int, tuple) else f"a {type(value).__name__}"
            hooks = re.fullmatch(r"len\((.*)\._(\w*hook)s\)", self.name(path))
            text = (
                f"{hooks[1]} has {shown} {hooks[2].replace('_', ' ')}(s)" if hooks else f"{self.name(path)} is {shown}"
            )
            yield Difference(self.reason(path), f"{text} (stored: {check.expected})")
        else:
            yield Difference(self.reason(path), f"it no longer holds that {self.test(check)}")

    def fact(self, index: int) -> Iterator[Difference]:
        if (fact := self.guards.facts[index]) not in self.observed:
            yield from self._fact(fact)

    def observed_code(self, index: int) -> Iterator[Difference]:
        return self._fact(self.observed[index])

    def _fact(self, fact: Fact) -> Iterator[Difference]:
        now = fact_fingerprint(self.outliner, fact.probe, self.values[fact.path])
        if now == fact.fingerprint:
            return
        if fact.probe is Probe.VALUES:
            yield Difference(Reason.VALUE, f"the frozen weight {self.name(fact.path)} has other values")
            return
        is_code = fact.probe in (Probe.FUNCTION, Probe.OPAQUE, Probe.OPERATOR, Probe.CLASS)
        reason = Reason.CODE if is_code else Reason.VALUE if fact.probe is Probe.RESULT else self.reason(fact.path)
        yield from self.comparison.of(self.name(fact.path), fact.fingerprint, now, reason)

    def unreachable(self, error: Unreachable) -> Iterator[Difference]:
        path = self.guards.paths[error.path]
        if error.found:
            yield Difference(
                self.reason(error.path), f"{self.name(error.path)} is a {error.found} (stored: {path.kind})"
            )
        elif imported_by(path) not in (*self.guards.imports, *(it.module for it in self.guards.import_statements)):
            yield Difference(self.reason(error.path), f"{self.name(error.path)} is missing")

    def statement(self, index: int) -> Iterator[Difference]:
        if (name := self.guards.import_statements[index].module) not in sys.modules:
            yield Difference(Reason.CODE, f"the module {name} can no longer be imported")

    def identity(self, index: int) -> Iterator[Difference]:
        path, first = self.guards.sharing[index]
        now = self._firsts.setdefault(id(self.values[path]), path)
        if now != first:
            is_now, other = ("is no longer", first) if first != path else ("is now", now)
            yield Difference(self.reason(path), f"{self.name(path)} {is_now} the same object as {self.name(other)}")

    def everything(self) -> Iterator[Difference]:
        guards = self.guards
        sizes_differ = False
        steps = ((self.tensor, guards.tensors), (self.shape, guards.shapes), (self.fact, guards.facts))
        is_explained = False
        observed = (self.observed_code, self.observed)
        last = (observed, (self.statement, guards.import_statements), (self.identity, guards.sharing))
        for step, items in (*steps, (self.check, guards.checks), *last):
            # These follow from almost any other difference, so they are shown only if there is no other.
            if is_explained and any(items is each for _, each in last):
                return
            for index in range(0 if sizes_differ and items is guards.shapes else len(items)):
                try:
                    for difference in step(index):
                        sizes_differ |= items is guards.tensors
                        is_explained = True
                        yield difference
                except Unreachable as error:
                    is_explained = True
                    yield from self.unreachable(error)
                except NotReplayable as error:
                    yield Difference(Reason.UNSUPPORTED, str(error))


def differences(guards: Guards, frame: Frame, comparison: Comparison) -> list[Difference]:
    with torch._C.DisableTorchFunction():
        found = list(dict.fromkeys(_Explainer(guards, frame, comparison).everything()))
    # A value of another type fails its type's check and blocks the paths below it. Say it once.
    retyped = {f"the type of {text.partition(' is a ')[0]} is " for _, text in found if " is a " in text}
    return [difference for difference in found if not difference.text.startswith(tuple(retyped))]
