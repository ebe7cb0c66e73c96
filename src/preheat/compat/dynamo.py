"""Where Dynamo and AOTAutograd differ between the tested versions of torch. Importing it imports both."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import output_graph
from torch._dynamo.bytecode_transformation import cleaned_instructions
from torch._dynamo.resume_execution import ContinueExecutionCache, ResumeFunctionMetadata
from torch._dynamo.variables import VariableTracker, builtin, sets

from preheat.compat import patches

GET_ATTRIBUTE = "var_getattr" if hasattr(VariableTracker, "var_getattr") else "tp_getattro_impl"
# The base classes of the trackers of all built-in functions, and of all sets.
BuiltinTracker = getattr(builtin, "BaseBuiltinVariable", None) or builtin.TypeVariable
SetTracker = getattr(sets, "BaseSetVariable", None) or sets.SetVariable
_REBUILT = ("code", "instructions", "block_target_offset_remap")


def binary_operator(step: Any) -> str:
    """Returns the operator of one of Dynamo's instructions, such as "|", or "" if it is no binary operation."""
    return str(dis._nb_ops[step.arg][1]) if step.opname == "BINARY_OP" else ""  # type: ignore[attr-defined]


def is_resume_code(code: types.CodeType) -> bool:
    return code in ContinueExecutionCache.generated_code_metadata


def resume_metadata(code: types.CodeType) -> dict[str, bool | list[int]]:
    metadata = ContinueExecutionCache.generated_code_metadata[code]
    return {
        each.name: getattr(metadata, each.name) for each in dataclasses.fields(metadata) if each.name not in _REBUILT
    }


def restore_resume_metadata(code: types.CodeType, original: types.CodeType, stored: Mapping[str, Any]) -> None:
    if not is_resume_code(code):
        metadata = ResumeFunctionMetadata(original, cleaned_instructions(original), **stored)
        ContinueExecutionCache.generated_code_metadata[code] = metadata


@contextlib.contextmanager
def without_graph_caches(serialisable: bool) -> Iterator[None]:
    """Keeps torch's own caches of graphs out of a compile. Their keys lack much that decides what a graph computes.

    AOTAutograd can serialise a graph only if its cache is on, so then that cache is kept from reading and writing.
    """
    off = {"enable_remote_autograd_cache": False} | ({} if serialisable else {"enable_autograd_cache": False})
    with (
        torch._functorch.config.patch(off),
        torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        patches.READ_GRAPH_CACHE.replaced(staticmethod(lambda *args, **kwargs: None)),
        patches.WRITE_GRAPH_CACHE.replaced(staticmethod(lambda *args, **kwargs: None)),
    ):
        yield


def is_empty_graph(function: Any) -> bool:
    """Returns True for what later versions call in place of a graph with no calls and no outputs."""
    return function is getattr(output_graph, "noop_graph_call", None)


def saved_inputs(metadata: Any) -> list[int]:
    """Returns which saved tensors are the graph's own inputs. Earlier versions treat them like any other."""
    flags = getattr(metadata, "saved_tensor_is_graph_input", None) or ()
    return [position for position, is_input in enumerate(flags) if is_input]
