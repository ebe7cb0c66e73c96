"""Removes the entries that a user names. Their blobs are left to eviction, which knows what else needs them."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping, Sequence

from preheat import wording
from preheat.entry.records import Entry, Graph
from preheat.errors import StoreError
from preheat.store.base import Store
from preheat.store.cache import Cache
from preheat.store.objects import digest_in

_SHORTEST_ID = 6


def _matching(entries: Mapping[str, Entry], selector: str) -> list[str]:
    def is_named(entry: Entry) -> bool:
        # By its end too, since tables shorten long names. A name may itself hold brackets.
        ends = f".{entry.name}".endswith(f".{selector}")
        return ends or any(fnmatch.fnmatchcase(entry.name, it) for it in (selector, f"*.{selector}"))

    if named := [key for key, entry in entries.items() if is_named(entry)]:
        return named
    keys = [key for key in entries if len(selector) >= _SHORTEST_ID and digest_in(key).startswith(selector.lower())]
    if len({digest_in(key) for key in keys}) > 1:
        raise StoreError(f"the id {selector} fits {len(keys)} entries; give more of it")
    return keys


def chosen(entries: Mapping[str, Entry], selectors: Sequence[str]) -> dict[str, Entry]:
    """Returns the entries that these ids, names and patterns select. Raises if one of them selects nothing."""
    found: dict[str, Entry] = {}
    for selector in selectors:
        if not (keys := _matching(entries, selector.strip())):
            problem = f"no entry has the id or name {wording.printable(selector, keep='')}, so nothing was removed"
            raise StoreError(f"{problem}; `preheat ls --all` lists them")
        found |= {key: entries[key] for key in keys}
    return found


def remove(store: Store, entries: Mapping[str, Entry], keys: Collection[str]) -> None:
    """Removes some of a store's entries, and the graphs that no other entry runs, so that they are compiled anew."""
    programs = {entry.program for key, entry in entries.items() if key in keys}
    programs -= {entry.program for key, entry in entries.items() if key not in keys}
    graphs = [key for key, graph in Cache(store).every(Graph) if graph.program in programs]
    # Graphs first: if this is cut short, the entries can still be named.
    for key in (*graphs, *filter(entries.__contains__, keys)):
        store.delete(key)
