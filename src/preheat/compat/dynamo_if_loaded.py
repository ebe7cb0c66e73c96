"""Reads and updates Dynamo's state if the program has imported Dynamo, so that the warm path need not."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from preheat import process
from preheat.compat import imports

if TYPE_CHECKING:
    from preheat.compat.evaluator import Frame

PACKAGE = "torch._dynamo"
SETTINGS = "torch._dynamo.config"
# Rewritten bytecode calls small functions of this module.
UTILITIES = "torch._dynamo.utils"
# Dynamo starts from a function of this module when it is given one of torch's own layers.
STAND_INS = "torch._dynamo.external_utils"
EVALUATION = "torch._dynamo.eval_frame"
MUTATION_GUARD = "torch._dynamo.mutation_guard"
# Dynamo traces these Python versions of built-in functions in their place.
POLYFILLS = "torch._dynamo.polyfills"
GRAPH_TREES = "torch._inductor.cudagraph_trees"
# How the names begin under which Dynamo keeps compiled graphs in a module's globals.
GRAPH_PREFIX = "__compiled_fn"
_RULES = "torch._dynamo.trace_rules"
_RULE_TABLES = (
    *("_allowed_callable_ids", "_disallowed_callable_ids"),
    *("_nonstrict_trace_callable_ids", "_leaf_function_ids"),
)
# Dynamo starts no trace in these packages, nor in most of torch.
SKIPPED_LIBRARIES = frozenset({"networkx", "numpy", "onnx", "onnxruntime", "pandas", "sklearn", "tqdm", "xarray"})


def is_loaded() -> bool:
    return imports.loaded(PACKAGE) is not None


def when_loaded(action: Callable[[], None]) -> None:
    imports.after_import(PACKAGE, action)


def load() -> None:
    importlib.import_module(PACKAGE)


def setting(name: str) -> Any:
    """Returns one of Dynamo's settings, or None if they have not been imported and so have their defaults."""
    return getattr(imports.loaded(SETTINGS), name, None)


def never_traces(frame: Frame) -> bool | None:
    """Returns whether Dynamo's rules keep it out of a frame's code, or None if Dynamo has not been imported."""
    if not is_loaded():
        return None
    rules = sys.modules[_RULES]
    takes_frame = "frame" in rules.check.__code__.co_varnames
    return bool(rules.check(frame.f_code, **({"frame": frame} if takes_frame else {})))


def code_being_traced() -> CodeType | None:
    """Returns the code of the frame that this thread is compiling, if it is compiling one."""
    held = getattr(imports.loaded("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(getattr(held, "current_tx", None), "f_code", None)


def context_of(compiled: Any) -> Any:
    """Returns Dynamo's context of what torch.compile has returned, or None."""
    if type(compiled) is not FunctionType:
        return getattr(compiled, "__dict__", {}).get("dynamo_ctx")
    cell = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True)).get("self")
    return cell and cell.cell_contents


def contexts_in(stack: Iterable[FrameType]) -> list[Any]:
    """Returns Dynamo's context of the innermost of torch's compiled functions on a stack, if there is one."""
    wrappers = (it for it in stack if it.f_code.co_name == "compile_wrapper" and it.f_globals["__name__"] == EVALUATION)
    return [frame.f_locals["self"] for frame in itertools.islice(wrappers, 1)]


def stance() -> str:
    """Returns what ``torch.compiler.set_stance`` has chosen."""
    chosen = getattr(sys.modules.get(EVALUATION), "_stance", None)
    return "default" if chosen is None else "forced back end" if chosen.backend is not None else str(chosen.stance)


def raises_at_graph_breaks() -> bool:
    """Returns whether ``torch._dynamo.error_on_graph_break`` is in force."""
    return bool(getattr(imports.loaded(UTILITIES), "_error_on_graph_break", False))


def default_back_end() -> Any:
    registry = imports.loaded("torch._dynamo.backends.registry")
    # Earlier versions have no way to set one.
    return registry.get_default_backend() if hasattr(registry, "get_default_backend") else None


def is_bisecting() -> bool:
    """Returns whether torch's bisector chooses the back end: by a variable, or from this process."""
    bisector = imports.loaded("torch._inductor.compiler_bisector")
    return bool(bisector.CompilerBisector.get_backend() if bisector else os.environ.get("TORCH_BISECT_BACKEND"))


def is_held_by_lost_thread() -> bool:
    """Returns whether Dynamo can never run in this new fork, since another thread was importing it or compiling."""
    if not is_loaded():
        return PACKAGE in sys.modules
    lock = sys.modules["torch._dynamo.convert_frame"].compile_lock
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free


