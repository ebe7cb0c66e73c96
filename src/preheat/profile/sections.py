"""A profile's JSON, cut into *sections*: one for each frame, with its runs still as text.

Cutting is a hundred times as fast as parsing. So a process parses only the frames that it needs, and stored profiles
are merged without parsing their signatures at all. docs/formats.md describes the JSON and its limits.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from preheat.errors import PreheatError
from preheat.profile import folding, histogram, model
from preheat.profile.histogram import MAX_RANK, Count, Shape, Signature, Value
from preheat.profile.lattice import DYNAMIC, Atom, Change, Seen
from preheat.profile.model import FrameId, FrameProfile, Recompile, Run
from preheat.profile.pacing import paced, rest

FORMAT = "preheat-profile"
VERSION = 1
MAX_FRAMES = 65536
# Of one run, or of a frame's inputs or recompiles. Text takes up to 25 times its size once it is parsed.
MAX_PART_BYTES = 16 * 10**6
_MAX_ROW_INPUTS = 1024
_LARGEST = 2**63 - 1

_Integer = Annotated[int, Meta(ge=-(2**63), le=_LARGEST)]
_Natural = Annotated[int, Meta(ge=0, le=_LARGEST)]
_Dynamic = Annotated[str, Meta(pattern=r"^\?$")]
# The bounds rule out NaN and the infinities.
_Float = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Time = Annotated[float, Meta(ge=0, lt=1e11)]
_Stride = Annotated[str, Meta(pattern=r"^(\?|S\d{1,2})$")]
_RANK = Meta(max_length=MAX_RANK)
_Sizes = Annotated[tuple[_Natural, ...], _RANK]
_NO_KEYS, _NO_ITEMS = Raw(b"{}"), Raw(b"[]")


class ProfileError(PreheatError):
    """A profile cannot be read. The message names the place."""


class _Input(Struct, forbid_unknown_fields=True):
    value: _Integer | _Float | _Dynamic | UnsetType | None = UNSET
    size: Annotated[tuple[_Natural | _Dynamic | None, ...], _RANK] | _Dynamic | UnsetType | None = UNSET
    stride: Annotated[tuple[_Natural | _Stride | None, ...], _RANK] | _Dynamic | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if isinstance(self.size, tuple) and isinstance(self.stride, tuple) and len(self.size) != len(self.stride):
            raise ValueError("Expected one stride for each size")


class _Strided(Struct, forbid_unknown_fields=True, gc=False):
    size: _Sizes
    stride: _Sizes

    def __post_init__(self) -> None:
        if len(self.size) != len(self.stride):
            raise ValueError("Expected one stride for each size")


class _StoredRow(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    calls: Annotated[int, Meta(ge=1, le=_LARGEST)]
    inputs: Annotated[dict[str, _Integer | _Float | _Sizes | _Strided], Meta(max_length=_MAX_ROW_INPUTS)]
    nearby: _Natural = 0


class _StoredRun(Struct, forbid_unknown_fields=True, omit_defaults=True):
    time: _Time = 0.0
    rank: _Natural | None = None
    other: _Natural = 0
    signatures: list[_StoredRow] = []


class _StoredRecompile(Struct, forbid_unknown_fields=True):
    time: _Time
    changes: list[tuple[str, str, str, str]]


class Section(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    name: str
    variant: str = ""
    code: str = ""
    part: str = ""
    inputs: Raw = _NO_KEYS
    recompiles: Raw = _NO_ITEMS
    runs: Raw = _NO_KEYS

    @property
    def identity(self) -> FrameId:
        return FrameId(self.name, self.variant, self.code, self.part)


class File(Struct, forbid_unknown_fields=True):
    format: str
    version: Annotated[int, Meta(ge=1)]
    job: str = ""
    tag: str = ""
    frames: list[Section] = []


class _Head(Struct):
    """The keys that every version has."""

    format: Raw = _NO_KEYS
    version: Raw = _NO_KEYS


_FILE, _SECTION = msgspec.json.Decoder(File), msgspec.json.Decoder(Section)
_RUN, _KEYED = msgspec.json.Decoder(_StoredRun), msgspec.json.Decoder(dict[str, Raw])
_INPUT, _RECOMPILES = msgspec.json.Decoder(_Input), msgspec.json.Decoder(list[_StoredRecompile])


def _parsed(text: Raw | bytes, decoder: msgspec.json.Decoder[Any], place: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        problem = re.sub(r"`str` matching regex '(.*)'", lambda it: '"?"' + ' or "S<dim>"' * ("S" in it[1]), problem)
        where = (place + path.removesuffix("`").replace("[...]", "")).removeprefix(".")
        raise ProfileError(f"at {where[:200] or 'the top'}: {problem[0].lower()}{problem[1:200]}") from None


def _small(text: Raw, place: str) -> Raw:
    if len(text) > MAX_PART_BYTES:
        raise ProfileError(f"at {place[:200]}: it is over the limit of {MAX_PART_BYTES // 10**6} MB for one part")
    return text


def _in_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" and data.isascii() else data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        raise ProfileError(f"byte {error.start}: not UTF-8 text") from None


def _check_head(head: _Head) -> None:
    if head.format != Raw(f'"{FORMAT}"'):
        raise ProfileError(f'not a profile: it lacks "format": "{FORMAT}"')
    if len(head.version) < 20 and (version := bytes(head.version)).isdigit() and int(version) > VERSION:
        raise ProfileError(f"it has version {int(version)}, and this preheat reads up to {VERSION}; upgrade preheat")


def _cut_by_lines(data: bytes) -> File | None:
    """Cuts what ``as_json`` wrote a line at a time, so that other threads can run. Returns None for other text."""
    if not data.endswith(b"\n]}"):
        return None
    start, view = data.index(b"\n") + 1, memoryview(data)
    try:
        file: File = _FILE.decode(data[:start] + b"]}")
        while start < len(data) - len(b"]}"):
            rest()
            end = data.index(b"\n", start)
            if file.frames and data[start] != ord(","):
                return None
            file.frames.append(_SECTION.decode(view[start + bool(file.frames) : end]))
            start = end + 1
    except msgspec.DecodeError:
        return None
    return file


def cut(data: bytes) -> File:
    """Returns a file's sections. Raises ProfileError, naming the place, if it is no profile."""
    data = _in_utf8(data)
    try:
        try:
            file: File = _cut_by_lines(data) or _parsed(data, _FILE, "")
        except ProfileError:
            # Another kind of file, or a later version, is the better explanation.
            _check_head(msgspec.json.decode(data, type=_Head) if re.match(rb"\s*\{", data) else _Head())
            raise
    except RecursionError:
        raise ProfileError("not a profile: it is nested too deeply") from None
    except msgspec.DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        problem, at = (found[1], int(found[2])) if found else ("it ends too soon", len(data))
        line, column = data.count(b"\n", 0, at) + 1, at - data.rfind(b"\n", 0, at)
        raise ProfileError(f"line {line}, column {column}: not JSON ({problem})") from None
    _check_head(_Head(Raw(msgspec.json.encode(file.format)), Raw(str(file.version))))
    if len(file.frames) > MAX_FRAMES:
        raise ProfileError(f"it is over the limit of {MAX_FRAMES:,} frames for a profile")
    return file


