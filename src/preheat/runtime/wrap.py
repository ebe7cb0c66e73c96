"""Wraps functions, methods, classes and modules so that their frames reach a region."""

from __future__ import annotations

import atexit
import copy
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from preheat.errors import PreheatWarning
from preheat.notices import warn_once
from preheat.record.passes import for_stock_compile
from preheat.replay import compat
from preheat.replay.fingerprint import is_torch_name, name_of
from preheat.replay.trampoline import through_own_frame
from preheat.runtime.compiled_module import CompiledModule
from preheat.runtime.install import stock_compile
from preheat.runtime.observers import Top, thread
from preheat.runtime.region import Region, mark_top, stance

_OUR_STANCES = ("default", "eager_on_recompile", "fail_on_recompile")
_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl")
_never_called: dict[object, str] = {}


def _unwrapped(function: Any) -> Any:
    """Compiling something that is compiled, or disabled, starts again from what is inside."""
    if isinstance(function, torch.nn.Module):
        return (
            _unwrapped(function._orig_mod)
            if "_orig_mod" in function._modules and "dynamo_ctx" in vars(function)
            else function
        )
    while getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        function = function._torchdynamo_orig_callable
    if getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils":
        return getattr(function, "__wrapped__", function) if function.__code__.co_name == "inner" else function
    return function


def _has_traceable_frame(function: Any) -> bool:
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if not isinstance(function, types.FunctionType):
        return False
    home = str(function.__globals__.get("__name__"))
    return not is_torch_name(home) and home.partition(".")[0] not in sys.stdlib_module_names | {"numpy", "preheat"}


def _entry_point(target: Any) -> tuple[Any, Top | None]:
    """What to call so that Dynamo meets a frame that it traces, and that frame."""
    module: Any = target if isinstance(target, torch.nn.Module) else None
    if getattr(target, "__name__", None) in _MODULE_CALLS:
        module = getattr(target, "__self__", None)
        if module is None:
            return target, None
    first: Any = _unwrapped(module.forward) if module is not None else target
    if _has_traceable_frame(first):
        if module is None:
            mark_top(target.__code__)
        top = Top(first.__func__, [first.__self__]) if isinstance(first, types.MethodType) else Top(first, ())
        return target.__call__ if target is module else target, top
    call: Any = through_own_frame(target)
    mark_top(call.__code__)
    return call, Top(call, ())


def _is_being_traced() -> bool:
    return bool(
        torch._C._is_tracing() or torch.compiler.is_exporting() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


class Context:
    """Wraps things for one region. It is what a compiled module keeps as its ``dynamo_ctx``."""

    def __init__(self, arguments: Mapping[str, Any], on_miss: str | None) -> None:
        self.region = Region.of(arguments, on_miss)

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.region.arguments, self.region.chosen_on_miss)

    def __deepcopy__(self, memo: Any) -> Context:
        return self

    def wrap(self, model: Any) -> Any:
        model = _unwrapped(model)
        if isinstance(model, staticmethod | classmethod):
            return type(model)(self(model.__func__))
        if isinstance(model, type):
            for name in ("__call__", "_call_impl") if issubclass(model, torch.nn.Module) else ("__call__",):
                setattr(model, name, self(getattr(model, name)))
            return model
        if not isinstance(model, torch.nn.Module):
            return self(model)
        if hasattr(model, "_initialize_hook"):
            import torch._dynamo as _  # noqa: F401  (Only torch's own class sets up a lazy module.)
        dynamo = compat.loaded("torch._dynamo")
        compiled = (dynamo.OptimizedModule if dynamo else CompiledModule)(model, self)
        marks = {"_torchdynamo_orig_callable": model.forward, "_torchdynamo_wrapper_id": id(compiled)}
        compiled.__dict__.update(marks, get_compiler_config=self.compiler_config)
        return compiled

    def compiler_config(self) -> Any:
        return self.region.compiler().config()

    def __call__(self, function: Any) -> Callable[..., Any]:
        target = _unwrapped(function)
        if not callable(target):
            raise TypeError(f"torch.compile needs a function or a module, and got {type(target).__name__}")
        region, (entry, top) = self.region, _entry_point(target)
        set_eval_frame = compat.eval_frame.set_eval_frame
        stock = functools.cache(lambda: stock_compile()(target, **for_stock_compile(copy.deepcopy(region.arguments))))
        token = _expect_a_call(target)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            prior = set_eval_frame(None)
            try:
                if _never_called:
                    _never_called.pop(token, None)
                if stance() not in _OUR_STANCES or _is_being_traced():
                    return stock()(*args, **kwargs)
                if top is None:
                    pass
                elif (session := thread.session) is None:
                    top.record(args, kwargs)
                else:
                    session.arrive(top, region, entry, args, kwargs)
                set_eval_frame(region)
                return entry(*args, **kwargs)
            finally:
                set_eval_frame(prior)

        compat.never_compile(compiled.__code__)
        if not isinstance(target, torch.nn.Module):
            functools.update_wrapper(compiled, target)
        else:
            compiled.__wrapped__ = target.__call__  # type: ignore[attr-defined]
        # Dynamo and other libraries know a compiled function by these.
        vars(compiled).update(
            _torchdynamo_inline=entry,
            _torchdynamo_orig_callable=target.__call__ if isinstance(target, torch.nn.Module) else target,
            _torchdynamo_wrapper_id=id(compiled),
            _is_torch_compile=True,
            get_compiler_config=self.compiler_config,
            aot_compile=lambda inputs: stock().aot_compile(inputs),
        )
        return compiled


def _expect_a_call(target: Any) -> object:
    """Libraries compile functions in case they are needed. A module or the user's own function is meant to run."""
    owner = getattr(target, "__self__", target)
    token = object()
    if isinstance(owner, torch.nn.Module):
        token = id(owner)
        _never_called[token] = type(owner).__name__
    elif "site-packages" not in getattr(getattr(target, "__code__", None), "co_filename", "site-packages"):
        token = id(target.__code__)
        _never_called[token] = name_of(getattr(target, "__func__", target)).removeprefix("__main__.")
    return token


@atexit.register
def _report_never_called() -> None:
    processes = sys.modules.get("multiprocessing")
    if not _never_called or hasattr(sys, "last_value") or (processes and processes.parent_process()):
        return
    names = ", ".join(sorted(set(_never_called.values())))
    try:
        warn_once(
            "never called",
            f"{names} was compiled but never called. A module's other methods, such as generate() or encode(), "
            "call the original; compile its forward, or use model.compile()",
        )
    except PreheatWarning as warning:
        print(warning, file=sys.stderr)
