"""A stand-in GPU, on which the CUDA build of torch compiles, tunes and runs kernels. See docs/gpu.md.

These variables describe it:

    STANDIN_CC, STANDIN_SMS    compute capability (90) and multiprocessors (132)
    STANDIN_DEVICES            how many there are (1)
    STANDIN_NAME               the model
    STANDIN_DRIVER             the driver's CUDA version (13020)
    STANDIN_SEED               changes the made-up timings, and so the winners of autotuning
"""

import subprocess
import sysconfig
from pathlib import Path


def build(folder):
    """Builds the driver, with headers from the installed wheels. Returns the variables that make a process use it."""
    site, library = Path(sysconfig.get_path("purelib")), folder / "libcuda.so.1"
    headers = [*site.glob("nvidia/cu*/include"), site / "triton/backends/nvidia/include"]
    flags = ["-std=gnu11", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{each}" for each in headers)]
    subprocess.run(["gcc", *flags, "-o", library, Path(__file__).with_name("driver.c"), "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder)}


def install():
    """Makes launches and torch's operators compute values. It imports neither Triton, Dynamo nor Inductor."""
    import torch

    from standin import launches, operators

    frames = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in (*launches.install(), *operators.install()):
        frames.set_code_exec_strategy(function.__code__, never)