def has_artifacts() -> bool:
    """Returns whether torch's ``save_cache_artifacts`` has anything to save."""
    manager = getattr(imports.loaded("torch.compiler._cache"), "CacheArtifactManager", None)
    return bool(manager and manager._seen_artifacts)


def finds_compiler() -> bool | None:
    """Returns whether Inductor finds a C++ compiler, or None if Inductor has not been imported."""
    if (builder := imports.loaded("torch._inductor.cpp_builder")) is None:
        return None
    try:
        builder.get_cpp_compiler()
    except (importlib.import_module("torch._inductor.exc").InvalidCxxCompiler, OSError):
        return False
    return True


def compile_on_one_thread() -> None:
    """Keeps Inductor from starting threads and processes of its own to compile in, whenever it is imported."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if (settings := imports.loaded("torch._inductor.config")) is not None:
        settings.compile_threads = 1


def module_class() -> Any:
    """Returns the class of torch's own compiled modules, or None."""
    return getattr(imports.loaded(PACKAGE), "OptimizedModule", None)


def note_code(code: CodeType) -> None:
    """Makes ``torch.compiler.reset()`` clear a code object's variants. Dynamo must be loaded."""
    sys.modules["torch._dynamo.convert_frame"].input_codes.add(code)


def note_origin(rewritten: CodeType, code: CodeType) -> None:
    """Tells Dynamo which code a variant was made from. It asks whenever it compiles that code again."""
    if (utilities := sys.modules.get(UTILITIES)) is not None and hasattr(utilities, "orig_code_map"):
        utilities.orig_code_map[rewritten] = code


def rewritten_code() -> Container[CodeType]:
    return getattr(imports.loaded(UTILITIES), "orig_code_map", ())


def resumed_code(code: CodeType) -> CodeType | None:
    """Returns the code that one of Dynamo's resume functions continues, or None for any other code."""
    resuming = imports.loaded("torch._dynamo.resume_execution")
    metadata = resuming and resuming.ContinueExecutionCache.generated_code_metadata.get(code)
    return metadata.code if metadata else None


@process.once
def prepare_optimizers() -> None:
    """Keeps Dynamo out of parts of the optimizers, as torch.compile does when it is called. Dynamo must be loaded."""
    distribution = sys.modules["torch"].distributions.Distribution
    validates = distribution._validate_args
    sys.modules[EVALUATION].TorchPatcher.patch()
    distribution.set_default_validate_args(validates)


def begin_step() -> None:
    """Tells CUDA graphs that a new call has begun, so that they may reuse the memory of the last call's outputs."""
    sys.modules[MUTATION_GUARD].GenerationTracker.generation += 1


@contextlib.contextmanager
def within_step() -> Iterator[None]:
    """Undoes a ``begin_step`` that Dynamo makes in the block. In the middle of a call, outputs are still needed."""
    tracker = sys.modules[MUTATION_GUARD].GenerationTracker
    before = tracker.generation
    yield
    if GRAPH_TREES in sys.modules:
        tracker.generation = before


def bytecode_hooks() -> list[Any]:
    return list(getattr(imports.loaded("torch._dynamo.convert_frame"), "_bytecode_hooks", {}).values())


def rules_for(target: object) -> list[str]:
    """Returns the names of the tables that ``allow_in_graph`` and its like have put a function or class in."""
    rules = imports.loaded(_RULES)
    return [name for name in _RULE_TABLES if id(target) in getattr(rules, name, ())]


def add_rule(table: str, target: object) -> None:
    getattr(importlib.import_module(_RULES), table).add(id(target))


def graphs_traced() -> int:
    counters = getattr(sys.modules.get(UTILITIES), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def graph_breaks() -> list[Any]:
    """Returns Dynamo's own list of graph breaks, each with a ``reason`` and a ``user_stack``."""
    return list(getattr(imports.loaded("torch._dynamo.output_graph"), "graph_break_reasons", ()))


def graph_globals() -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the scope and name of each global in which Dynamo keeps a graph that it has compiled."""
    utilities = imports.loaded(UTILITIES)
    for hooks in list(utilities.CleanupManager.instance.values.values()) if utilities else ():
        for hook in hooks:
            name, scope = getattr(hook, "name", ""), getattr(hook, "scope", {})
            if name.startswith(GRAPH_PREFIX) and name in scope:
                yield scope, name
