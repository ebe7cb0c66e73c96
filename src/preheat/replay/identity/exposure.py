"""Tells the Python modules that code only reads named attributes of from those that it handles as values.

Only one of the second kind can be given to ``getattr`` with a computed name.
"""

from __future__ import annotations

import collections
import types
from typing import Any


class Exposure:
    def __init__(self) -> None:
        self.names_of_values: set[str] = set()
        self._names_of: dict[int, set[str]] = collections.defaultdict(set)
        self.handed_on: set[int] = set()

    def note_way(self, value: Any, name: str | None) -> None:
        """Notes that code can load the value by this name, or with None, that it can get it in some other way."""
        if isinstance(value, types.ModuleType):
            if name is None:
                self.handed_on.add(id(value))
            else:
                self._names_of[id(value)].add(name)

    def is_handled(self, module: types.ModuleType) -> bool:
        return id(module) in self.handed_on or not self.names_of_values.isdisjoint(self._names_of[id(module)])
