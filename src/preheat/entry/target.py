"""What stored code requires of a machine, and whether this one has it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import mmap
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

# Flags that a compiler may use unasked under -march=native. The rest describe the host, not its instructions.
_X86_INSTRUCTIONS = re.compile(r"avx.*|amx.*|apx.*|sse.*|fma4|xop|tbm|adx|gfni|v?pclmulqdq")
_SYMBOL_VERSION = re.compile(rb"\0((?:GLIBC|GLIBCXX|CXXABI)_\d[\d.]*)(?=\0)")
_PR_SVE_GET_VL = 51

# What a reader must know of a target to judge it. One that passed over any of these could run code that does not fit.
KNOWN_REQUIREMENTS = frozenset(
    {
        "threads",
        "sve-length",
        "amx-permission",
        "gpus",
        "subclasses",
        "meshes",
        "freezing",
        "cpp-wrapper",
        "addresses",
        "regions",
        "comprehensions",
    }
)


class Gpu(Struct, frozen=True):
    """What kernels assume of one GPU."""

    # None for the current one.
    index: int | None
    # Both must be equal: a cubin is built for one capability, and Inductor divides work by the count.
    capability: str
    multiprocessors: int
    shared_memory: int


class Target(Struct, frozen=True, omit_defaults=True):
    torch: str
    python: str
    system: str
    cpu: tuple[str, ...] = ()
    # Versions of libc and libstdc++ symbols, such as GLIBCXX_3.4.29.
    libraries: tuple[str, ...] = ()
    # The models that it was built on. Where ``gpus`` is given, this is only shown.
    gpu: str = ""
    label: str = "native"
    # The only thread count that its kernels are fit for, or 0 if they do not say.
    threads: int = 0
    # The length of the SVE vectors that it was built for, or 0.
    sve_bits: int = 0
    gpus: tuple[Gpu, ...] = ()
    # The index that the current GPU must have and the reason for that, or None if the code can move to any.
    current_gpu: int | None = None
    tie: str = ""
    # The least CUDA version that the driver must support, as 13000 for 13.0.
    driver: int = 0
    triton: str = ""
    triton_settings: tuple[str, ...] = ()


def requirements(target: Target) -> list[str]:
    """Returns the names in ``KNOWN_REQUIREMENTS`` that apply to a target."""
    applies = {"amx-permission": "amx_tile" in target.cpu, "sve-length": target.sve_bits, "threads": target.threads}
    applies["gpus"] = bool(target.gpus) or target.current_gpu is not None
    return [name for name, value in applies.items() if value]


@functools.cache
def python_abi() -> str:
    magic = int.from_bytes(importlib.util.MAGIC_NUMBER[:2], "little")
    return f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')} (bytecode {magic})"


@functools.cache
def system() -> str:
    return f"{sys.platform}-{platform.machine()}"


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            line = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        # The features are unknown, so code built here is kept to this very machine.
        return frozenset({f"host:{platform.node()}:{sysconfig.get_platform()}"})
    flags = frozenset(line.partition(":")[2].split())
    if platform.machine() != "x86_64":
        return flags
    return frozenset(flag for flag in flags if flag in _V4 or _X86_INSTRUCTIONS.fullmatch(flag))


def _torch() -> Any:
    """Imports torch late: only a process that is about to run stored code asks what torch knows."""
    return importlib.import_module("torch")


def hidden_features() -> frozenset[str]:
    """Returns the features of this CPU that Linux leaves out of /proc/cpuinfo."""
    return frozenset({"amx_fp16"} if _torch().cpu._is_amx_fp16_supported() else ())


def obtain_amx() -> bool:
    """Asks Linux to let this process use AMX, and returns its answer. Without leave, AMX code dies of SIGILL."""
    return bool(_torch().cpu._init_amx())


def sve_bits() -> int:
    """Returns the length of this thread's SVE vectors, or 0 if it has none."""
    if "sve" not in cpu_features():
        return 0
    import ctypes

    answer: int = ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)
    return (answer & 0xFFFF) * 8 if answer > 0 else 0


def features_for(label: str) -> tuple[str, ...]:
    return tuple(sorted(cpu_features() if label == "native" else LEVELS[label]))


def symbol_versions(binaries: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(sorted({name.decode() for binary in binaries for name in _SYMBOL_VERSION.findall(binary)}))


@functools.cache
def _runtime_libraries() -> frozenset[Path]:
    import ctypes

    try:
        ctypes.CDLL("libstdc++.so.6")
        maps = Path("/proc/self/maps").read_text()
    except OSError:
        return frozenset()
    return frozenset(map(Path, re.findall(r"(/\S*/(?:libc|libm|libstdc\+\+)[.-]\S*)$", maps, flags=re.M)))


@functools.cache
def has_symbol_version(name: str) -> bool:
    libraries = [file for file in _runtime_libraries() if os.access(file, os.R_OK)]
    for library in libraries:
        if ("++" in library.name) == name.startswith("GLIBC_"):
            continue
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(b"\0%b\0" % name.encode()) >= 0:
                return True
    # Where we cannot look, the dynamic loader makes the same check before it runs any of the code.
    return not libraries


def _cpu_shortfall(needs: Target) -> str:
    missing = set(needs.cpu) - cpu_features()
    if "amx_fp16" in missing:
        missing -= hidden_features()
    if missing:
        return f"this CPU lacks {', '.join(sorted(missing))} (the `target` setting builds for other CPUs)"
    if "amx_tile" in needs.cpu and not obtain_amx():
        return "it was built for AMX, and the operating system does not let this process use AMX"
    if needs.sve_bits and needs.sve_bits != sve_bits():
        return f"it was built for SVE vectors of {needs.sve_bits} bits, and here they have {sve_bits()}"
    if "sve" in needs.cpu and not needs.sve_bits:
        # An older record has no length. The same flags mean the same kind of core, whose length is taken to be its own.
        is_full_length = sve_bits() == _torch().cpu.get_capabilities().get("sve_max_length")
        if set(needs.cpu) != cpu_features() or not is_full_length:
            return "it was built on another kind of CPU, and does not say for which length of SVE vectors"
    return ""


def shortfalls(needs: Target, torch_build: str) -> list[str]:
    """Returns why this process's torch, Python, system or CPU cannot run code that was built for ``needs``."""
    pairs = [("torch", needs.torch, torch_build), ("Python", needs.python, python_abi())]
    pairs.append(("system", needs.system, system()))
    found = [f"it was built for {what} {built}, and this is {here}" for what, built, here in pairs if built != here]
    if needs.system != system():
        return found
    if shortfall := _cpu_shortfall(needs):
        found.append(shortfall)
    if needs.threads and needs.threads != (threads := _torch().get_num_threads()):
        found.append(
            f"it has a kernel that is built for a thread count of {needs.threads}, and the count here is {threads}"
        )
    if missing := [name for name in needs.libraries if not has_symbol_version(name)]:
        found.append(f"the system libraries here are too old: they lack {', '.join(missing)}")
    return found
