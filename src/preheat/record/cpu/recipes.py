"""Runs Inductor with no compiler, so that it asks for the very kernels that are stored.

A kernel is found by its source, and the source depends on the machine that generated it. A *recipe* holds what
mattered of that machine.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._inductor import config
from torch._inductor.exc import InvalidCxxCompiler

from preheat import settings
from preheat.compat import patches
from preheat.entry import target
from preheat.entry.records import Entry
from preheat.process import SharedState
from preheat.record.cpu import vectors
from preheat.replay import frames
from preheat.replay.devices import machine
from preheat.replay.lookup import Query
from preheat.store.cache import Cache

# Portable code runs on any thread count, but the builder's count decided how its loops are shared out, and no record
# holds that count. Near counts mostly give the same source.
_LIKELY_THREAD_COUNTS = (2, 4, 8, 16, 32, 64, 1)


@dataclass(frozen=True)
class Recipe:
    label: str
    cpu: tuple[str, ...]
    # gcc and clang are given different pragmas.
    is_gcc: bool = True
    # A thread count to generate for in the place of this process's, or 0.
    threads: int = 0


class _Proven(SharedState):
    """Recipes that have served. They are tried first, since one machine has usually built all of a program's graphs."""

    def __init__(self) -> None:
        self.recipes: set[Recipe] = set()


def _of_entry(entry: Entry, cache: Cache) -> Recipe:
    by_clang = any(b"clang version" in blob for blob in map(cache.blob, entry.blobs) if blob.startswith(b"\x7fELF"))
    return Recipe(entry.target.label, entry.target.cpu or target.features_for(entry.target.label), not by_clang)


def of_this_machine() -> Recipe:
    label = settings.current().target
    return Recipe(label, target.features_for(label))


def of_frame(query: Query, cache: Cache, guess_threads: bool) -> list[Recipe]:
    """Returns the recipes of the frame's stored entries that could run here, the likeliest first."""
    entries = cache.find(Entry, frames.identify(query.frame).key).records.values()
    usable = (it for it in entries if it.program and it.code == query.code and not machine.shortfalls(it.target))
    found = list(dict.fromkeys(_of_entry(it, cache) for it in sorted(usable, key=lambda it: -it.created)))
    if guess_threads and config.cpp.threads < 1:
        counts = [count for count in _LIKELY_THREAD_COUNTS if count != torch.get_num_threads()]
        found += [dataclasses.replace(it, threads=count) for it in found if it.label != "native" for count in counts]
    return sorted(found, key=lambda it: it not in _Proven.get().recipes)


def note_success(recipe: Recipe) -> None:
    _Proven.get().recipes.add(recipe)


class RecipeRun:
    """One run of Inductor by a recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        # Inductor wraps some errors and swallows others, so the error itself cannot tell.
        self.needed_compiler = False

    def refuse_compiler(self, *_: Any) -> NoReturn:
        self.needed_compiler = True
        raise InvalidCxxCompiler

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        recipe = self.recipe
        with (
            vectors.as_on(recipe.cpu),
            config.patch({"cpp.threads": recipe.threads} if recipe.threads else {}),
            patches.FIND_COMPILER.replaced(self.refuse_compiler),
            patches.IS_GCC.replaced(lambda: recipe.is_gcc),
            patches.IS_MSVC.replaced(lambda: False),
        ):
            yield
