"""Guards as data.

A *path* reaches a value from the frame. Its template is a Python expression in which ``{0}``, ``{1}`` stand for
earlier paths, so ``self.layers[0]`` is three paths, and each is fetched once.

A *pin* stands for an object that Dynamo knew by identity or by value. It holds a fingerprint. When an entry is bound,
the live object at the pin's path must have that fingerprint; from then on, calls are checked against the live object.

A *check* is a test on paths, made on every call. A *fact* is checked once, when the entry is bound: it covers what
Dynamo assumes never to change within a process.
"""

from __future__ import annotations

import enum

from msgspec import Struct


class Path(Struct, frozen=True, array_like=True, gc=False):
    template: str
    parents: tuple[int, ...] = ()
    # The name of the value's type. Nothing is fetched from a value of another type: that could run or consume it.
    kind: str = ""


class Hold(enum.IntEnum):
    """How a pin's live object is kept and compared."""

    VALUE = 0
    IDENTITY = 1
    WEAK = 2  # By identity, without keeping a tensor or a model alive.
    VERSION = 3  # A registry: a dict that must not change at all.
    CONTEXT = 4  # A tensor that wraps others, by the context that it is flattened to.


class Pin(Struct, frozen=True, array_like=True, gc=False):
    path: int
    hold: Hold
    fingerprint: str


class Check(Struct, frozen=True, array_like=True, gc=False):
    """Either the first path matches a pin, or ``test`` is true of the paths."""

    paths: tuple[int, ...]
    pin: int = -1
    test: str = ""
    # For messages: the value that the test expects of its one path, where it is that simple.
    expected: str = ""


class TensorCheck(Struct, frozen=True, array_like=True, gc=False):
    path: int
    dtype: str
    device: str
    requires_grad: bool
    dispatch_keys: int
    # None stands for a dynamic size, which the shape checks constrain.
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    # Dimensions marked by mark_dynamic and its like.
    marks: dict[str, list[str]]
    is_argument: bool
    kind: str


class Probe(enum.IntEnum):
    """What a fact fingerprints."""

    FUNCTION = 0  # A traced function: code, defaults and module.
    OPAQUE = 1  # A callable that Dynamo did not trace, and all that it can read.
    RESULT = 2  # A value that Dynamo computed once and took as a constant.
    OPERATOR = 3  # A custom operator, by name: schema, fake and backward.
    CLASS = 4  # All that a class and its bases define.
    SHAPE = 5  # An object whose parts have paths of their own: its type, its length and which attributes it has.
    WHOLE = 6  # All the data that an object holds, at any depth.
    ORDER = 7  # The keys of a dict, or the members of a set, in order.
    ANSWER = 8  # What a hook such as __getattr__ returned when Dynamo ran it.
    VALUES = 9  # The numbers in a weight that is frozen into the graph.


class Fact(Struct, frozen=True, array_like=True, gc=False):
    path: int
    probe: Probe
    fingerprint: str


class Import(Struct, frozen=True, array_like=True, gc=False):
    """An import statement of the traced code. Dynamo ran it while it traced, so binding has to."""

    module: str
    names: tuple[str, ...]
    # The checks on what the code had read by then. They say whether it would get as far as the import again.
    after: tuple[int, ...]


class Guards(Struct, frozen=True):
    paths: list[Path]
    pins: list[Pin]
    checks: list[Check]
    tensors: list[TensorCheck]
    # Tests on sizes. They are valid only once the tensors have passed.
    shapes: list[Check]
    facts: list[Fact]
    # Paths of objects that have an identity, each with the first of these paths that reaches the same object.
    sharing: list[tuple[int, int]]
    # Modules that a path leads through, and that binding may import for it.
    imports: list[str]
    # Marshalled code of all the per-call checks as one function. Compiling it anew would cost a large model 0.1 s.
    compiled: bytes = b""
    # The CRC-32 of each name and string in the trace. Only attributes with these names can have been looked for.
    names: list[int] = []
    import_statements: list[Import] = []


class Parts(Struct, frozen=True, array_like=True, gc=False):
    """What one fingerprint was made of. Read only to explain a miss."""

    label: str
    parts: dict[str, str]
