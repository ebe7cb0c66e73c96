"""Decides whether stored guards hold for a frame, and ties them to its live objects."""

from __future__ import annotations

import builtins
import contextlib
import marshal
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from preheat.compat import evaluator
from preheat.compat.evaluator import Frame
from preheat.entry.guards import Check, Guards, Hold, Probe, TensorCheck
from preheat.entry.records import Body
from preheat.errors import NotReplayable
from preheat.replay import subclasses, uncalled
from preheat.replay.guards import helpers, optimizers
from preheat.replay.guards.paths import Unreachable, Values
from preheat.replay.identity import weights
from preheat.replay.identity.fingerprint import Fingerprinter, name_of
from preheat.replay.identity.opaque import opaque, operator
from preheat.replay.identity.outline import Outliner

# The label of the fingerprint of a wrapper's context.
CONTEXT = "the context"
_ROLES = {"_is_param": "nn.Parameter", "_is_buffer": "nn.Buffer"}


@dataclass(frozen=True)
class Bound:
    check: Callable[[dict[str, Any]], bool]
    values: Values


def _context_fingerprint(fingerprints: Fingerprinter, wrapper: Any) -> str:
    context, outliner = subclasses.context_of(wrapper), Outliner(fingerprints)
    parts = {CONTEXT: outliner.whole(context)}
    if type(context) is dict:
        # Only to say which item differs.
        parts = {name: outliner.whole(item) for name, item in context.items() if type(name) is str} | parts
    return fingerprints.composite(wrapper, parts, CONTEXT)


def pin_fingerprint(fingerprints: Fingerprinter, hold: Hold, value: Any) -> str:
    if hold is Hold.CONTEXT:
        return _context_fingerprint(fingerprints, value) if subclasses.is_wrapper(value) else "a plain tensor"
    if hold is Hold.WEAK and subclasses.is_wrapper(value):
        return _wrapper_fingerprint(fingerprints, value)
    return fingerprints.of(helpers.registry_names(value) if hold is Hold.VERSION else value)


def _wrapper_fingerprint(fingerprints: Fingerprinter, value: Any) -> str:
    """Dynamo checks no part of a wrapper that it knows by identity, as it does a frozen weight."""
    if not subclasses.is_wrapper(value):
        return fingerprints.of(value)
    parts = {name: _wrapper_fingerprint(fingerprints, part) for name, part in subclasses.parts_of(value).items()}
    return fingerprints.composite(
        value, parts | {"itself": fingerprints.of(value), CONTEXT: _context_fingerprint(fingerprints, value)}
    )


def fact_fingerprint(outliner: Outliner, probe: Probe, value: Any) -> str:
    fingerprints = outliner.fingerprints
    match probe:
        case Probe.SHAPE:
            return outliner.shape(value)
        case Probe.WHOLE:
            return outliner.whole(value)
        case Probe.ORDER:
            return outliner.order(value)
        case Probe.ANSWER:
            return outliner.answer(value)
        case Probe.FUNCTION:
            return fingerprints.function(value)
        case Probe.OPAQUE:
            return opaque(fingerprints, value)
        case Probe.OPERATOR:
            try:
                return operator(fingerprints, value)
            except AttributeError:
                raise NotReplayable(f"the operator {value} is not defined") from None
        case Probe.VALUES:
            return fingerprints.once("values", value, weights.digest)
        case Probe.RESULT | Probe.CLASS:
            return fingerprints.of(value)


def has_known_layout(tensor: torch.Tensor) -> bool:
    """Returns True for a dense tensor, and for a wrapper, whose inner tensors have checks of their own."""
    return (tensor.layout is torch.strided and not tensor.is_nested) or subclasses.is_wrapper(tensor)


def tensor_differences(expected: TensorCheck, tensor: Any) -> list[tuple[str, str, str]]:
    """Each as (what, now, before)."""
    if not isinstance(tensor, torch.Tensor):
        return [("type", type(tensor).__name__, "Tensor")]
    if not has_known_layout(tensor):
        return [("layout", str(tensor.layout), "dense")]
    pairs = [
        ("type", tensor_kind(tensor), expected.kind),
        ("dtype", str(tensor.dtype), expected.dtype),
        ("device", str(tensor.device), _device_text(tensor, expected.device)),
        ("requires_grad", str(tensor.requires_grad), str(expected.requires_grad)),
    ]
    found = [pair for pair in pairs if pair[1] != pair[2]]
    if not sizes_fit(tensor.shape, expected.sizes):
        found.append(("size", str(list(tensor.shape)), sizes_text(expected.sizes)))
    elif not sizes_fit(tensor.stride(), expected.strides):
        found.append(("strides", str(list(tensor.stride())), sizes_text(expected.strides)))
    if not found and dispatch_keys(tensor) != expected.dispatch_keys:
        found.append(("dispatch keys", str(torch._C._dispatch_keys(tensor)), "other ones"))
    if not helpers.marks_within(tensor, expected.marks):
        found.append(("marked dimensions", str(helpers.marks_of(tensor)), str(expected.marks or "none")))
    return found


def _device_text(tensor: torch.Tensor, stored: str) -> str:
    return f"cuda:{torch.cuda.current_device()}" if stored == "cuda" and tensor.is_cuda else stored


