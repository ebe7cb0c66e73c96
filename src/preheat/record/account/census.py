"""Lists the real objects of a trace, and gives each its paths and the depth to which it must be compared."""

from __future__ import annotations

import contextlib
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker
from torch._guards import ChainedSource

from preheat.compat import dynamo
from preheat.errors import NotReplayable
from preheat.record.account import routes, trackers
from preheat.record.account.routes import Step
from preheat.record.account.sightings import Sightings
from preheat.record.account.trackers import Depth
from preheat.record.guards.paths import PathTable, escaped, importable_source
from preheat.replay.identity.fingerprint import NATIVE_CALLABLES, Fingerprinter, by_name, literal, name_of, nested_code
from preheat.replay.identity.origins import home_of, is_compiler, is_fixed
from preheat.replay.identity.outline import SEQUENCES, Outliner

# Sources of values that the trace itself made.
_MADE = (
    *(sources.RandomValueSource, sources.ConstantSource, sources.SyntheticLocalSource, sources.TempLocalSource),
    *(sources.EphemeralSource, sources.CurrentStreamSource, sources.BackwardStateSource, sources.ShapeEnvSource),
)
_DYNAMO = re.compile(r"torch\._dynamo\b")
_NAMES_IN_CODE = {"__name__": "co_name", "__qualname__": "co_qualname"}
NOT_CONSTANT = object()


@dataclass
class Seen:
    """One real object."""

    value: Any
    depth: Depth = Depth.UNREAD
    paths: dict[int, None] = field(default_factory=dict)
    # Whether Dynamo got hold of it by some way that it did not write down.
    lacks_source: bool = False
    # Whether Dynamo met it on a second path, and went on reading its parts by the first.
    is_merged: bool = False


def _root(source: Any) -> Any:
    while isinstance(source, ChainedSource):
        source = source.base
    return source


def _has_parts_without_source(tracker: Any) -> bool:
    items = vars(tracker).get("items")
    parts = [key.vt for key in items] if issubclass(type(tracker), dynamo.SetTracker) and items else items
    return type(parts) in (list, tuple) and any(vars(part).get("source") is None for part in parts)