def _seen(stored: _Input) -> Seen:
    scalar: Atom = DYNAMIC if stored.value is UNSET else stored.value
    if stored.size is UNSET:
        return Seen(None) if stored.value is UNSET else Seen(scalar, DYNAMIC, DYNAMIC)
    return Seen(scalar, stored.size, None if stored.stride is UNSET else stored.stride)


def without_runs(section: Section, place: str) -> FrameProfile:
    """Returns a section's inputs and recompiles."""
    # One by one, since msgspec's messages leave out the keys of a map.
    texts = _parsed(_small(section.inputs, f"{place}.inputs"), _KEYED, f"{place}.inputs")
    inputs = {
        name: _seen(_parsed(texts[name], _INPUT, f'{place}.inputs["{name}"]')) for name in paced(model.first(texts))
    }
    stored = _parsed(_small(section.recompiles, f"{place}.recompiles"), _RECOMPILES, f"{place}.recompiles")
    return FrameProfile(inputs, {}, tuple(Recompile(it.time, tuple(map(Change._make, it.changes))) for it in stored))


def runs_in(section: Section, place: str) -> dict[str, Raw]:
    """Returns the text of a section's latest runs, by name."""
    runs: dict[str, Raw] = _parsed(section.runs, _KEYED, f"{place}.runs")
    return model.latest(runs)


