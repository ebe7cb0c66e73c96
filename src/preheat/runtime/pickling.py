"""Pickles a compiled module so that it loads where preheat is absent, as torch's own would."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch


class _Result:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Compile:
    """Compiles a copy of a module as its original was.

    Unpickled, it is preheat's ``compile`` if the process has imported preheat, and torch's if not.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __call__(self, module: torch.nn.Module) -> Any:
        return self._context.wrap(module)

    def __reduce__(self) -> tuple[Any, ...]:
        modules = _Result(getattr, _Result(importlib.import_module, "sys"), "modules")
        package = _Result(dict.get, modules, "preheat", _Result(importlib.import_module, "torch"))
        # Called with no model, either function returns a decorator.
        return operator.methodcaller("compile", **self._context.arguments), (package,)


def _with_hooks(context: Any, module: torch.nn.Module, hooks: dict[str, Any]) -> Any:
    compiled = context.wrap(module)
    vars(compiled).update(hooks)
    return compiled


def reduced(compiled: torch.nn.Module) -> tuple[Any, ...]:
    """Returns what ``__reduce_ex__`` should for a compiled module, of torch's class or of ours."""
    context, original = compiled.dynamo_ctx, compiled._orig_mod
    hooks = {name: table for name, table in vars(compiled).items() if "hook" in name and table}
    if hooks or context.needs_preheat:
        return _with_hooks, (context, original, hooks)
    return _Compile(context), (original,)
