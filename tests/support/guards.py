"""Made-up frames and guards, for tests of binding that need no trace."""

import builtins
import types

from msgspec import structs

from preheat.entry.guards import Check, Guards, Path, Pin, TensorCheck
from preheat.entry.records import Body
from preheat.record.guards.checker import compile_checks
from preheat.replay.guards import bind
from preheat.replay.identity.fingerprint import Fingerprinter


def frame(scope=None, **local):
    """Returns a frame with these globals and locals."""
    scope = {} if scope is None else scope
    return types.SimpleNamespace(f_locals=local, f_globals=scope, f_builtins=vars(builtins), closure=())


def local(name, kind=""):
    return Path(f"L[{name!r}]", kind=kind)


def tensor_check(path, tensor, **changes):
    """Returns the check that a static trace of this tensor would store."""
    check = TensorCheck(
        path=path,
        dtype=str(tensor.dtype),
        device=str(tensor.device),
        requires_grad=tensor.requires_grad,
        dispatch_keys=bind.dispatch_keys(tensor),
        sizes=tuple(tensor.shape),
        strides=tensor.stride(),
        marks={},
        is_argument=True,
        kind=bind.tensor_kind(tensor),
    )
    return structs.replace(check, **changes)


def pinned(path, hold, value):
    """Returns the fields of guards whose only pin is ``value``."""
    fingerprint = bind.pin_fingerprint(Fingerprinter(), hold, value)
    return {"pins": [Pin(path, hold, fingerprint)], "checks": [Check((path,), pin=0)]}


def guards(*paths, **fields):
    empty = {name: [] for name in ("pins", "checks", "tensors", "shapes", "facts", "sharing", "imports")}
    made = Guards(paths=list(paths), **empty | fields)
    return structs.replace(made, compiled=compile_checks(made))


def bound(guards, frame, **fields):
    return bind.bind(Body(guards, **fields), frame, Fingerprinter())
