"""A profile as JSON that a person can edit. docs/formats.md describes it."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from preheat import atomic
from preheat.errors import PreheatError
from preheat.profile.histogram import Count, Shape, Signature, Value, added
from preheat.profile.lattice import DYNAMIC, Atom, Change, Seen
from preheat.profile.model import FrameId, FrameProfile, Profile, Recompile, Run, joined

FORMAT = "preheat-profile"
VERSION = 1
MAX_BYTES = 64 * 10**6

_Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Dynamic = Annotated[str, Meta(pattern=r"^\?$")]
# The bounds rule out NaN and the infinities.
_Float = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Time = Annotated[float, Meta(ge=0, lt=1e11)]
_Stride = Annotated[str, Meta(pattern=r"^(\?|S\d{1,2})$")]


class ProfileError(PreheatError):
    """A profile cannot be read. The message names the place."""


class _Input(Struct, forbid_unknown_fields=True):
    value: int | _Float | _Dynamic | UnsetType | None = UNSET
    size: tuple[_Natural | _Dynamic | None, ...] | _Dynamic | UnsetType | None = UNSET
    stride: tuple[_Natural | _Stride | None, ...] | _Dynamic | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if isinstance(self.size, tuple) and isinstance(self.stride, tuple) and len(self.size) != len(self.stride):
            raise ValueError("Expected one stride for each size")


class _Strided(Struct, forbid_unknown_fields=True):
    size: tuple[_Natural, ...]
    stride: tuple[_Natural, ...]

    def __post_init__(self) -> None:
        if len(self.size) != len(self.stride):
            raise ValueError("Expected one stride for each size")


class _StoredRow(Struct, forbid_unknown_fields=True, omit_defaults=True):
    calls: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    inputs: dict[str, int | _Float | tuple[_Natural, ...] | _Strided]
    nearby: _Natural = 0


class _StoredRun(Struct, forbid_unknown_fields=True, omit_defaults=True):
    time: _Time = 0.0
    rank: _Natural | None = None
    other: _Natural = 0
    signatures: list[_StoredRow] = []


class _StoredRecompile(Struct, forbid_unknown_fields=True):
    time: _Time
    changes: list[tuple[str, str, str, str]]


class _StoredFrame(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    variant: str = ""
    code: str = ""
    part: str = ""
    inputs: dict[str, Any] = {}
    recompiles: list[_StoredRecompile] = []
    runs: dict[str, Any] = {}


class _File(Struct, forbid_unknown_fields=True):
    format: str
    version: Annotated[int, Meta(ge=1)]
    job: str = ""
    tag: str = ""
    frames: list[_StoredFrame] = []


def _stored_input(seen: Seen) -> _Input:
    if seen.scalar == DYNAMIC and isinstance(seen.size, tuple):
        return _Input(UNSET, *seen[1:])  # type: ignore[arg-type]
    return _Input(seen.scalar) if seen[1:] == (DYNAMIC, DYNAMIC) else _Input(*seen)  # type: ignore[arg-type]


def _seen(stored: _Input) -> Seen:
    scalar: Atom = DYNAMIC if stored.value is UNSET else stored.value
    if stored.size is UNSET:
        return Seen(None) if stored.value is UNSET else Seen(scalar, DYNAMIC, DYNAMIC)
    return Seen(scalar, stored.size, None if stored.stride is UNSET else stored.stride)


def _stored_value(value: Value) -> Any:
    return (
        value
        if not isinstance(value, Shape)
        else _Strided(value.sizes, value.strides)
        if value.strides
        else value.sizes
    )


def _signature(row: _StoredRow) -> Signature:
    def value(stored: Any) -> Value:
        if isinstance(stored, _Strided):
            return Shape(stored.size, stored.stride)
        return Shape(stored) if isinstance(stored, tuple) else stored

    return tuple((source, value(row.inputs[source])) for source in sorted(row.inputs))


def _stored_run(run: Run) -> _StoredRun:
    ranked = sorted(run.rows.items(), key=lambda row: (-row[1].calls, repr(row[0])))
    rows = [
        _StoredRow(count.exact, {name: _stored_value(it) for name, it in pairs}, count.nearby)
        for pairs, count in ranked
    ]
    return _StoredRun(run.time, run.rank, run.other, rows)


def _stored_frame(identity: FrameId, frame: FrameProfile) -> _StoredFrame:
    return _StoredFrame(
        *identity,
        {source: _stored_input(frame.inputs[source]) for source in sorted(frame.inputs)},
        [_StoredRecompile(each.time, list(each.changes)) for each in frame.recompiles],
        {name: _stored_run(frame.runs[name]) for name in sorted(frame.runs)},
    )


def _converted(value: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        problem = re.sub(r"`str` matching regex '(.*)'", lambda it: '"?"' + ' or "S<dim>"' * ("S" in it[1]), problem)
        where = (place + path.removesuffix("`").replace("[...]", "")).removeprefix(".")
        raise ProfileError(f"at {where or 'the top'}: {problem[0].lower()}{problem[1:]}") from None


def _frame(stored: _StoredFrame, place: str) -> FrameProfile:
    # One by one, since msgspec's messages leave out the keys of a map.
    inputs = {name: _seen(_converted(it, _Input, f'{place}.inputs["{name}"]')) for name, it in stored.inputs.items()}
    runs = {}
    for name, value in stored.runs.items():
        run = _converted(value, _StoredRun, f'{place}.runs["{name}"]')
        rows = added({_signature(row): Count(row.calls, row.nearby)} for row in run.signatures)
        runs[name] = Run(run.time, run.rank, rows, run.other)
    recompiles = tuple(Recompile(it.time, tuple(Change(*each) for each in it.changes)) for it in stored.recompiles)
    return FrameProfile().join(FrameProfile(inputs, runs, recompiles))


def _laid_out(value: Any, indent: str = "") -> str:
    """Returns jSON with each input and each signature on a line of its own."""
    inner = indent + "  "
    if isinstance(value, dict) and value and not {"size", "value", "calls", "changes"} & value.keys():
        lines = [f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def encode(profile: Profile) -> bytes:
    frames = [_stored_frame(identity, profile.frames[identity]) for identity in sorted(profile.frames)]
    return (_laid_out(msgspec.to_builtins(_File(FORMAT, VERSION, profile.job, profile.tag, frames))) + "\n").encode()


def decode(data: bytes) -> Profile:
    try:
        plain = json.loads(data)
    except json.JSONDecodeError as error:
        raise ProfileError(f"line {error.lineno}, column {error.colno}: not JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        raise ProfileError(f"byte {error.start}: not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"not JSON ({error})") from None
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise ProfileError(f'not a profile: it lacks "format": "{FORMAT}"')
    if type(version := plain.get("version")) is int and version > VERSION:
        raise ProfileError(f"it has version {version}, and this preheat reads up to {VERSION}; upgrade preheat")
    stored = _converted(plain, _File, "")
    frames: dict[FrameId, FrameProfile] = {}
    for index, each in enumerate(stored.frames):
        identity = FrameId(each.name, each.variant, each.code, each.part)
        frames |= joined({identity: frames.get(identity, FrameProfile())}, {identity: _frame(each, f"frames[{index}]")})
    return Profile(frames, stored.job, stored.tag)


def read(file: str | os.PathLike[str]) -> Profile:
    """Returns the profile in a JSON file. Raises ProfileError, naming the place, if it is not one."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ProfileError(f"it is over the limit of {MAX_BYTES // 10**6} MB for a profile")
        return decode(data)
    except (OSError, ProfileError) as error:
        raise ProfileError(f"{os.fspath(file)}: {getattr(error, 'strerror', error)}") from None


def write(profile: Profile, file: str | os.PathLike[str]) -> None:
    """Writes a profile as JSON. A file that is there already is replaced whole or not at all."""
    data, target = encode(profile), Path(file)
    if len(data) > MAX_BYTES:
        raise ProfileError(f"{target}: the profile is over the limit of {MAX_BYTES // 10**6} MB")
    if target.exists() and not target.is_file():
        target.write_bytes(data)
        return
    try:
        with atomic.replacing(target.resolve()) as temporary:
            temporary.write_bytes(data)
    except OSError as error:
        raise ProfileError(f"{os.fspath(file)}: {error.strerror}") from None
