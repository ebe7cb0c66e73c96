"""Loads a program through torch's own loader, which is for graphs that the lean loader does not cover.

It costs the imports of Dynamo and Inductor, but no tracing. Its C++ kernels still come from the store.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from preheat.compat import inductor, patches
from preheat.entry.digest import ContentDigest, of_inputs
from preheat.entry.program import TorchProgram
from preheat.entry.records import Tuning
from preheat.errors import StoreError
from preheat.notices import logger
from preheat.replay.devices import base, cpu, triton_modules
from preheat.replay.devices.base import Boxed
from preheat.store.cache import Cache

KernelSource = Callable[[str, Callable[[], Callable[[], base.Kernel]]], Callable[[], base.Kernel]]


def source_digest(argtypes: Sequence[str], main_code: str, **options: Any) -> str:
    """Returns the name of a C++ kernel, given the arguments with which a generated module asks for it."""
    of_a_whole_graph = [options["num_outputs"], options.get("kernel_code")] if "num_outputs" in options else []
    return of_inputs(list(argtypes), main_code, *of_a_whole_graph)


def kernels_from(source: KernelSource) -> contextlib.AbstractContextManager[None]:
    """Sends Inductor's requests for C++ kernels to ``source(digest of the code, function that starts a build)``."""
    owner = inductor.kernel_cache_class()
    original = owner.load_pybinding_async.__func__

    def request(cls: Any, argtypes: Sequence[str], main_code: str, *args: Any, **options: Any) -> Any:
        def build() -> Any:
            return original(cls, argtypes, main_code, *args, **options)

        # Halide's code, and a whole graph for a GPU, need files besides their module.
        is_whole_graph = cls.entry_function == cpu.WHOLE_GRAPH and options.get("device_type") == "cpu"
        if cls is owner or (is_whole_graph and not options.get("extra_flags")):
            return source(source_digest(argtypes, main_code, **options), build)
        return build()

    return patches.LOAD_KERNEL.replaced(classmethod(request))


def _restore_tuning(cache: Cache, digest: ContentDigest) -> bool:
    found = cache.find(Tuning, digest).records.values()
    for name, data in (item for tuning in found for item in tuning.files.items()):
        file = inductor.cache_folder() / os.path.basename(os.path.dirname(name)) / os.path.basename(name)
        if file.suffix == ".best_config" and ".." not in name and not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
    return bool(found)


def keeping_tuning(call: Callable[..., Any], cache: Cache, digest: ContentDigest) -> Callable[..., Any]:
    """Returns ``call``, made to store its autotuning results. Triton kernels are tuned when they first run."""
    # A training graph's backward has run by the time its forward is called again.
    calls_to_watch = 2
    kept: set[Path] = set()

    def run(*args: Any) -> Any:
        nonlocal calls_to_watch
        result = call(*args)
        if calls_to_watch:
            calls_to_watch -= 1
            try:
                _keep_new_tuning(cache, digest, kept)
            except (OSError, StoreError) as error:
                logger.info("autotuning results were not stored: %s", error)
        return result

    return run


def _keep_new_tuning(cache: Cache, digest: ContentDigest, kept: set[Path]) -> None:
    folders = {Path(tuner.filename).parent for tuner in inductor.autotuners() if tuner.filename}
    if new := {file for folder in folders for file in folder.glob("*.best_config")} - kept:
        kept |= new
        files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in sorted(new)}
        cache.publish(digest, Tuning(files=files), {})


def load(program: TorchProgram, digest: ContentDigest, cache: Cache) -> Boxed:
    def stored(source: str, build: Callable[[], Any]) -> Any:
        if source not in program.kernels:
            return build()
        kernel = cpu.load_kernel(program.kernels[source], cache.blob)
        return lambda: kernel

    tuned = _restore_tuning(cache, digest)
    if program.triton_modules:
        triton_modules.provide(program.triton_modules, program.triton_platform, cache.blob)
    # torch's loader uses the state that a compile does, so this load waits for one that is under way.
    with inductor.compile_lock(), inductor.settings(program.graph_settings), kernels_from(stored):
        compiled = inductor.deserialise(program.pickled)

    def call(inputs: list[Any]) -> Any:
        return compiled(*inputs)

    return call if tuned else keeping_tuning(call, cache, digest)
