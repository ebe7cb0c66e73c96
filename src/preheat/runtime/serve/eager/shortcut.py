"""Answers a repeated miss of a compiled function's own frame before torch's evaluator sees it.

The evaluator would first try every loaded variant, and it saves Python's random state around each callback.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from preheat import lazy
from preheat.runtime.observe.calls import EntryFrame


class _Frame:
    """The frame that a call would have."""

    __slots__ = ("closure", "f_builtins", "f_code", "f_globals", "f_locals")

    def __init__(self, function: Any, local: dict[str, Any]) -> None:
        self.f_code = function.__code__
        self.f_globals = function.__globals__
        self.f_builtins = function.__builtins__
        self.closure = function.__closure__ or ()
        self.f_locals = local


class Shortcut:
    """``module`` is the one whose ``forward`` the call leads to, if any. ``is_repeat`` says if a frame has missed."""

    def __init__(self, top: EntryFrame, module: Any, is_repeat: Callable[[Any], bool]) -> None:
        self._module, self._forward = module, getattr(module, "forward", None)
        self._function = top.function
        self._owner = tuple(top.owner)
        self._is_repeat = is_repeat

    @lazy.attribute
    def _bind(self) -> Any:
        """A function with the same parameters and cells, which returns the locals that the frame would start with."""
        code = self._function.__code__
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        names = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred], *code.co_freevars]
        bare = types.FunctionType(code, {}, closure=self._function.__closure__)
        items = ", ".join(f"{name!r}: {name}" for name in names)
        scope: dict[str, Any] = {}
        source = f"def bind{inspect.signature(bare)}: return {{{items}}}"
        exec(f"def outer({', '.join(code.co_freevars)}):\n    {source}\n    return bind", scope)
        inner = scope["outer"](*code.co_freevars).__code__
        cells = dict(zip(code.co_freevars, self._function.__closure__ or (), strict=True))
        return types.FunctionType(inner, {}, closure=tuple(cells[name] for name in inner.co_freevars))

    def applies(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self._module is not None and getattr(self._module, "forward", None) != self._forward:
            return False
        function = self._function
        try:
            bind = self._bind
            bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            local = bind(*self._owner, *args, **kwargs)
        except (TypeError, NameError, SyntaxError):  # The call itself raises, if its arguments are at fault.
            return False
        return self._is_repeat(_Frame(function, local))
