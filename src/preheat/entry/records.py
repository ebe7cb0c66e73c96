"""Records: the small objects that a lookup lists.

A record is the bytes ``PHR``, one byte of format version, and a MessagePack map. It is stored under
``<kind>/<lookup key>/<SHA-256 of its bytes>`` and never changed. ``blobs`` names every blob that it needs.
A later release may add fields with defaults without raising the version.

Records of code are written in version 2, so that a reader that knows nothing of ``requires`` passes over them.
The other kinds are written in version 1, which every release reads.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import ClassVar, Protocol, TypeVar

import msgspec
from msgspec import Struct

from preheat.entry.digest import ContentDigest
from preheat.entry.figures import Break, Figures
from preheat.entry.guards import Guards
from preheat.entry.target import KNOWN_REQUIREMENTS, Target, requirements
from preheat.errors import Damaged, NewerFormat, NewerRules

MAGIC = b"PHR"
# The highest version that this release reads.
VERSION = 2
# Rises with each change to the rules that decide what an entry must check.
RECORDER = 3


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: ClassVar[str]
    written_as: ClassVar[int] = 1
    blobs: list[ContentDigest] = []


class CodeRecord(Record, frozen=True, kw_only=True):
    """A record of something that is run."""

    written_as = 2
    target: Target
    # The features that a reader must know. `encode` adds those that the target calls for.
    requires: list[str] = []


class Rules(Struct, frozen=True):
    """The fields that keep their meaning in every release, and say whether the others can be read."""

    recorder: int = 1
    requires: list[str] = []


class Action(enum.StrEnum):
    RUN = "run"
    # The rest are Dynamo's decisions to leave a frame alone, which the warm path cannot ask it for.
    SKIP = "skip"
    SKIP_ALL_BELOW = "skip all below"


class Entry(CodeRecord, frozen=True, kw_only=True):
    """One variant of one frame."""

    kind = "entries"
    name: str
    action: Action
    code: str
    created: int
    recorder: int = 1
    # The key of the entry of an older recorder that this one was traced for.
    replaces: str = ""
    options: dict[str, str] = {}
    ambient: dict[str, str] = {}
    inputs: list[str] = []
    dynamic_dims: int = 0
    seconds: float = 0.0
    program: ContentDigest | None = None
    body: ContentDigest | None = None
    parts: ContentDigest | None = None
    # Only orders the entries that are tried.
    sketch: list[str] = []
    # For reports only.
    figures: Figures | None = None
    breaks: list[Break] = []
    # Gives the record's name its hint, as hints.py describes. It has to be the last field.
    nonce: bytes = b""


class Graph(CodeRecord, frozen=True, kw_only=True):
    """The compiled form of one traced graph."""

    kind = "graphs"
    program: ContentDigest
    shape_guards: str
    mutated_inputs: list[int]
    seconds: float
    # The product of the dynamic sizes that its kernels were tuned for.
    tuned_for: int = 0
    recorder: int = 1
    # The digest of each weight that is frozen into it, by position among its inputs.
    frozen: dict[int, str] = {}


class Kernel(CodeRecord, frozen=True, kw_only=True):
    """The binary of one C++ kernel: its only blob."""

    kind = "kernels"


class Tuning(Record, frozen=True, kw_only=True):
    """What autotuning chose for Triton kernels. Its lookup key is their program's digest."""

    kind = "autotune"
    # For torch's loader: the files that hold the choices, by path in Inductor's cache.
    files: dict[str, bytes]
    # For the lean loader: the blob of candidates that the choice was among. The chosen builds are the only blob.
    kernels: ContentDigest | None = None
    # Inductor times more carefully than the lean loader, and can search beyond the candidates.
    by_inductor: bool = True


class Quarantine(Record, frozen=True, kw_only=True):
    """Marks a program whose result differed from a fresh compile's. Its lookup key is the program's digest."""

    kind = "quarantine"
    name: str
    finding: str


class Declined(Record, frozen=True, kw_only=True):
    """Says why a frame has no entry, for machines that do not trace it. Its lookup key is the frame's."""

    kind = "declined"
    code: str
    torch: str
    why: str
    # A release with other rules may store the frame.
    recorder: int


class Code(Struct, frozen=True):
    """Marshalled code without its file name. Constants that marshal refuses are given by expression."""

    marshalled: bytes
    line_offset: int
    constants: dict[int, str]


class ModuleGlobal(Struct, frozen=True, tag="module"):
    name: str


