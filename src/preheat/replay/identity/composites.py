"""Reads back the Python kernel of a composite operator, which torch traces through and has no getter for."""

from __future__ import annotations

import gc
import sys
import types
from typing import Any

import torch

from preheat.errors import NotReplayable

_KEY = "CompositeImplicitAutograd"
_STAND_INS: dict[str, Any] = {"int": 0, "float": 0.0, "number": 0, "bool": False, "str": "", "Device": "cpu"}


class _Entered(BaseException):
    """Ends the kernel's call before its first line."""


def _stand_in(kind: Any) -> Any:
    if isinstance(kind, torch.TensorType):
        return torch.empty(0, device="meta")
    return [] if isinstance(kind, torch.ListType) else _STAND_INS.get(str(kind))


def kernel_of(op: Any) -> tuple[types.FunctionType, dict[str, Any]]:
    """Returns the function that the dispatcher calls, and what it is given besides tensors.

    The arguments show what a ``partial`` or a bound method adds to them.
    """
    unreadable = NotReplayable(f"the operator {op.name()} is traced through a kernel that cannot be read back")
    # A kernel in C++ would really run on the stand-ins.
    if f"{op.name().replace('::', '/')}/{_KEY}" not in torch.library._impls:
        raise unreadable
    entered: list[tuple[types.FrameType, dict[str, Any]]] = []

    def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_back is here:
            entered.append((frame, dict(frame.f_locals)))
            raise _Entered

    here, outer, call = sys._getframe(), sys.getprofile(), op._op_dk
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        args = [_stand_in(each.type) for each in op._schema.arguments if not each.kwarg_only]
        kwargs = {each.name: _stand_in(each.type) for each in op._schema.arguments if each.kwarg_only}
        # A profiler that is written in C cannot be put back once it has been set aside.
        if not callable(outer) and outer is not None:
            raise unreadable
        sys.setprofile(on_event)
        try:
            call(getattr(torch._C.DispatchKey, _KEY), *args, **kwargs)
        except (_Entered, Exception):  # If the dispatcher refuses the stand-ins, that is reported below.
            pass
        finally:
            sys.setprofile(outer)
    for frame, given in entered[:1]:
        for function in gc.get_referents(frame):
            if type(function) is types.FunctionType and function.__code__ is frame.f_code:
                leaves = torch.utils._pytree.tree_map_only(torch.Tensor, lambda _: None, given)
                return function, leaves
    raise unreadable
