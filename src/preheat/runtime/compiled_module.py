"""A compiled module, for a process that has not imported Dynamo and so has no ``OptimizedModule``."""

from __future__ import annotations

from typing import Any

import torch

from preheat.compat import dynamo_if_loaded
from preheat.runtime import pickling

_OWN = frozenset({"_orig_mod", "dynamo_ctx", "forward", "get_compiler_config"})


def _rebuild(module: torch.nn.Module, context: Any) -> Any:
    """Is named by the pickles of the first release."""
    return context.wrap(module)


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Holds the original as ``_orig_mod``, and hands every other attribute on to it."""

    _super_module_initialized = True

    def __init__(self, original: torch.nn.Module, context: Any) -> None:
        self.__dict__.update(vars(torch.nn.Module()), dynamo_ctx=context, forward=context(original))
        self._modules["_orig_mod"] = original

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # Trainers test with isinstance, and import Dynamo to do so.
        return dynamo_if_loaded.module_class() or CompiledModule

    @property
    def training(self) -> bool:
        return bool(self._orig_mod.training)

    def __getattr__(self, name: str) -> Any:
        original = self._modules["_orig_mod"]
        return original if name == "_orig_mod" else getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or (name != "training" and hasattr(CompiledModule, name)):
            torch.nn.Module.__setattr__(self, name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN or hasattr(CompiledModule, name):
            torch.nn.Module.__delattr__(self, name)
        else:
            delattr(self._orig_mod, name)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._orig_mod), *_OWN})

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pickling.reduced(self)


# Programs also know a compiled module by the name of its class, and a module's text shows it.
CompiledModule.__name__ = "OptimizedModule"
