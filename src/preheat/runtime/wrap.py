"""Wraps functions, methods, classes and modules so that their frames reach a region."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from preheat import settings
from preheat.compat import dynamo_if_loaded, evaluator
from preheat.compat.stock import stock_compile
from preheat.counters import Counters
from preheat.record.passes import for_stock_compile
from preheat.replay.identity.fingerprint import is_torch_name
from preheat.replay.report_hooks import ReportHooks
from preheat.replay.trampoline import through_own_frame
from preheat.replay.uncalled import Uncalled, expect_a_call
from preheat.runtime import fullgraph, pickling
from preheat.runtime.compiled_module import CompiledModule
from preheat.runtime.observe.calls import EntryFrame
from preheat.runtime.observe.outermost import Outermost
from preheat.runtime.observe.rehearsers import Rehearsers
from preheat.runtime.regions import STANCES, region_for
from preheat.runtime.serve import known_code
from preheat.runtime.serve.eager.shortcut import Shortcut

_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl")


def _unwrapped(function: Any) -> Any:
    """Returns the original inside a compiled or disabled function or module. Compiling it again starts from there."""
    if isinstance(function, torch.nn.Module):
        return (
            _unwrapped(function._orig_mod)
            if "_orig_mod" in function._modules and "dynamo_ctx" in vars(function)
            else function
        )
    while getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        function = function._torchdynamo_orig_callable
    if getattr(function, "__globals__", {}).get("__name__") == dynamo_if_loaded.STAND_INS:
        return getattr(function, "__wrapped__", function) if function.__code__.co_name == "inner" else function
    return function


def _has_traceable_frame(function: Any) -> bool:
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if not isinstance(function, types.FunctionType):
        return False
    home = str(function.__globals__.get("__name__"))
    return not is_torch_name(home) and home.partition(".")[0] not in sys.stdlib_module_names | {"numpy", "preheat"}


def _module_called_by(target: Any) -> Any:
    if getattr(target, "__name__", None) in _MODULE_CALLS:
        return getattr(target, "__self__", None)
    return target if isinstance(target, torch.nn.Module) else None


def _entry_point(target: Any) -> tuple[Any, EntryFrame | None]:
    """Returns what to call so that Dynamo meets a frame that it traces, and that frame."""
    module = _module_called_by(target)
    if module is None and getattr(target, "__name__", None) in _MODULE_CALLS:
        return target, None
    first: Any = _unwrapped(module.forward) if module is not None else target
    if _has_traceable_frame(first):
        if module is None:
            known_code.mark_top(target.__code__)
        top = (
            EntryFrame(first.__func__, [first.__self__])
            if isinstance(first, types.MethodType)
            else EntryFrame(first, ())
        )
        return target.__call__ if target is module else target, top
    call: Any = through_own_frame(target)
    known_code.mark_top(call.__code__)
    return call, EntryFrame(call, ())


def _is_being_traced() -> bool:
    return bool(
        torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        # This thread's compile is running the program's code, such as an allow_in_graph function.
        or torch._guards.TracingContext.try_get()
    )


def _reduce(compiled: weakref.ref[Any], protocol: int) -> tuple[Any, ...]:
    return pickling.reduced(compiled())


class Context:
    """Wraps things for one region. It is what a compiled module keeps as its ``dynamo_ctx``."""

    def __init__(self, arguments: Mapping[str, Any], on_miss: str | None) -> None:
        # As they were given. The region's hold `regions` only where it is on, by argument or by setting.
        self.arguments = arguments
        in_force = dict(arguments)
        if (in_force.pop("regions", None) or settings.current().regions) == "auto":
            in_force["regions"] = "auto"
        self.region = region_for(in_force, on_miss)
        self._on_miss = on_miss
        self.needs_preheat = on_miss is not None or "passes" in arguments or "regions" in arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.arguments, self._on_miss)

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
            # Only torch's own class sets up a lazy module.
            dynamo_if_loaded.load()
        compiled = (dynamo_if_loaded.module_class() or CompiledModule)(model, self)
        marks = {"_torchdynamo_orig_callable": model.forward, "_torchdynamo_wrapper_id": id(compiled)}
        compiled.__dict__.update(marks, get_compiler_config=self.compiler_config)
        if type(compiled) is not CompiledModule:
            # pickle and copy ask the instance. A strong reference would be a cycle, and keep the model alive.
            compiled.__dict__["__reduce_ex__"] = functools.partial(_reduce, weakref.ref(compiled))
        return compiled

    def compiler_config(self) -> Any:
        return self.region.options.compiler.config()

    def __call__(self, function: Any) -> Callable[..., Any]:
        target = _unwrapped(function)
        if not callable(target):
            raise TypeError(f"torch.compile needs a function or a module, and got {type(target).__name__}")
        region, (entry, top) = self.region, _entry_point(target)
        set_eval_frame = evaluator.eval_frame.set_eval_frame
        arguments, rehearsers, uncalled = region.options.arguments, Rehearsers.get(), Uncalled.get().names
        stock = functools.cache(lambda: stock_compile()(target, **for_stock_compile(copy.deepcopy(arguments))))
        token, outer = expect_a_call(target), Outermost.get().of_thread
        shortcut = Shortcut(top, _module_called_by(target), region.is_repeated_miss) if top else None
        was_eager = False
        is_fullgraph = is_unproven = bool(arguments.get("fullgraph"))

        def compiled(*args: Any, **kwargs: Any) -> Any:
            nonlocal was_eager, is_unproven
            prior = set_eval_frame(None)
            try:
                if uncalled:
                    uncalled.pop(token, None)
                if dynamo_if_loaded.stance() not in STANCES or _is_being_traced():
                    return stock()(*args, **kwargs)
                if is_fullgraph and fullgraph.is_kept_from_dynamo():
                    return stock()(*args, **kwargs)
                if dynamo_if_loaded.GRAPH_TREES in sys.modules:
                    dynamo_if_loaded.begin_step()
                if top is None:
                    pass
                elif (rehearser := rehearsers.current()) is None:
                    top.record(args, kwargs)
                else:
                    rehearser.arrive(top, region, entry, args, kwargs)
                is_outermost, counters = outer.call is None, Counters.get()
                is_known_miss = was_eager and shortcut is not None and shortcut.applies(args, kwargs)
                has_returned = False
                try:
                    if is_outermost:
                        outer.call, outer.is_eager = (top, args, kwargs), False
                    if is_known_miss:
                        outer.is_eager = True
                    else:
                        set_eval_frame(region)
                    result = entry(*args, **kwargs)
                    has_returned = True
                finally:
                    if is_outermost:
                        outer.call = None
                        if outer.endings:
                            set_eval_frame(None)
                            outer.end(has_returned)
                was_eager = outer.is_eager
                if is_unproven and not was_eager:
                    set_eval_frame(None)
                    fullgraph.require_a_variant(top, entry)
                    is_unproven = False
                if is_outermost:
                    counters.eager_calls += was_eager
                    counters.compiled_calls += not was_eager
                return result
            finally:
                set_eval_frame(prior)

        evaluator.never_compile(compiled.__code__)
        ReportHooks.get().call_wrapper = compiled.__code__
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
            _isolate_recompiles_id=-1,
            get_compiler_config=self.compiler_config,
            aot_compile=lambda inputs: stock().aot_compile(inputs),
        )
        return compiled
