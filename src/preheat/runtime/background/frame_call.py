"""A frame that has not begun to run, as a call that a worker can make again."""

from __future__ import annotations

import inspect
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from preheat.runtime.serve.arrival import Arrival


@dataclass(frozen=True)
class FrameCall:
    function: types.FunctionType
    args: list[Any]
    kwargs: dict[str, Any]
    # Whether this is the function that the user compiled, and not one that it calls.
    is_top: bool
    # The arguments of torch.compile.
    options: Mapping[str, Any]

    @classmethod
    def of(cls, arrival: Arrival) -> FrameCall:
        frame = arrival.frame
        code, given = frame.f_code, frame.f_locals
        # Positional parameters come first, then those by keyword only, then *args, and then **kwargs.
        names = iter(code.co_varnames)
        args = [given[next(names)] for _ in range(code.co_argcount)]
        kwargs = {(name := next(names)): given[name] for _ in range(code.co_kwonlyargcount)}
        if code.co_flags & inspect.CO_VARARGS:
            args += given[next(names)]
        if code.co_flags & inspect.CO_VARKEYWORDS:
            kwargs |= given[next(names)]
        function = types.FunctionType(code, frame.f_globals, closure=frame.closure or None)
        return cls(function, args, kwargs, arrival.is_top, arrival.options.arguments)
