"""Starts the build of each C++ kernel as soon as its source is generated.

Inductor asks for all of a graph's kernels at the end. In a model of repeated layers they have all appeared by the end
of the first layer, so they can be built while it goes through the rest.
"""

from __future__ import annotations

import ast
import contextlib
from typing import Any

from torch._inductor import async_compile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from preheat.compat import patches
from preheat.notices import logger
from preheat.record.cpu import precompiled_header

_REQUEST = "async_compile.cpp_pybinding"


def starting() -> contextlib.AbstractContextManager[None]:
    define = PythonWrapperCodegen.define_kernel
    waiting: list[str] = []

    def defining(wrapper: Any, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> Any:
        if kernel_body.startswith(f"{_REQUEST}(") and async_compile.get_compile_threads() > 1:
            waiting.append(kernel_body)
        # Until the header is ready, a request would only stand and wait for it.
        while waiting and not precompiled_header.is_under_way():
            try:
                async_compile.AsyncCompile().cpp_pybinding(*ast.literal_eval(waiting.pop(0).removeprefix(_REQUEST)))
            except Exception:  # Inductor's own request meets the same error, and raises it.
                logger.debug("a kernel was not built early", exc_info=True)
        return define(wrapper, kernel_name, kernel_body, *args, **kwargs)

    return patches.DEFINE_KERNEL.replaced(defining)