class Census:
    def __init__(self, table: PathTable, sightings: Sightings, traced: Sequence[types.CodeType]) -> None:
        self.table = table
        self.sightings = sightings
        self.objects: dict[int, Seen] = {}
        # The paths of the literals that were read with a source.
        self.literals: dict[int, None] = {}
        # Containers that Dynamo passed through on its way to an object, without wrapping them.
        self.passed: dict[int, None] = {}
        codes = {id(inner): inner for code in traced for inner in nested_code(code)}
        self.names = {name for code in codes.values() for name in code.co_names}
        self.texts: set[str] = set()
        self._real: dict[int, Any] = {}
        self._made: set[int] = set(codes)
        self.traced = frozenset(codes)
        # For an object that the traced code creates, Dynamo keeps an instance that was never initialised.
        self._blanks: set[int] = set()
        self._outliner = Outliner(Fingerprinter())
        self._read_trackers()
        # Python adds empty annotations to a class when anything asks for them, so they count only if the trace did.
        self.names = (self.names | self.texts) - {"__annotations__"} | {name for _, name in sightings.asked}

    def real(self, tracker: Any) -> Any:
        """Returns the object or constant that a tracker stands for, or NOT_CONSTANT."""
        tracker = tracker.unwrap()
        if issubclass(type(tracker), variables.LazyVariableTracker):
            return tracker.peek_value()
        if id(tracker) in self._real:
            return self._real[id(tracker)]
        try:
            return tracker.as_python_constant() if tracker.is_python_constant() else NOT_CONSTANT
        except AttributeError:
            # It has parts that only a running tracer could wrap, so the trace never took it as a constant.
            return NOT_CONSTANT

    def seen_through(self, tracker: Any) -> Seen | None:
        return self.objects.get(id(self._real.get(id(tracker.unwrap()), NOT_CONSTANT)))

    def path_of_source(self, source: Any) -> int | None:
        """Returns None for a source that leads through Dynamo's own modules, or that cannot be followed."""
        root = _root(source)
        home = self.table.module_behind(root.global_name) if isinstance(root, sources.GlobalSource) else ""
        if source is None or isinstance(root, _MADE) or _DYNAMO.match(home):
            return None
        try:
            return self.table.of_source(source)
        except (NotReplayable, NotImplementedError):
            return None

    def path_of(self, value: Any) -> int | None:
        """Returns a path that is known to lead to the object. Torch's and Python's own are found by name."""
        if (seen := self.objects.get(id(value))) is not None and seen.paths:
            return next(iter(seen.paths))
        if id(value) in self._blanks and (kind := self.path_of(type(value))) is not None:
            return self.table.add("blank({0})", kind)
        home = home_of(value) if not isinstance(value, NATIVE_CALLABLES) else "builtins"
        if is_fixed(home) and not is_compiler(home):
            try:
                return self.table.of_expression(importable_source(value), root="module")
            except NotReplayable:
                return None
        return None

    def at(self, path: int, depth: Depth) -> None:
        value = self.table.values[path]
        if literal(value) is not None and depth > Depth.GUARDED:
            self.literals[path] = None
        # Dynamo takes a NumPy scalar as an input, and merges the ways to it as it does for a tensor.
        if literal(value) is None or type(value) in (tuple, frozenset, str, bytes) or _is_numpy(value):
            seen = self.objects.setdefault(id(value), Seen(value))
            seen.depth, seen.paths[path] = max(seen.depth, depth), None

    def without_source(self, value: Any, depth: Depth = Depth.WHOLE) -> None:
        if id(value) not in self._made and (literal(value) is None or type(value) is frozenset):
            seen = self.objects.setdefault(id(value), Seen(value))
            seen.depth, seen.lacks_source = max(seen.depth, depth), True

    def stand_in(self, original: Any, again: Any) -> None:
        """Counts what a constant function made as accounted for, since ``again``, its next result, is compared."""
        waiting = [] if original is again else [original]
        while waiting:
            if id(value := waiting.pop()) not in self._made and not isinstance(value, type | types.ModuleType):
                self._made.add(id(value))
                waiting += [part for _, part in routes.parts_of(value, ()) if literal(part) is None]

    def _with_source(self, source: Any, value: Any, depth: Depth) -> Any:
        """Returns the object as its path gives it: a bound method, for one, is made anew at each reading."""
        path = self.path_of_source(source)
        if path is not None and self._is_same(self.table.values[path], value):
            self.at(path, depth)
            return self.table.values[path]
        if (really_read := self._taken_from_code(source, value)) is not None:
            self.at(really_read, Depth.WHOLE)
        elif depth is not Depth.GUARDED:
            if literal(value) is not None and self._should_lead_somewhere(source):
                raise NotReplayable(f"it read {source.name}, which does not give the same value again")
            self.without_source(value)
        return value

    def _taken_from_code(self, source: Any, value: Any) -> int | None:
        """Returns the path of what Dynamo read in a function's code, if it took that for an attribute of the function.

        It takes a generator's first constant for its docstring, which from Python 3.14 it need not be. In torch 2.15
        it takes the code's name for the function's, which ``functools.wraps`` changes.
        """
        member = getattr(source, "member", None)
        if member not in ("__doc__", *_NAMES_IN_CODE) or (path := self.path_of_source(source.base)) is None:
            return None
        function = self.table.values[path]
        if type(function) is types.MethodType:
            path, function = self.table.add("{0}.__func__", path), function.__func__
        if type(function) is not types.FunctionType:
            return None
        code = self.table.add("{0}.__code__", path)
        if member == "__doc__":
            return code if any(it is value for it in function.__code__.co_consts[:1]) else None
        name = self.table.add(f"{{0}}.{_NAMES_IN_CODE[member]}", code)
        return name if self.table.values[name] == value else None

    def _should_lead_somewhere(self, source: Any) -> bool:
        return self.path_of_source(_root(source)) is not None

    def _is_same(self, found: Any, value: Any) -> bool:
        if found is value or type(found) is not type(value):
            return found is value
        return self._outliner.whole(found, must_know=False) == self._outliner.whole(value, must_know=False)

    def _read_trackers(self) -> None:
        sightings = self.sightings
        depths = {kind: trackers.depth_of(kind) for kind in set(map(type, sightings.trackers))}
        self._blanks.update(
            id(vars(each)["value"])
            for each in sightings.trackers
            if isinstance(vars(each).get("mutation_type"), AttributeMutationNew) and "value" in vars(each)
        )
        self._made |= self._blanks
        for source, value, tracker in sightings.wrapped:
            depth = depths.get(type(tracker)) or trackers.depth_of(type(tracker))
            if depth is Depth.SHAPE and (_has_parts_without_source(tracker) or id(tracker) in sightings.unwrapped):
                depth = Depth.WHOLE
            if depth is not Depth.UNREAD:
                found = self._with_source(source, value, depth)
                if id(tracker) in self._real:
                    self._note_merged(self._real[id(tracker)], found)
                self._real.setdefault(id(tracker), found)
        wrapped = {(id(tracker), id(value)) for _, value, tracker in sightings.wrapped}
        for tracker in sightings.trackers:
            if depths[type(tracker)] is not Depth.UNREAD:
                self._read_fields(tracker, depths[type(tracker)], wrapped)
        read = {source for source, _, _ in sightings.wrapped} if sightings.peeked else ()
        for source in sightings.peeked:
            if source not in read and (path := self.path_of_source(source)) is not None:
                self.at(self.table.add("type({0})", path), Depth.WHOLE)
        self._read_hashed()
        for value in sightings.unsourced.values():
            self.without_source(value)

    def _note_merged(self, first: Any, second: Any) -> None:
        for seen in filter(None, (self.objects.get(id(first)), self.objects.get(id(second)))):
            seen.is_merged = True
            if first is not second:
                seen.depth = Depth.WHOLE  # The paths make it anew, so no identity can tie them together.

    def _read_hashed(self) -> None:
        """Accounts for the classes, functions and tuples of them that Dynamo used as keys, with no guard."""
        opened = {use.tracker.source for use in self.sightings.containers.dicts.values() if use.is_opened}
        for tracker in self.sightings.hashed.values():
            source = tracker.source
            # Wrapping a dict hashes all its keys. If the trace only looked some up, it is asked for those again.
            if tracker.is_realized() or (isinstance(source, sources.ConstDictKeySource) and source.base not in opened):
                continue
            value = self._with_source(source, tracker.peek_value(), Depth.SHAPE)
            for index, item in enumerate(value if isinstance(value, tuple) else ()):
                self._with_source(sources.GetItemSource(source, index), item, Depth.SHAPE)

    def _read_fields(self, tracker: Any, depth: Depth, wrapped: set[tuple[int, int]]) -> None:
        held = vars(tracker)
        source = held.get("source_fn", held.get("source"))
        for value in _values(held, trackers.OWN_FIELDS):
            if type(value) is str:
                self.texts.add(value)
            if (id(tracker), id(value)) in wrapped or id(value) in self._made:
                continue
            if source is None:
                self.without_source(value)
            elif not self._is_answer_of_tensor(source, value):
                value = self._with_source(
                    source, value, Depth.WHOLE if id(tracker) in self.sightings.unwrapped else depth
                )
            self._real.setdefault(id(tracker), value)
        for value in _values(held, trackers.OTHER_FIELDS):
            self.without_source(value)

    def _is_answer_of_tensor(self, source: Any, value: Any) -> bool:
        """Returns True for such as ``x.dtype``, which is read from a fake tensor that the trace may have changed."""
        while literal(value) is not None and isinstance(source, ChainedSource):
            source = source.base
            if (path := self.path_of_source(source)) is not None and isinstance(self.table.values[path], torch.Tensor):
                return True
        return False

    def locate(self, also: Iterable[Any]) -> None:
        """Finds paths for the objects that lack a source, and for ``also``. Refuses one that has none."""
        for value in also:
            self.without_source(value, Depth.GUARDED)
        self._follow_modules()
        wanted = {key for key, seen in self.objects.items() if seen.lacks_source}
        self._search(self._roots(self.objects.values()), wanted)
        # What is left may come from Dynamo's own tables, and then so may what it holds.
        named = []
        for seen in self.objects.values():
            is_patchable = isinstance(seen.value, type | types.ModuleType)
            if not seen.paths and is_patchable and (path := self.path_of(seen.value)) is not None:
                named.append(seen)
                seen.paths[path] = None
        self._follow_modules()
        self._search(self._roots(named), {key for key, seen in self.objects.items() if seen.lacks_source})
        self._follow_deferred()
        for seen in self.objects.values():
            is_lost = not seen.paths and seen.depth > Depth.GUARDED and id(seen.value) not in self._made
            if is_lost and not _needs_no_path(seen.value):
                raise NotReplayable(f"it looked at {name_of(seen.value)}, which cannot be found again")

    def _follow_modules(self) -> None:
        """Gives a path to each attribute that was read from a Python module that had no source."""
        for (_, name), tracker in self.sightings.asked.items():
            seen = self.seen_through(tracker)
            if seen and seen.paths and isinstance(seen.value, types.ModuleType) and tracker.source is None:
                owner = next(iter(seen.paths))
                if hasattr(seen.value, name):
                    self.at(self.table.add(f"getattr({{0}}, {escaped(repr(name))})", owner), Depth.WHOLE)

    def _follow_deferred(self) -> None:
        """Accounts for the attributes that Dynamo left unresolved. It reads one from the real object, unseen."""
        asked = {key for key, _ in self.sightings.asked}
        for tracker in self.sightings.trackers:
            if type(tracker) is not variables.GetAttrVariable or tracker.name in ("__dict__", "__class__"):
                continue
            owner = self.seen_through(tracker.obj)
            if owner is None or not owner.paths or isinstance(owner.value, torch.Tensor):
                continue
            # Most are methods, which are only called. Dynamo traces that as a call on their owner.
            is_method = inspect.isroutine(inspect.getattr_static(type(owner.value), tracker.name, None))
            if is_method and id(tracker) not in asked:
                continue
            with contextlib.suppress(NotReplayable):  # It is not there, which its owner's own facts say.
                path = self.table.attribute(min(owner.paths), tracker.name)
                self.at(path, Depth.WHOLE)
                self._real.setdefault(id(tracker), self.table.values[path])

    def _roots(self, objects: Iterable[Seen]) -> list[Step]:
        roots = []
        for seen in objects:
            if seen.paths and literal(seen.value) is None:
                step = Step(seen.value, next(iter(seen.paths)))
                if seen.depth is Depth.WHOLE or isinstance(seen.value, type | types.FunctionType):
                    roots.append(step)
                elif not is_fixed(home_of(seen.value)) or isinstance(seen.value, torch.nn.Module | torch.Tensor):
                    # Its parts have sources. Its class's members may not.
                    roots.append(Step(type(seen.value), None, step, "type({0})"))
        return list({id(step.value): step for step in reversed(roots)}.values())

    def _search(self, roots: list[Step], wanted: set[int]) -> None:
        found = [step for step in roots if step.path is None and id(step.value) in wanted]
        # These gave each of their parts a source.
        closed = {key for key, seen in self.objects.items() if seen.depth is Depth.SHAPE and seen.paths}
        for step in [*found, *routes.search(roots, wanted, closed, self.names)]:
            seen = self.objects[id(step.value)]
            if is_fixed(home_of(step.value)) and step.template.startswith(("type(", "{0}.__mro__")) and seen.paths:
                continue  # The fingerprint of the holder names it, and the name of torch's own class is its identity.
            self.at(step.added_to(self.table), seen.depth)
            for holder in step.holders():
                is_container = isinstance(holder.value, (dict, types.MappingProxyType, *SEQUENCES))
                if is_container and id(holder.value) not in self.objects:
                    self.passed[holder.added_to(self.table)] = None


def _values(held: dict[str, Any], fields: Iterable[str]) -> Iterator[Any]:
    for name in fields:
        if name in held and not issubclass(type(held[name]), VariableTracker):
            yield from held[name] if name == "allowed_types" else (held[name],)


def _needs_no_path(value: Any) -> bool:
    """Returns True for an object that no path has to be found for.

    The search covers all that the trace could reach. What it did not find is torch's or Python's own, or was made
    by the trace: a list from ``str.split``, a pattern, a bound method. Whatever such an object holds was sighted too.
    """
    if isinstance(value, types.ModuleType):
        return is_fixed(home_of(value))
    return is_fixed(home_of(value)) or isinstance(value, tuple) or by_name(value) is not None or _is_numpy(value)


def _is_numpy(value: Any) -> bool:
    return home_of(value).partition(".")[0] == "numpy"
