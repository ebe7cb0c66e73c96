"""Finds what a graph's C++ kernels take for granted about the process that runs them.

Under ``cpp.dynamic_threads``, Inductor's loops and reductions ask OpenMP for the thread count when they run. Its
templates (flex attention, the matrix products of max-autotune) have the count written in, and flex attention sizes its
scratch memory by it. So only a kernel of plain loops is taken to fit any count.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch._inductor.output_code import CompiledFxGraph

from preheat.compat import patches
from preheat.entry.target import Target
from preheat.record.cpu import vectors

# What a generated module calls to build C++: under `cpp_wrapper` for the whole graph, and else for each kernel.
BUILDS_WHOLE_GRAPH = "CppWrapperCodeCache.load_pybinding"
BUILDS_CPP = (BUILDS_WHOLE_GRAPH, "async_compile.cpp_pybinding")
_INCLUDE = re.compile(r"^\s*#\s*include\s*[<\"](.*?)[>\"]", flags=re.M)
_FIRST_HEADER = "torch/csrc/inductor/cpp_prefix.h"
# Plain loops include the second of these when they are profiled. Every template includes more.
_HEADERS_OF_PLAIN_LOOPS = {_FIRST_HEADER, "torch/csrc/inductor/aoti_runtime/utils.h"}
# The symbol at::get_thread_num, by which a template finds a thread's scratch memory.
_USES_SCRATCH = b"_ZN2at14get_thread_numEv"
# oneDNN's matrix product, or the encoding of TDPFP16PS, which is the one instruction of amx_fp16.
_MAY_USE_AMX_FP16 = re.compile(rb"brgemm|\xc4\xe2[\x43\x4b\x53\x5b\x63\x6b\x73\x7b]\x5c[\xc0-\xff]")


@dataclass
class Assumptions:
    thread_count: bool = False
    # Why the kernels were generated for a lesser instruction set, if they were.
    failed_probe: str = ""


@contextlib.contextmanager
def watching(probes: bool) -> Iterator[Assumptions]:
    """Yields the assumptions of the modules that Inductor finishes in the block. They are filled in as it goes."""
    found = Assumptions()
    finish = CompiledFxGraph.post_compile

    def finishing(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if any(call in graph.source_code for call in BUILDS_CPP):
            headers: Iterable[str] = _INCLUDE.findall(graph.source_code)
            if BUILDS_WHOLE_GRAPH in graph.source_code:
                # Its kernels come after the wrapper, which has headers of its own.
                headers = itertools.dropwhile(_FIRST_HEADER.__ne__, headers)
            found.thread_count |= not _HEADERS_OF_PLAIN_LOOPS.issuperset(headers)
            if probes:
                found.failed_probe = found.failed_probe or vectors.failure()
        return finish(graph, *args, **kwargs)

    with patches.FINISH_MODULE.replaced(finishing):
        yield found


def are_unrecorded(target: Target, binaries: Iterable[bytes]) -> bool:
    """Returns whether stored kernels may need something that their target, from an older release, leaves out.

    Only templates do, and a newer target names a thread count for each of those.
    """
    is_portable, has_amx = target.label != "native", "amx_tile" in target.cpu
    if target.threads or not (is_portable or has_amx):
        return False
    kernels = (each for each in binaries if each.startswith(b"\x7fELF"))
    return any((is_portable and _USES_SCRATCH in it) or (has_amx and _MAY_USE_AMX_FP16.search(it)) for it in kernels)
