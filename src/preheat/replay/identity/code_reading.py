"""Reads what a code object loads, imports and assigns. Code cannot change, so each is read once in a process."""

from __future__ import annotations

import dis
import itertools
import re
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preheat import lazy

_READS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FIELD = re.compile(r"\{\w*([.\[][^{}]*)")


class ImportStatement(NamedTuple):
    # With a leading dot for each level, if it is relative.
    name: str
    binds_module: bool


@dataclass
class Reading:
    # The names of globals and the import statements, in the order of the code.
    outside: list[str | ImportStatement] = field(default_factory=list)
    # The code's strings, and the attributes that any of them reads if it is used as a format.
    texts: list[str] = field(default_factory=list)
    # The names that are loaded for anything but the right side of ``in``.
    handled: set[str] = field(default_factory=set)
    # The same for constant sets, by their offsets.
    handled_sets: dict[int, frozenset[Any]] = field(default_factory=dict)
    # The names that are loaded for anything but reading an ordinary attribute.
    used_as_values: set[str] = field(default_factory=set)
    compares_identity: bool = False


@lazy.per_object
def read(code: types.CodeType) -> Reading:
    texts = [text for text in _flat(code.co_consts) if isinstance(text, str)]
    fields = [name for text in texts for each in _FIELD.findall(text) for name in re.findall(r"\w+", each)]
    found, constants = Reading(texts=texts + fields), []
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        name, subject, is_handled = step.opname, step.argval, following.opname != "CONTAINS_OP"
        found.compares_identity |= following.opname == "IS_OP" and name != "LOAD_CONST"
        if isinstance(subject, str) and name.startswith(("LOAD_", "IMPORT_FROM")):
            if following.opname not in _READS_AN_ATTRIBUTE or following.argval.startswith("__"):
                found.used_as_values.add(subject)
            if is_handled and name != "IMPORT_FROM":
                found.handled.add(subject)
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(subject)
            if is_handled and type(subject) is frozenset:
                found.handled_sets[step.offset] = subject
        elif name == "IMPORT_NAME":
            found.outside.append(ImportStatement("." * constants[-2] + subject, constants[-1] is None))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            found.outside.append(subject)
    return found


@lazy.per_object
def assigned_cells(code: types.CodeType) -> frozenset[str]:
    # Each instruction has two bytes. Looking at those first spares most code the decoding.
    if dis.opmap["STORE_DEREF"] not in code.co_code[::2]:
        return frozenset()
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF")


def _flat(constants: Any) -> list[Any]:
    return [leaf for it in constants for leaf in (_flat(it) if type(it) in (tuple, frozenset) else [it])]
