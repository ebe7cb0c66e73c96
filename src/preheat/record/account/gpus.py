"""Decides whether an entry that was traced on one GPU holds for another that is equal to it.

It does if the trace cannot tell them apart. That is so when all its tensors are on the current GPU, and each device
that it handled came from one of them, and was only passed on, compared, or asked for its type.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import variables

from preheat.entry.guards import Probe
from preheat.entry.records import Body, ComprehensionGlobal, ResumeGlobal
from preheat.record.account.sightings import Sightings
from preheat.record.guards.paths import PathTable
from preheat.replay import frames
from preheat.replay.identity.fingerprint import Fingerprinter
from preheat.replay.identity.outline import Outliner

_INDEX_IN_TEXT = re.compile(r"cuda:|\bindex=")
_SHOW_NO_INDEX = ("type", "__class__", "__eq__", "__ne__")
# Taken from the class, these read a device without asking it for an attribute.
_SHOW_AN_INDEX = {name: vars(torch.device)[name] for name in ("index", "__reduce__", "__hash__")}


def _has_index(value: Any) -> bool:
    return type(value) is torch.device and value.index is not None


def of_tensors(table: PathTable) -> set[int]:
    """Returns the index of each GPU that holds a tensor which the entry's checks reach."""
    values = (table.values[number] for number in range(len(table.paths)))
    return {each.device.index for each in values if issubclass(type(each), torch.Tensor) and each.is_cuda}


def _stored_texts(body: Body) -> Iterator[str]:
    yield from (path.template for path in body.guards.paths)
    yield from (check.test for check in body.guards.checks)
    functions = (it for it in body.globals.values() if isinstance(it, ResumeGlobal | ComprehensionGlobal))
    for code in (body.code, *(it.code for it in functions)):
        yield from code.constants.values() if code else ()


def _sees_an_index(sightings: Sightings) -> bool:
    from_tensors: set[int] = set()
    # In the order of their making, so a device that the code gave to a new tensor does not count as that tensor's.
    for tracker in sightings.trackers:
        held = vars(tracker)
        if issubclass(type(tracker), variables.TensorVariable):
            from_tensors.add(id(held.get("device")))
        elif "Device" in type(tracker).__name__:
            return True
        for value in frames.leaves(held.get("value")):
            if _has_index(value) and id(value) not in from_tensors:
                return True
            if type(value) is str and _INDEX_IN_TEXT.search(value):
                return True
        if any(each is member for each in held.values() for member in _SHOW_AN_INDEX.values()):
            return True
    for (_, name), tracker in sightings.asked.items():
        owner = vars(tracker.unwrap()).get("value")
        if (_has_index(owner) and name not in _SHOW_NO_INDEX) or (owner is torch.device and name in _SHOW_AN_INDEX):
            return True
    return "get_device" in sightings.tensor_questions


def _compared_texts(table: PathTable, body: Body, fingerprints: Fingerprinter) -> Iterator[str]:
    """Yields the data that Dynamo can have compared a device with for real, such as the values of an enum."""
    yield from (text for each in fingerprints.parts.values() for text in each.parts.values())
    outliner = Outliner(fingerprints)
    for fact in body.guards.facts:
        if fact.probe is Probe.WHOLE and not _is_of_tensor(table, fact.path):
            yield outliner.whole_as_text(table.values[fact.path])


def tie(indices: set[int], sightings: Sightings, table: PathTable, body: Body, fingerprints: Fingerprinter) -> str:
    """Returns why the entry holds only for the GPU that is current now, or "" if it holds for any.

    ``fingerprints`` has described what the entry's guards cover, and nothing else.
    """
    if indices != {torch.cuda.current_device()}:
        return "it uses another GPU than the current one"
    if any(fact.probe in (Probe.OPAQUE, Probe.OPERATOR) for fact in body.guards.facts):
        return "it calls code that Dynamo does not look into"
    is_read = any(
        _has_index(table.values[number]) and not _is_of_tensor(table, number) for number in range(len(table.paths))
    )
    texts = itertools.chain(_stored_texts(body), _compared_texts(table, body, fingerprints))
    if is_read or _sees_an_index(sightings) or any(map(_INDEX_IN_TEXT.search, texts)):
        return "its code names or reads a GPU's index"
    return ""


def _is_of_tensor(table: PathTable, number: int) -> bool:
    path = table.paths[number]
    return path.template == "{0}.device" and issubclass(type(table.values[path.parents[0]]), torch.Tensor)
