"""Which vector instruction set Inductor builds for, and whether that is the one that it should.

Inductor *probes* a set by building and loading a test program. It takes any failure, even a Ctrl-C, to mean that the
set is not there, and goes on with a slower one. Such code is right, but in a store it would be slow for everyone.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch._inductor import config, cpp_builder, cpu_vec_isa

from preheat.compat import patches
from preheat.entry import target
from preheat.process import SharedState

_probe_all = cpu_vec_isa.valid_vec_isa_list.__wrapped__
# Inductor's names that are not those of /proc/cpuinfo.
_FLAGS = {"avx512": "avx512f"}
_GCC_WITH_EVERY_SET = 11


def _is_x86() -> bool:
    return target.system() == "linux-x86_64"


def _of_this_cpu() -> list[Any]:
    """Returns the sets that this process could run, best first, with no probe."""
    if not _is_x86():
        with config.patch({"cpp.vec_isa_ok": True}):
            return list(_probe_all())
    features = set(cpu_vec_isa.x86_isa_checker())
    if "amx_tile" in features and not target.obtain_amx():
        features.remove("amx_tile")
    return [isa for isa in cpu_vec_isa.supported_vec_isa_list if features.issuperset(str(isa).split())]


class _Probing(SharedState):
    """Makes the thread that traces and the one that builds the header wait for the same probe."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def after_fork(self) -> None:
        self.lock = threading.Lock()


def _without_atens_headers() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a recent gcc is probed for a set's flags alone, with a program that includes nothing.

    The usual program spends seconds on ATen's vector headers, which only an old compiler may fail to build.
    """
    check = cpu_vec_isa.VecISA.check_build

    def checking(isa: Any, code: str) -> bool:
        is_short = code == cpu_vec_isa.VecISA._avx_code and _gcc_version() >= _GCC_WITH_EVERY_SET
        return bool(check(isa, 'extern "C" void probe() {}' if is_short else code))

    return patches.BUILD_PROBE.replaced(checking)


def _gcc_version() -> int:
    """Returns the major version of the compiler, or 0 if it is no gcc."""
    about = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
    found = re.search(r"gcc[ _]version[ _](\d+)", about)
    return int(found[1]) if found else 0


class TriedOnDemand(Sequence[Any]):
    """The instruction sets that work, best first. Each is probed only when it is asked for."""

    def __init__(self) -> None:
        self._untried = _of_this_cpu()
        self._working: list[Any] = []

    def _first(self, count: float) -> list[Any]:
        with _Probing.get().lock, _without_atens_headers() if self._untried else contextlib.nullcontext():
            while self._untried and len(self._working) < count:
                self._working += filter(None, self._untried[:1])
                del self._untried[0]
        return self._working

    def __getitem__(self, index: Any) -> Any:
        return self._first(index + 1 if isinstance(index, int) and index >= 0 else float("inf"))[index]

    def __bool__(self) -> bool:
        return bool(self._first(1))

    def __len__(self) -> int:
        return len(self._first(float("inf")))


def _wanted() -> Any:
    """Returns the set that Inductor would pick under the present settings if every probe passed."""
    available, none = _of_this_cpu(), cpu_vec_isa.invalid_vec_isa
    if not available or config.cpp.vec_isa_ok is False:
        return none
    if config.cpp.simdlen is None:
        return cpu_vec_isa.get_isa_from_cpu_capability(os.getenv("ATEN_CPU_CAPABILITY"), available, none)
    return next((isa for isa in available if isa.bit_width() == config.cpp.simdlen), none)


def failure() -> str:
    """Returns why code that is built now must not be stored, or "" if the probe has passed."""
    if (wanted := _wanted()) is cpu_vec_isa.invalid_vec_isa:
        return ""
    if (picked := cpu_vec_isa.pick_vec_isa()) and str(picked) == str(wanted):
        return ""
    name = str(wanted).split()[-1]
    return (
        f"the C++ compiler failed its test for this CPU's {name} instructions, or was interrupted, so "
        "the kernels are slower than they could be (use a newer compiler, or a `target` that needs less of it)"
    )


def _forget_probes() -> None:
    cpu_vec_isa.valid_vec_isa_list.cache_clear()
    for kind in {base for isa in _of_this_cpu() for base in type(isa).__mro__}:
        for member in vars(kind).values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


def _rebuilding_broken_programs() -> contextlib.ExitStack:
    """Returns a context in which a test program that does not load is deleted and built again.

    One that was cut short stays in torch's cache, and would fail every later probe.
    """
    check, name = cpu_vec_isa.VecISA.check_build, cpp_builder.CppBuilder.get_target_file_path
    programs: dict[int, str] = {}

    def naming(builder: Any) -> str:
        programs[threading.get_ident()] = path = str(name(builder))
        return path

    def checking(isa: Any, code: str) -> bool:
        programs.pop(threading.get_ident(), None)
        if check(isa, code):
            return True
        try:
            os.unlink(programs[threading.get_ident()])
        except (KeyError, OSError):
            return False
        return bool(check(isa, code))

    stack = contextlib.ExitStack()
    stack.enter_context(patches.NAME_BINARY.replaced(naming))
    stack.enter_context(patches.BUILD_PROBE.replaced(checking))
    return stack


def probe() -> str:
    """Returns the name of the set that Inductor picks. A probe that has failed is run again first."""
    if failure():
        _forget_probes()
        with _rebuilding_broken_programs():
            failure()
    return str(picked if (picked := cpu_vec_isa.pick_vec_isa()) else None)


def _passing(isa: Any) -> Any:
    """Returns a copy of an instruction set that answers as if its probe had passed."""
    twin: Any = object.__new__(type(type(isa).__name__, (type(isa),), {"__bool__": lambda self: True}))
    vars(twin).update(vars(isa))
    return twin


@contextlib.contextmanager
def as_on(cpu: Collection[str]) -> Iterator[None]:
    """Has Inductor pick, with no probe, the set that it would on a CPU with these flags."""
    sets = _of_this_cpu()
    if _is_x86():
        sets = [isa for isa in sets if all(_FLAGS.get(name, name) in cpu for name in str(isa).split())]
    working = list(map(_passing, sets))
    with patches.VECTOR_SETS.replaced(lambda: working):
        yield
