"""Writes the facts about dicts' keys and sets' order, as far as the trace used them."""

from __future__ import annotations

import collections
import enum
import os
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from preheat.compat import dynamo
from preheat.entry.guards import Probe
from preheat.errors import NotReplayable
from preheat.record.account.census import NOT_CONSTANT, Census
from preheat.record.account.containers import DictUse
from preheat.record.guards.paths import as_source, escaped
from preheat.record.guards.translator import Translator
from preheat.replay.guards import helpers
from preheat.replay.identity.fingerprint import literal

# A set of strings comes in another order in each process. One entry for each order is bearable up to this size.
_MOST_MEMBERS_IN_ANY_ORDER = 3
_ADVICE = "; iterate over sorted(...) instead, or set PYTHONHASHSEED"


def write(guards: Translator, census: Census, module_tables: Collection[int]) -> None:
    for seen in census.objects.values():
        if isinstance(seen.value, types.MappingProxyType):
            for each in seen.paths:
                guards.fact(each, Probe.ORDER)
    guarded = guards.guarded_values()
    for use in census.sightings.containers.dicts.values():
        path = census.path_of_source(use.tracker.source) if use.is_opened or use.keys else None
        if path is not None and id(guards.values[path]) not in module_tables:
            _dict(guards, census, use, path, guarded)
    _sets(guards, census)


def _dict(guards: Translator, census: Census, use: DictUse, path: int, guarded: Collection[int]) -> None:
    mapping = guards.values[path]
    if not isinstance(mapping, dict | types.MappingProxyType):
        raise NotReplayable(f"it read {guards.table.name(path)} as a dict, which does not give one again")
    keys = {id(key): key for key in map(census.real, use.keys)}.values()
    lookups = [] if use.is_opened or not isinstance(mapping, dict) else [_lookup(census, path, key) for key in keys]
    # A key that was made from an address is another key in the next process.
    addresses = census.sightings.addresses
    by_address = bool(addresses.taken) and not addresses.taken.isdisjoint(it for it in _leaves(keys) if type(it) is int)
    addresses.check(_leaves(mapping) if addresses.taken else (), ())
    if not lookups or None in lookups or by_address:
        guards.fact(path, Probe.ORDER)
        return
    for lookup in lookups:
        if lookup is not None and lookup not in guarded:
            guards.fact(lookup, Probe.ANSWER)


def _lookup(census: Census, path: int, key: Any) -> int | None:
    """Returns a path that asks the dict for the key again, or None if the key cannot be written down."""
    mapping = census.table.values[path]
    if isinstance(mapping, collections.OrderedDict) and not helpers.in_insertion_order(mapping):
        return None
    is_plain = type(mapping) in (dict, collections.OrderedDict, collections.defaultdict)
    by_key = (is_plain and all(map(literal, mapping))) or mapping is torch.utils._pytree.SUPPORTED_NODES
    template = "KEY in {0}" if by_key else "place_of({0}, KEY)"
    try:
        return census.table.add(template.replace("KEY", escaped(as_source(key))), path)
    except NotReplayable:
        key_path = None if key is NOT_CONSTANT or literal(key) else census.path_of(key)
        return None if key_path is None else census.table.add(template.replace("KEY", "{1}"), path, key_path)


def _identities(members: Iterable[Any]) -> set[object]:
    return {literal(each) or id(each) for each in members}


def _leaves(members: Iterable[Any]) -> list[Any]:
    return [leaf for it in members for leaf in (_leaves(it) if type(it) in (tuple, frozenset) else [it])]


def _is_seed_fixed() -> bool:
    return os.environ.get("PYTHONHASHSEED", "random") not in ("", "random") and not sys.flags.ignore_environment


def _sets(guards: Translator, census: Census) -> None:
    """A set that the trace builds keeps the order of its making, unless that order came from a real set."""
    uses = census.sightings.containers

    def members(tracker: Any) -> list[Any]:
        keys = (*vars(tracker)["original_items"], *vars(tracker)["items"])
        return [census.real(key.vt if type(key) is dynamo.KeyTracker else key) for key in keys]

    real: list[tuple[Any, Collection[int]]]
    real = [(it.value, it.paths) for it in census.objects.values() if isinstance(it.value, set | frozenset)]
    real += [(members(tracker), {}) for tracker in uses.rehashed.values()]
    iterated = [_identities(members(tracker)) for tracker in uses.sets_in_order.values()]
    handed_on = [_identities(members(tracker)) for tracker in list(uses.handed_on.values())]
    for held, paths in real:
        # Numbers come in the same order in every process, so a new set of them has one that can be relied on.
        is_of_numbers = bool(paths) and all(isinstance(each, int | float | complex) for each in _leaves(held))
        if any(len(_identities(held) & each) > 1 for each in iterated + handed_on * is_of_numbers):
            _order_of(guards, list(held), paths)


def _order_of(guards: Translator, members: list[Any], paths: Collection[int]) -> None:
    leaves = [each for each in _leaves(members) if not isinstance(each, int | float | complex)]
    is_text = [isinstance(each, str | bytes | enum.Enum) for each in leaves]
    if any(is_text) and not _is_seed_fixed() and (not paths or len(members) > _MOST_MEMBERS_IN_ANY_ORDER):
        raise NotReplayable(f"it iterates over a set of strings, whose order differs in each process{_ADVICE}")
    if not paths and not all(is_text):
        raise NotReplayable("it iterates over a set of objects, whose order depends on their addresses")
    for path in paths:
        guards.fact(path, Probe.ORDER)
    if leaves and not paths:
        guards.fact(guards.table.add("hash('preheat')"), Probe.ANSWER)
