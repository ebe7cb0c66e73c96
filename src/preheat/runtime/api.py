"""``preheat.compile``."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

from preheat import process, settings
from preheat.bundle import usage
from preheat.compat import dynamo_if_loaded, version
from preheat.compat.stock import stock_compile
from preheat.counters import Reason
from preheat.entry import target
from preheat.errors import SettingsError
from preheat.host import command_log, events, jobs, unserved
from preheat.notices import warn_once
from preheat.record.passes import for_stock_compile

F = TypeVar("F", bound=Callable[..., Any])
Passes = Sequence[Callable[[Any], Any]]

# The arguments that preheat handles, with the value of each that means "not given".
_HANDLED = {
    "fullgraph": False,
    "dynamic": None,
    "mode": None,
    "options": None,
    "name": None,
    "recompile_limit": None,
    "passes": None,
    "regions": None,
}
_INERT = {"disable": False, "isolate_recompiles": False, "shapes_spec": None, "dynamic_shapes": None}
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _is_off(arguments: dict[str, Any]) -> bool:
    return bool(jobs.is_switched_off() or arguments.get("disable") or torch.compiler.is_exporting())


def _left_to_torch(model: Any, arguments: dict[str, Any]) -> str:
    """Returns why preheat cannot stand in for this call of torch.compile, or "" if it can."""
    backend = arguments.get("backend")
    if backend is None:
        backend = dynamo_if_loaded.default_back_end()
    if backend not in (None, "inductor"):
        return f"its back end is {getattr(backend, '__name__', backend)}, and only Inductor's output is stored"
    for name, value in arguments.items():
        if name != "backend" and name not in _HANDLED and (name not in _INERT or value is not _INERT[name]):
            return f"it was compiled with {name}="
    for name in ("guard_filter_fn", "use_aoti"):
        if (arguments.get("options") or {}).get(name):
            return f"it was compiled with the option {name}"
    for name in ("compiled_autograd", "caching_precompile", "enable_compiler_collectives"):
        if dynamo_if_loaded.setting(name):
            return f"{dynamo_if_loaded.SETTINGS}.{name} is set"
    if dynamo_if_loaded.is_bisecting():
        return "torch's compiler bisector is choosing its back end"
    if os.environ.get("TORCH_COMPILER_COLLECTIVES") == "1" and not dynamo_if_loaded.is_loaded():
        return "TORCH_COMPILER_COLLECTIVES is set"
    if hasattr(model.forward if isinstance(model, torch.nn.Module) else model, "_dynamic_spec"):
        return "it has a @dynamic_spec"
    if isinstance(model, torch.jit.ScriptModule) or not (callable(model) or isinstance(model, classmethod)):
        return f"it is a {type(model).__name__}"
    return ""


@process.once
def _stop_validating_distributions() -> None:
    """Turns off the checks of distributions' arguments, as the first torch.compile does. Traced code reads this."""
    torch.distributions.Distribution.set_default_validate_args(False)


@overload
def compile(
    model: F, *, on_miss: str | None = None, regions: str | None = None, passes: Passes = (), **arguments: Any
) -> F: ...
@overload
def compile(
    model: None = None, *, on_miss: str | None = None, regions: str | None = None, passes: Passes = (), **arguments: Any
) -> Callable[[F], F]: ...
def compile(
    model: Any = None, *, on_miss: str | None = None, regions: str | None = None, passes: Passes = (), **arguments: Any
) -> Any:
    """Works as ``torch.compile`` does, with all its arguments, and serves from the store where an entry fits.

    ``on_miss`` overrides the setting of that name for this model: "compile", "background", "eager" or "error".
    ``regions`` does so too: with "auto", each kind of repeated block is compiled once.
    ``passes`` edit each graph before the back end gets it: see docs/fx.md.
    """
    if on_miss is not None:
        on_miss = str(settings.parse("on_miss", on_miss, "preheat.compile()"))
    if regions is not None:
        arguments["regions"] = settings.parse("regions", regions, "preheat.compile()")
    if passes:
        from preheat.fx.passes import check_passes

        arguments["passes"] = tuple(check_passes(passes))
    if model is None:
        return functools.partial(compile, on_miss=on_miss, **arguments)
    if untested := version.why_untested():
        warn_once("version", f"{untested}, so plain torch.compile is used")
        return stock_compile()(model, **for_stock_compile(arguments))
    if _is_off(arguments) or (arguments.get("mode") is not None and arguments.get("options") is not None):
        return stock_compile()(model, **for_stock_compile(arguments))
    if reason := _left_to_torch(model, arguments):
        compiled = stock_compile()(model, **for_stock_compile(arguments))
        if dynamo_if_loaded.is_loaded():
            from preheat.record.trace import graph_notes

            # A report that begins later needs the figures of this model's graphs too.
            graph_notes.install()
        name = getattr(model, "__qualname__", type(model).__qualname__)
        events.report(events.make(name, None, Reason.UNSUPPORTED, unstored=reason))
        unserved.note_announced(compiled)
        return compiled
    label = settings.current().target
    if missing := sorted(set(target.features_for(label)) - target.cpu_features()):
        raise SettingsError(f"target {label} needs {', '.join(missing)}, which this CPU lacks")
    from preheat.runtime.wrap import Context

    given = {
        name: copy.copy(arguments[name]) for name, unset in _HANDLED.items() if arguments.get(name, unset) != unset
    }
    if given.get("mode") == "default":
        del given["mode"]
    context = Context(given, on_miss)
    # Checking options needs Inductor. Where it is not loaded, the first miss checks them: no entry has bad ones.
    if given.get("mode", "default") not in _MODES or ("options" in given and dynamo_if_loaded.is_loaded()):
        context.compiler_config()
    _stop_validating_distributions()
    jobs.note_caller()
    usage.start()
    if results_file := os.environ.get(command_log.BUILD_VARIABLE):
        from preheat.runtime.ahead import build

        build.start(results_file)
    return context.wrap(model)
