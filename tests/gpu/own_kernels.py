"""Triton kernels of a program's own. The variable EDIT chooses one thing in them to change."""

import os

import torch
import triton
import triton.language as tl

EDIT = os.environ.get("EDIT")
SCALE = tl.constexpr(3.0 if EDIT == "constant" else 2.0)
SHIFT = 5.0 if EDIT == "argument" else 1.0

if EDIT == "helper":

    @triton.jit
    def helper(x):
        return -x * SCALE
else:

    @triton.jit
    def helper(x):
        return x * SCALE


@triton.jit
def kernel(source, target, count, shift: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, helper(tl.load(source + at, mask=at < count)) + shift, mask=at < count)


tuned = triton.autotune([triton.Config({"BLOCK": size, "shift": SHIFT}) for size in (64, 128)], key=["count"])(kernel)


def expected(x):
    return x * (-1 if EDIT == "helper" else 1) * SCALE.value + SHIFT


def plain(x):
    kernel[(triton.cdiv(x.numel(), 64),)](x, out := torch.empty_like(x), x.numel(), SHIFT, BLOCK=64)
    return out


def autotuned(x):
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out := torch.empty_like(x), x.numel())
    return out


@torch.library.triton_op("own::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(kernel)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), SHIFT, BLOCK=64)
    return out


def in_operator(x):
    return scale(x)
