"""Runs one version of a program, and puts all that can be seen of the run into text."""

import collections
import contextlib
import enum
import linecache
import re
import sys
import types
from dataclasses import dataclass

import torch
from torch._dynamo import symbolic_convert

from hunt.catalogue import PRELUDE

_PRELUDE = compile(PRELUDE, "prelude.py", "exec")
_DEEPEST = 8
_SHOWN_BY_REPR = ("builtins", "numpy", "torch", "typing", "types", "fractions", "decimal", "itertools", "inspect")


@dataclass(frozen=True)
class Answer:
    # The result, and each global that the run changed.
    facts: dict[str, str]
    error: Exception | None = None

    def differences(self, other):
        names = self.facts | other.facts
        return [name for name in names if self.facts.get(name) != other.facts.get(name)]


class _Describer:
    """Gives types, values and order. An object that was met before is given by the place where it was met."""

    def __init__(self, module):
        self.module = module
        self.places = {}

    def globals_of(self, module, given):
        own = {name: it for name, it in vars(module).items() if name not in given and not name.startswith("_")}
        return {name: self.describe(it, name) for name, it in own.items()}

    def describe(self, it, place, depth=0):
        kind = type(it)
        if kind in (int, float, complex, bool, str, bytes, type(None)):
            return _without_addresses(repr(it))
        if id(it) in self.places:
            return f"<{self.places[id(it)][0]}>"
        if depth > _DEEPEST:
            return "..."
        if not issubclass(kind, tuple | frozenset | range | slice | types.MethodType | types.BuiltinMethodType):
            # The object is kept, so that no other can come by its id.
            self.places[id(it)] = place, it
        contents = self.contents(it, kind)
        if isinstance(contents, str):
            return _without_addresses(contents)
        shown = (
            f"{label}{self.describe(item, f'{place}.{number}', depth + 1)}"
            for number, (label, item) in enumerate(contents)
        )
        return f"{kind.__name__}({', '.join(shown)})"

    def contents(self, it, kind):
        if issubclass(kind, torch.Tensor):
            values = "" if it.is_meta else it.flatten().tolist()
            return f"{kind.__name__}({values}, {list(it.shape)}, {it.dtype}, {it.requires_grad})"
        if issubclass(kind, dict):
            pairs = collections.OrderedDict.items(it) if issubclass(kind, collections.OrderedDict) else dict.items(it)
            # Keys that are addresses differ from one import to the next.
            return [("", ("id" if type(key) is int and 2**32 < key < 2**64 else key, item)) for key, item in pairs]
        for base in (list, tuple, set, frozenset, collections.deque, bytearray):
            if issubclass(kind, base):
                return [("", item) for item in base.__iter__(it)]
        if issubclass(kind, types.FunctionType):
            cells = it.__closure__ if it.__module__ == self.module and it.__closure__ else ()
            return [("", it.__name__), *(("", cell.cell_contents) for cell in cells)]
        if issubclass(kind, type | types.ModuleType):
            is_ours = getattr(it, "__module__", it.__name__).startswith(self.module)
            return [("", it.__name__), *(_attributes(it) if is_ours else ())]
        if kind.__module__.startswith((self.module, "argparse", "torch.nn")) or kind is types.SimpleNamespace:
            return [("", it._name_)] if issubclass(kind, enum.Enum) else _attributes(it)
        return repr(it) if kind.__module__.partition(".")[0] in _SHOWN_BY_REPR else kind.__name__


def _without_addresses(text):
    return re.sub(r"0x[0-9a-f]+", "0x", text)


def _attributes(owner):
    """Names with a leading underscore are left out, since Dynamo puts its own marks there."""
    table = getattr(owner, "__dict__", None) or {name: getattr(owner, name, None) for name in dir(owner)}
    return [(f"{name}=", item) for name, item in table.items() if not name.startswith("_")]


@contextlib.contextmanager
def _imported(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    file = module.__file__ = f"{name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(_PRELUDE, vars(module))
    given = set(vars(module))
    try:
        with module.UNDO:
            exec(compile(source, file, "exec"), vars(module))
            yield module, given
    finally:
        del sys.modules[name], linecache.cache[file]
        # Dynamo would take the next module of this name for this one.
        symbolic_convert._import_module.cache_clear()


def answer_of(program, version, compiler, runs=1):
    """Imports the program anew, so that no run sees the side effects of another."""
    try:
        with _imported(program.module, program.source(version)) as (module, given):
            before = _Describer(program.module).globals_of(module, given)
            *_, result = (module.run(compiler) for _ in range(runs))
            describer = _Describer(program.module)
            after = describer.globals_of(module, given)
            # Dynamo adds globals of its own, such as one for each result of a constant function.
            named = set(re.findall(r"\w+", program.source(version)))
            effects = {name: text for name, text in after.items() if text != before.get(name) and name in named}
            return Answer({"result": describer.describe(result, "result")} | ({} if program.is_untraced else effects))
    except Exception as error:
        return Answer({"result": f"raises {type(error).__name__}"}, error)