def tensor_kind(tensor: torch.Tensor) -> str:
    """Returns the name of a tensor's class, with the attributes that make Dynamo treat it as another.

    These are the flags of a Parameter or a Buffer, and any that hide a method.
    """
    name, state = name_of(type(tensor)), vars(tensor)
    if not state:
        return name
    if hiding := [key for key in state if hasattr(torch.Tensor, key)]:
        name += f" with its own {', '.join(sorted(hiding))}"
    if type(tensor) is torch.nn.Parameter:
        return name
    return name + "".join(f" as {role}" for flag, role in _ROLES.items() if state.get(flag))


def dispatch_keys(tensor: torch.Tensor) -> int:
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return int((keys - torch._C._dispatch_tls_local_exclude_set()).raw_repr())


def sizes_text(sizes: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def sizes_fit(actual: Sequence[int], expected: Sequence[int | None]) -> bool:
    return len(actual) == len(expected) and all(b is None or a == b for a, b in zip(actual, expected, strict=True))


def sharing(paths: Iterable[int], values: Values) -> list[tuple[int, int]]:
    first: dict[int, int] = {}
    return [(path, first.setdefault(id(values[path]), path)) for path in paths]


def arguments_fit(guards: Guards, frame: Frame) -> bool:
    """The cheap test that rules out most other variants of a frame."""
    values = Values(guards.paths, frame)
    try:
        with torch._C.DisableTorchFunction():
            return not any(tensor_differences(each, values[each.path]) for each in guards.tensors if each.is_argument)
    except Unreachable:
        return False


@contextlib.contextmanager
def optimizers_set_up(body: Body, frame: Frame) -> Iterator[None]:
    """Gives the frame's optimizers the state that the entry's guards speak of, for the block alone."""
    values = Values(body.guards.paths, frame, body.guards.imports)
    with contextlib.ExitStack() as undo:
        with torch._C.DisableTorchFunction(), contextlib.suppress(Unreachable):
            for setup in body.optimizer_setup:
                optimizers.set_up(values[setup.path], setup, undo)
        yield


def bind(body: Body, frame: Frame, fingerprints: Fingerprinter) -> Bound | None:
    values = Values(body.guards.paths, frame, body.guards.imports)
    try:
        with torch._C.DisableTorchFunction(), contextlib.ExitStack() as undo:
            if not _run_imports(body.guards, frame):
                return None
            if not all(optimizers.set_up(values[setup.path], setup, undo) for setup in body.optimizer_setup):
                return None
            check = _bind(body.guards, frame, values, fingerprints)
            if check is None or not check(frame.f_locals):
                return None
            undo.pop_all()
            uncalled.note_reached(values.fetched())
            return Bound(check, values)
    except (Unreachable, NotReplayable):
        return None


def _run_imports(guards: Guards, frame: Frame) -> bool:
    """Imports what the traced code imports. Returns False if it would not get that far, or the import fails."""
    # An import can change anything, so what is read before it is not kept.
    values, fingerprints = Values(guards.paths, frame, guards.imports), Fingerprinter()

    def holds(check: Check) -> bool:
        if check.pin < 0:
            return values.passes(check)
        pin = guards.pins[check.pin]
        return pin_fingerprint(fingerprints, pin.hold, values[check.paths[0]]) == pin.fingerprint

    for statement in guards.import_statements:
        module = sys.modules.get(statement.module)
        if module is not None and vars(module).keys() >= set(statement.names):
            continue
        if not all(holds(guards.checks[index]) for index in statement.after):
            return False
        try:
            with evaluator.frames_unwatched():
                __import__(statement.module, fromlist=statement.names)
        except Exception:  # The frame then runs the import itself, and meets the same error.
            return False
    return True


def _bind(guards: Guards, frame: Frame, values: Values, fingerprints: Fingerprinter) -> Callable[..., bool] | None:
    if not all(map(values.passes, guards.shapes)):
        return None
    scope = {**helpers.NAMESPACE, "__builtins__": builtins, "G": frame.f_globals, "B": frame.f_builtins}
    for number, pin in enumerate(guards.pins):
        value = values[pin.path]
        if pin_fingerprint(fingerprints, pin.hold, value) != pin.fingerprint:
            return None
        scope[f"k{number}"] = _HOLDERS[pin.hold](value)
    if sharing([path for path, _ in guards.sharing], values) != guards.sharing:
        return None
    outliner = Outliner(fingerprints, guards.names)
    if any(fact_fingerprint(outliner, fact.probe, values[fact.path]) != fact.fingerprint for fact in guards.facts):
        return None
    if any(tensor_differences(each, values[each.path]) for each in guards.tensors):
        return None
    scope["tensors_fit"] = _tensor_guard(guards.tensors, values)
    scope["arguments_fit"] = _tensor_guard([each for each in guards.tensors if each.is_argument], values)
    return types.FunctionType(marshal.loads(guards.compiled), scope)


_HOLDERS: dict[Hold, Callable[[Any], Any]] = {
    Hold.VALUE: helpers.snapshot,
    Hold.IDENTITY: lambda value: value,
    Hold.WEAK: weakref.ref,
    Hold.VERSION: evaluator.guards.dict_version,
    Hold.CONTEXT: subclasses.context_test,
}


def _tensor_guard(checks: Sequence[TensorCheck], values: Values) -> Any:
    """Checks type, dtype, device, dispatch keys, sizes and strides in C++, and that no tensor is given twice."""
    if not checks:
        return None
    return evaluator.guards.TensorGuards(
        *(values[each.path] for each in checks),
        dynamic_dims_sizes=[list(each.sizes) for each in checks],
        dynamic_dims_strides=[list(each.strides) for each in checks],
    ).check
