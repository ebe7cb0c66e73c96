"""Runs each job in a fork of a process that has imported torch and has never used preheat.

To preheat a fork is a new process, at a tenth of the cost. Jobs and exit codes are lines of JSON.
With the argument `dynamo`, the process also has Dynamo and Inductor ready to compile.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import traceback

import torch

# Every fork would import these for itself.
DEPENDENCIES = ("msgspec", "zstandard", "filelock", "platformdirs")


def warm_up():
    """Has Dynamo and Inductor do what they do once in a process, which is most of the cost of a small compile."""
    # A hit in torch's caches, which all servers share, would skip most of that.
    with (
        importlib.import_module("torch._inductor.config").patch(fx_graph_cache=False),
        importlib.import_module("torch._functorch.config").patch(enable_autograd_cache=False),
    ):
        weight = torch.ones(2, 2)
        torch.compile(lambda x: (x @ x).sin())(weight)
        # No gradients: a CUDA build of torch refuses a backward in a fork of a process that has run or traced one.
        torch.compile(lambda x, y: (x @ y).erfc().sum(0), dynamic=True)(torch.ones(3, 2), weight)
    torch.testing.assert_close(weight, weight)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def run(job):
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(job[name], os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    if not job["compiler"] and (cpp_builder := sys.modules.get("torch._inductor.cpp_builder")):
        cpp_builder.cpp_compiler_search.cache_clear()
    sys.path[0], sys.argv, sys.dont_write_bytecode = job["folder"], job["argv"], True
    import preheat

    preheat.install()
    runpy.run_path(os.path.abspath(job["argv"][0]), run_name="__main__")
    # A fork ends without atexit.
    preheat.flush()


def serve():
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 1
            try:
                run(json.loads(line))
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    gc.disable()
    for name in DEPENDENCIES:
        importlib.import_module(name)
    if "dynamo" in sys.argv:
        warm_up()
    # A fork that looked for garbage among all these objects would also have to copy their pages.
    gc.collect()
    gc.freeze()
    gc.enable()
    serve()
    # Triton would report the frozen objects as leaks.
    os._exit(0)
