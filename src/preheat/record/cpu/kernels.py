"""Keeps C++ kernels in the store one by one, so that a changed graph builds only its new ones."""

from __future__ import annotations

import contextlib
import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch._inductor import config, cpu_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

from preheat import process, settings
from preheat.compat import version
from preheat.entry import target
from preheat.entry.digest import ContentDigest, of_content, of_inputs
from preheat.entry.records import Kernel
from preheat.entry.target import Target
from preheat.errors import NotReplayable, StoreError
from preheat.process import SharedState
from preheat.record.cpu.recipes import RecipeRun
from preheat.replay.devices import machine
from preheat.replay.devices.base import Kernel as LoadedKernel
from preheat.replay.devices.cpu import digest_of, load_kernel
from preheat.store.cache import Cache

# Waits for a kernel's build, and returns the kernel.
Pending = Callable[[], LoadedKernel]

_VECTOR_BITS = {"x86-64-v2": 1, "x86-64-v3": 256, "x86-64-v4": 512}


class _GivenKernels(SharedState):
    """The kernels that Inductor has been given. It keeps them, so a graph may use one that another asked for."""

    def __init__(self) -> None:
        self.by_source: dict[str, LoadedKernel] = {}
        # The CPU flags that each kernel from a store requires.
        self.cpu_needs: dict[ContentDigest, tuple[str, ...]] = {}


def build_settings(label: str = "") -> dict[str, Any]:
    """Returns Inductor's settings for a target, by default the configured one.

    Code for other machines must not assume our thread count.
    """
    label = label or settings.current().target
    if label == "native":
        return {}
    return {"cpp.march": label, "cpp.simdlen": _VECTOR_BITS[label], "cpp.dynamic_threads": True}


def _vector_features() -> set[str]:
    """Returns the CPU flags that Inductor's vector options require. It adds those whatever -march says."""
    asked = set(re.findall(r"-m(\S+)", cpu_vec_isa.pick_vec_isa().build_arch_flags().replace("_", "")))
    plain = {name.replace("-", "") for name in asked}
    return {flag for flag in target.cpu_features() if flag.replace("_", "") in plain}


def _features_built_for(label: str) -> set[str]:
    cpu = set(target.features_for(label))
    if label != "native":
        with config.patch(build_settings(label)):
            cpu |= _vector_features()
    if "amx_tile" not in cpu:
        return cpu
    # Where the system denies AMX, Inductor uses none, so the code must not require it.
    return cpu | target.hidden_features() if target.obtain_amx() else {it for it in cpu if not it.startswith("amx")}


def _target(label: str, cpu: set[str], binaries: list[bytes], fixed_threads: bool) -> Target:
    return Target(
        torch=version.torch_build(),
        python=target.python_abi(),
        system=target.system(),
        cpu=tuple(sorted(cpu)),
        libraries=target.symbol_versions(binaries),
        label=label,
        threads=torch.get_num_threads() if fixed_threads else 0,
        sve_bits=target.sve_bits() if "sve" in cpu else 0,
    )


def current_target(binaries: list[bytes], fixed_threads: bool = False) -> Target:
    """Returns what code that is built here and now requires."""
    label = settings.current().target
    return _target(label, _features_built_for(label) if binaries else set(), binaries, fixed_threads)


def for_this_cpu(needs: Target) -> Target:
    """Returns the target, with all the features of this CPU among those that it requires."""
    return structs.replace(needs, cpu=tuple(sorted({*needs.cpu, *_features_built_for("native")})))


def _without_folders(binary: bytes) -> bytes:
    """Returns a binary with this machine's folders blanked in its messages and search paths.

    The search paths are not needed, since torch's libraries are loaded before any kernel.
    """
    folders = (cache_dir(), os.path.dirname(torch.__path__[0]), *map(sysconfig.get_config_var, ("INCLUDEPY", "LIBDIR")))
    for folder in sorted((os.fsencode(each) for each in folders if each), key=len, reverse=True):
        blank = b"/" + b"_" * (len(folder) - 1)
        # Only where a whole string of text starts with it, so that machine code is never touched.
        binary = (
            re.sub(rb"(?<=[\0: \"])" + re.escape(folder) + rb"(?=[/:\0])", blank, binary) if len(folder) > 7 else binary
        )
    return binary