def _signature(inputs: Mapping[str, Any]) -> Signature:
    pairs: list[tuple[str, Value]] = []
    for source in sorted(inputs):
        value = inputs[source]
        if type(value) is tuple:
            value = Shape(value)
        elif type(value) is _Strided:
            value = Shape(value.size, value.stride)
        pairs.append((source, value))
    return tuple(pairs)


def run_of(text: Raw, place: str) -> Run:
    run: _StoredRun = _parsed(_small(text, place), _RUN, place)
    rows = [(_signature(it.inputs), Count(it.calls, it.nearby)) for it in paced(run.signatures)]
    distinct = dict(rows)
    # Only a run that was written by other means can be this long.
    kept, dropped = folding.bounded(distinct if len(distinct) == len(rows) else histogram.summed(rows), model.MAX_ROWS)
    return Run(run.time, run.rank, kept, run.other + dropped)


def progress_of(text: Raw, place: str) -> tuple[int, float, int]:
    """Returns what orders the copies of one run: calls, time and rows. It is much quicker than ``run_of``."""
    run: _StoredRun = _parsed(_small(text, place), _RUN, place)
    return run.other + sum([it.calls + it.nearby for it in run.signatures]), run.time, len(run.signatures)


def _stored_input(seen: Seen) -> _Input:
    if seen.scalar == DYNAMIC and isinstance(seen.size, tuple):
        return _Input(UNSET, *seen[1:])  # type: ignore[arg-type]
    return _Input(seen.scalar) if seen[1:] == (DYNAMIC, DYNAMIC) else _Input(*seen)  # type: ignore[arg-type]


def _stored_value(value: Value) -> Any:
    if not isinstance(value, Shape):
        return value
    return _Strided(value.sizes, value.strides) if value.strides else value.sizes


def text_of(run: Run) -> Raw:
    rows = [
        _StoredRow(
            min(count.exact, _LARGEST),
            {source: _stored_value(value) for source, value in signature},
            min(count.nearby, _LARGEST),
        )
        for signature, count in paced(run.rows.items())
    ]
    # Ties go by their text, so that equal profiles give equal files.
    texts = sorted([(-it.calls - it.nearby, msgspec.json.encode(it)) for it in paced(rows)])
    signatures: Any = [Raw(text) for _, text in texts]
    return Raw(msgspec.json.encode(_StoredRun(run.time, run.rank, min(run.other, _LARGEST), signatures)))


def section_of(identity: FrameId, frame: FrameProfile, runs: Mapping[str, Raw]) -> Section:
    """Returns a section with a frame's inputs and recompiles, and with these runs."""
    inputs = {source: _stored_input(frame.inputs[source]) for source in sorted(frame.inputs)}
    recompiles = [_StoredRecompile(each.time, list(each.changes)) for each in frame.recompiles]
    parts = (inputs, _NO_KEYS), (recompiles, _NO_ITEMS), ({name: runs[name] for name in sorted(runs)}, _NO_KEYS)
    return Section(*identity, *(Raw(msgspec.json.encode(it)) if it else empty for it, empty in parts))


def sections_of(frames: Mapping[FrameId, FrameProfile]) -> list[Section]:
    return [
        section_of(it, frames[it], {name: text_of(run) for name, run in frames[it].runs.items()})
        for it in paced(sorted(frames))
    ]


def as_json(sections: Iterable[Section], job: str, tag: str) -> bytes:
    """Returns JSON with no spaces, and with a line for each section."""
    head = msgspec.json.encode(File(FORMAT, VERSION, job, tag)).removesuffix(b"]}")
    lines = [part for it in paced(sections) for part in (b"\n,", msgspec.json.encode(it))]
    return b"".join([head, b"\n", *lines[1:], b"\n]}"])
