"""Finds what the code that is handed over can read, beyond the objects that hold it.

Of a module's globals, only those travel that some code names. A library's objects are not copied, since the new process
has its own. Its named globals and attributes are still set as they are here, for the sake of what has been put in its
tables, or replaced in it, since it was imported.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from preheat.replay.identity.fingerprint import (
    IMMUTABLE_TYPE,
    cells,
    is_torch_name,
    literal,
    nested_code,
    wrapped_functions,
)
from preheat.replay.identity.origins import home_of
from preheat.runtime.background.handover import rebuild
from preheat.runtime.background.handover.modules import Modules, holds_weights, is_fixed
from preheat.runtime.background.handover.rebuild import Call

# A larger container is the program's data. No entry could account for it.
MOST_ITEMS = 100_000
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_COMPUTES_NAMES = frozenset({"getattr", "hasattr", "vars", "dir", "globals"})
_DESCRIPTORS = (staticmethod, classmethod, property)


@functools.cache
def _naming_steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]


class Reach:
    """What one hand-over has met so far."""

    def __init__(self, steps: list[Any]) -> None:
        self.modules = Modules()
        # What is to be written. It grows as that is done.
        self.steps = steps
        # By an object's id: what is written in its place, which is mostly how the new process finds its own copy.
        self.substitutes: dict[int, Any] = {}
        # The names in the code, and every string, since getattr() may be given one.
        self.names: set[str] = set()
        self.packages: set[str] = set()
        # By id: the modules and libraries' objects that were met. Any code may read their attributes.
        self.holders: dict[int, Any] = {}
        # Whether the program's code may read a global of its modules by a name that it computes.
        self._computes_names = False
        self._carried: set[tuple[int, str]] = set()
        for name, module in (self.modules.own | self.modules.libraries).items():
            self.substitutes.setdefault(id(module), Call(rebuild.module, name))
            self.substitutes.setdefault(id(vars(module)), Call(vars, self.substitutes[id(module)]))
        for name, module in self.modules.libraries.items():
            self._note_members(self.substitutes[id(module)], vars(module), name)

    def libraries(self) -> list[str]:
        return self.modules.within({name for name in self.packages if not is_fixed(name)})

    def _note_members(self, holder: Any, members: Mapping[str, Any], home: str) -> None:
        """Notes the way to each member, for the new process to take in its own copy of the holder."""
        for name, value in list(members.items()):
            kind = type(value)
            if kind is tuple or literal(value) is not None or issubclass(kind, torch.Tensor):
                continue
            # A definition's own name is the surest way to it.
            is_defined_here = kind in (type, types.FunctionType) and (value.__module__, value.__name__) == (home, name)
            if (is_defined_here or id(value) not in self.substitutes) and not self._is_added(value, home):
                self.substitutes[id(value)] = Call(rebuild.member, holder, name, kind.__name__)

    def _is_added(self, value: Any, holder_home: str) -> bool:
        """Returns True for what the program has put in a library, or anyone else in torch or Python."""
        if issubclass(type(value), torch.nn.Module) and holds_weights([value]):
            return True
        if type(value) in _DESCRIPTORS:
            return any(self._is_added(each, holder_home) for each in wrapped_functions(value) or ())
        home = home_of(value)
        is_patch = type(value) is types.FunctionType and is_fixed(holder_home) and not is_fixed(home)
        return is_patch or home in self.modules.own

    def _is_of_another_library(self, value: Any, holder_home: str) -> bool:
        home = home_of(value)
        is_apart = home.partition(".")[0] != holder_home.partition(".")[0]
        return is_apart and home in self.modules.libraries and not is_fixed(home)

    def follow_code(self, function: types.FunctionType) -> None:
        """Adds the globals that a function names, and the modules that it imports."""
        scope, home = function.__globals__, home_of(function)
        is_own = home not in self.modules.libraries
        self.substitutes.setdefault(id(scope), {key: scope[key] for key in ("__name__", "__file__") if key in scope})
        for code in nested_code(function.__code__):
            self.names.update(code.co_names)
            self._computes_names |= is_own and not _COMPUTES_NAMES.isdisjoint(code.co_names)
            if "globals" in code.co_names and (module := self.modules.own.get(home)):
                self.holders[id(module)] = module
            for step in _naming_steps(code):
                if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
                    self._carry(scope, scope, step.argval, home)
                elif step.opname == "IMPORT_NAME" and is_own:
                    names = (step.argval, f"{scope.get('__package__')}.{step.argval}".rstrip("."))
                    self.steps.extend(sys.modules[name] for name in names if name in sys.modules)
        if is_own:
            self._carry(scope, scope, "__builtins__", home)

    def follow_reference(self, value: Any) -> None:
        """Goes on into an object that the new process has too."""
        kind, home = type(value), home_of(value)
        if kind is types.FunctionType:
            self.substitutes.setdefault(id(value.__code__), Call(rebuild.member, value, "__code__", "code"))
            for index, cell in enumerate(value.__closure__ or ()):
                self.substitutes.setdefault(id(cell), Call(rebuild.cell_of, value, index))
                with contextlib.suppress(ValueError):
                    self._note_members(cell, {"cell_contents": cell.cell_contents}, "")
            self.steps.extend(each for each in cells(value).values() if issubclass(type(each), _DEFINITIONS))
            if not is_fixed(home):
                self.follow_code(value)
            elif disabled := vars(value).get("__dynamo_disable"):
                # torch notes this at a function's first call, and the fingerprint of its class shows it.
                self.steps.append(Call(rebuild.override, value, "__dynamo_disable", disabled))
        elif kind in _DESCRIPTORS:
            fields = ("fget", "fset", "fdel") if kind is property else ("__func__",)
            self._note_members(value, parts := {name: getattr(value, name) for name in fields}, "")
            self.steps.extend(parts.values())
        elif issubclass(kind, type):
            if not value.__flags__ & IMMUTABLE_TYPE:
                self.holders[id(value)] = value
                self._note_members(value, vars(value), home)
                self.steps.append(value.__mro__)
        elif issubclass(kind, types.ModuleType) or (not is_fixed(home) and hasattr(value, "__dict__")):
            self.holders[id(value)] = value
            self.substitutes.setdefault(id(kind), Call(type, value))
            self.steps.append(kind)

    def carry_attributes(self) -> None:
        """Adds each holder's attributes that may be read, going by the code that was met so far."""
        for holder in list(self.holders.values()):
            home, is_class = home_of(holder), isinstance(holder, type)
            bases = [it for it in holder.__mro__ if is_fixed(home_of(it))] if is_class else []
            for name in list(vars(holder)):
                # Python and torch call these, and their own code is not read.
                is_called = is_class and (name.startswith("__") or any(name in vars(base) for base in bases))
                is_computed = self._computes_names and home in self.modules.own and not name.startswith("__")
                if name in self.names or name == "__getattr__" or is_called or is_computed or is_torch_name(home):
                    self._carry(holder, vars(holder), name, home)

    def _carry(self, holder: Any, scope: Mapping[str, Any], name: str, home: str) -> None:
        if (id(holder), name) in self._carried or name not in scope:
            return
        self._carried.add((id(holder), name))
        kind = type(value := scope[name])
        # A resume function knows modules by Dynamo's names for them.
        if home not in self.modules.libraries or name.startswith("__import_"):
            self.steps.append(Call(rebuild.assign, holder, name, value))
        elif is_fixed(home):
            if kind in (types.FunctionType, *_DESCRIPTORS) and self._is_added(value, home):
                self.steps.append(Call(rebuild.override, holder, name, value))
            elif kind is types.FunctionType and isinstance(holder, type) and value.__closure__:
                self.steps.append(value)
        elif kind is not types.FunctionType and self._is_of_another_library(value, home):
            return  # Following all that a library imports would end in its HTTP client.
        elif issubclass(kind, _DEFINITIONS + _DESCRIPTORS) or not name.startswith("__"):
            self.steps.append(Call(rebuild.override, holder, name, value))
            if (items := rebuild.items_of(value)) is not None and len(items) <= MOST_ITEMS:
                self.steps.append(Call(rebuild.refill, value, items))