class KernelCache:
    """Gives Inductor the kernels of one graph from the store, and builds the rest unless ``attempt`` is given."""

    def __init__(self, cache: Cache | None, faults: list[StoreError], attempt: RecipeRun | None = None) -> None:
        self.cache = cache
        self.faults = faults
        self.attempt = attempt
        self._given = _GivenKernels.get()
        self._configured_threads = config.cpp.threads
        self.blobs: dict[ContentDigest, bytes] = {}
        self.built: dict[str, LoadedKernel] = {}
        self._requested: dict[str, Pending] = {}

    def request(self, source: str, build: Callable[[], Pending]) -> Pending:
        flags = {name: repr(value) for name, value in config.get_config_copy().items() if name.startswith("cpp.")}
        flags.pop("cpp.cxx")
        if self.attempt and self.attempt.recipe.threads:
            # The building machine had that count from its cores, so its key held the setting unchanged.
            flags["cpp.threads"] = repr(self._configured_threads)
        key = of_inputs(source, flags, str(cpu_vec_isa.pick_vec_isa()))
        # A kernel is asked for twice when its build starts early.
        if key not in self._requested:
            self._requested[key] = self._stored_or_begun(key, source, build)
        return self._requested[key]

    def _stored_or_begun(self, key: str, source: str, build: Callable[[], Pending]) -> Pending:
        if (stored := self._stored(key)) is not None:
            self._given.by_source[source] = stored
            return lambda: stored
        if self.attempt:
            self.attempt.refuse_compiler()
        pending = build()

        def finish() -> LoadedKernel:
            self.built[key] = self._given.by_source[source] = kernel = pending()
            return kernel

        return finish

    def _stored(self, key: str) -> LoadedKernel | None:
        if self.cache is None:
            return None
        with contextlib.suppress(OSError, ImportError):
            listing = self.cache.find(Kernel, key)
            if not listing.records and self.cache.fetch(Kernel, key):
                listing = self.cache.find(Kernel, key)
            self.faults += listing.faults
            for name, record in listing.records.items():
                try:
                    if not machine.shortfalls(record.target):
                        self.blobs[record.blobs[0]] = self.cache.blob(record.blobs[0])
                        self._given.cpu_needs[record.blobs[0]] = record.target.cpu
                        process.note_use(name)
                        return load_kernel(record.blobs[0], self.blobs.__getitem__)
                except StoreError as fault:
                    self.faults.append(fault)
                    self.cache.discard(name)
        return None

    def digest(self, kernel: Any) -> ContentDigest:
        """Returns the digest of a loaded kernel's binary, and adds the binary to ``blobs``."""
        digest = digest_of(kernel)
        if digest is None:
            binary = _without_folders(Path(kernel.__self__.__file__).read_bytes())
            self.blobs[digest := of_content(binary)] = binary
        elif digest not in self.blobs:
            if self.cache is None:
                raise NotReplayable("one of its kernels came from another store")
            self.blobs[digest] = self.cache.blob(digest)
        return digest

    def digest_by_source(self, source: str) -> ContentDigest:
        if source not in self._given.by_source:
            raise NotReplayable("one of its kernels was loaded by torch.compile before preheat saw it")
        return self.digest(self._given.by_source[source])

    def target_of(self, digests: list[ContentDigest], fixed_threads: bool) -> Target:
        """Returns what a graph with these kernels requires."""
        binaries = [self.blobs[it] for it in digests]
        if self.attempt is None:
            return current_target(binaries, fixed_threads)
        # A kernel that Inductor had loaded already, and that came from no store, was built for this machine.
        cpu = {flag for it in digests for flag in self._given.cpu_needs.get(it) or _features_built_for("native")}
        return _target(self.attempt.recipe.label, cpu, binaries, fixed_threads)

    def records(self) -> list[tuple[str, Kernel]]:
        digests = {key: self.digest(kernel) for key, kernel in self.built.items()}
        return [(key, Kernel(blobs=[it], target=current_target([self.blobs[it]]))) for key, it in digests.items()]