class PathGlobal(Struct, frozen=True, tag="path"):
    path: int
    weak: bool


class GraphGlobal(Struct, frozen=True, tag="graph"):
    program: ContentDigest
    without_modes: bool
    # Paths of the first inputs, which the bytecode does not pass.
    lifted: list[int]
    # Where each input comes from, so that --check can line them up with a fresh graph's.
    inputs: list[str]


# torch 2.11 keeps the code of a resume function that has cells among the rewritten code's constants. It is stored
# as a ResumeGlobal too, under this name followed by the constant's index.
RESUME_CONSTANT = "resume constant "


class ResumeGlobal(Struct, frozen=True, tag="resume"):
    code: Code
    imports: dict[str, str]
    # What Dynamo needs, beside the code, to break this function's graph again.
    metadata: dict[str, bool | list[int]]


class ComprehensionGlobal(Struct, frozen=True, tag="comprehension"):
    """A comprehension with a graph break in it. From Python 3.12 Dynamo makes it a function that is never compiled."""

    code: Code


class RandomGlobal(Struct, frozen=True, tag="random"):
    """Draws from Python's ``random`` that the graph takes as inputs, as one expression."""

    calls: str


Global = ModuleGlobal | PathGlobal | GraphGlobal | ResumeGlobal | ComprehensionGlobal | RandomGlobal


class Capturable(enum.IntEnum):
    """For how long Dynamo sets ``capturable`` in an optimizer's groups, so that steps are counted on their GPU."""

    UNCHANGED = 0
    FOR_GOOD = 1
    WHILE_STATE_IS_MADE = 2


class OptimizerSetup(Struct, frozen=True):
    """A call that creates an optimizer's state. Dynamo makes it while tracing, and then guards on that state."""

    path: int
    group: int
    lists: int
    capturable: Capturable = Capturable.UNCHANGED


class Body(Struct, frozen=True):
    """The large part of an entry, read once its record fits."""

    guards: Guards
    code: Code | None = None
    globals: dict[str, Global] = {}
    # Dynamo's record of which sizes vary, by input, so that a later compile goes on from there.
    seen_sizes: dict[str, str] = {}
    optimizer_setup: list[OptimizerSetup] = []


R = TypeVar("R", bound=Record)
T = TypeVar("T")
KINDS: dict[str, type[Record]] = {kind.kind: kind for kind in (Entry, Graph, Kernel, Tuning, Quarantine)}


def encode(record: Record) -> bytes:
    if isinstance(record, CodeRecord):
        record = msgspec.structs.replace(record, requires=sorted({*record.requires, *requirements(record.target)}))
    return MAGIC + bytes([record.written_as]) + msgspec.msgpack.encode(record)


def decode(data: bytes, kind: type[R]) -> R:
    if len(data) <= len(MAGIC) or not data.startswith(MAGIC):
        raise Damaged("not a record")
    if data[len(MAGIC)] > VERSION:
        raise NewerFormat(f"it has format {data[len(MAGIC)]}, and this preheat reads up to {VERSION}; upgrade preheat")
    fields = data[len(MAGIC) + 1 :]
    try:
        return unpack(fields, kind)
    except Damaged as fault:
        # Later rules may give a field a value that our schema refuses. That is no damage.
        try:
            unknown = unknown_rules(unpack(fields, Rules))
        except Damaged:
            raise fault from None
        raise (NewerRules(unknown) if unknown else fault) from None


def unknown_rules(record: Record | Rules) -> str:
    """Says why only a later release can use a record. Empty if this one can."""
    if (recorder := getattr(record, "recorder", 1)) > RECORDER:
        return f"it was made by recorder {recorder}, and this preheat has recorder {RECORDER}; upgrade preheat"
    if unknown := [name for name in getattr(record, "requires", ()) if name not in KNOWN_REQUIREMENTS]:
        return f"it requires {', '.join(unknown)}, which this preheat does not know; upgrade preheat"
    return ""


class _Recorded(Protocol):
    @property
    def program(self) -> ContentDigest | None: ...
    @property
    def recorder(self) -> int: ...
    @property
    def replaces(self) -> str: ...


def unconfirmed(entries: Mapping[str, _Recorded]) -> set[str]:
    """Returns the keys of the entries with a graph that an older recorder made, and that no other one replaces."""
    older = {key for key, entry in entries.items() if entry.program and entry.recorder < RECORDER}
    return older - {entry.replaces for entry in entries.values()}


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(f"it does not fit its schema: {error}") from None
