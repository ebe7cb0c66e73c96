"""Gives Triton the extension modules that it would build with a C compiler. Only torch's own loader needs them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from preheat import atomic
from preheat.compat import evaluator, inductor, patches
from preheat.entry.digest import ContentDigest
from preheat.replay.devices.base import ReadBlob

_DRIVER = "cuda_utils"


def provide(modules: Mapping[str, ContentDigest], platform: str, read: ReadBlob) -> None:
    """Puts each module where Triton looks for it, and starts Triton's driver."""
    with evaluator.frames_unwatched():
        # The target has compared the systems. Triton's own text also varies with whether `file` is installed.
        patches.TRITON_PLATFORM.install(lambda: platform)
    placed = []
    for name, digest in modules.items():
        folder, file_name = PurePath(name).parts[-2:]
        placed.append(file := inductor.triton_folder() / folder.strip(".") / file_name)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(file) as temporary:
                temporary.write_bytes(read(digest))
    for file in placed:
        if file.name.startswith(f"{_DRIVER}."):
            _start_driver(file)


def _start_driver(module: Path) -> None:
    """Later versions file this module under a key that holds this machine's folders, so it is given as a new build."""

    def build(name: str, *arguments: Any) -> str:
        if name != _DRIVER:
            raise RuntimeError(f"Triton wants to build {name} as its driver starts")
        return str(module)

    with evaluator.frames_unwatched():
        triton = importlib.import_module("triton")
        before, triton.knobs.build.impl = triton.knobs.build.impl, build
        try:
            _ = triton.runtime.driver.active.utils
        finally:
            triton.knobs.build.impl = before
