"""Gathers what the wrappers of one graph need on a GPU."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from preheat.entry import records
from preheat.entry.digest import ContentDigest, of_content
from preheat.entry.gpu import GpuPart, Setting
from preheat.record.gpu import indices
from preheat.record.gpu.kernels import Autotuners
from preheat.record.gpu.layers import Layers
from preheat.replay.devices import tuning
from preheat.replay.devices.base import Origin

_TRITON_MODULE = re.compile(r" (/.*/(?:cuda_utils|__triton_launcher)\.[^/]*so)$", re.MULTILINE)


class GpuShelf:
    def __init__(self) -> None:
        self.blobs: dict[ContentDigest, bytes] = {}
        # Why the program holds only for the GPU that is current now, if it does.
        self.tie = ""
        self._untuned: list[tuple[GpuPart, Any, Autotuners]] = []

    def _add(self, data: bytes) -> ContentDigest:
        self.blobs[digest := of_content(data)] = data
        return digest

    def part(
        self,
        graph: Any,
        layers: Layers,
        kernels: Collection[str],
        code: Sequence[ast.stmt],
        settings: Mapping[str, Setting],
    ) -> GpuPart:
        """Returns the GPU part of a compiled graph's wrapper, and rewrites ``code`` to run on the current GPU."""
        if not indices.relocate(code, torch.cuda.current_device()):
            self.tie = "Inductor wrote a GPU's index into it"
        tuners = Autotuners({name: layers.scope[name] for name in kernels})
        part = GpuPart(
            kernels=self._add(records.pack(tuners.candidates())),
            kernel_names=sorted(kernels),
            aligned=layers.aligned,
            changed=layers.changed,
            graphs=layers.graphs,
            # That one only decides whether there are graphs.
            graph_settings={name: value for name, value in settings.items() if name != "triton.cudagraphs"},
            follows_graph=layers.follows_graph,
            forward_gpu=layers.forward_gpu,
        )
        if tuners.will_tune():
            self._untuned.append((part, graph, tuners))
        return part

    def triton_modules(self) -> dict[str, ContentDigest]:
        """Returns the extension modules that Triton has built with a C compiler and loaded into this process."""
        self.tie = "torch's own loader has to load it"
        files = set(map(Path, _TRITON_MODULE.findall(Path("/proc/self/maps").read_text())))
        return {f"{file.parent.name}/{file.name}": self._add(file.read_bytes()) for file in sorted(files)}

    def keep_tuning(self, parts: Collection[GpuPart], origin: Origin) -> None:
        """Makes the compiled graphs behind these parts store what their autotuning chooses."""
        for part, graph, tuners in self._untuned:
            if any(part is each for each in parts):
                graph.current_callable = tuning.keeping(
                    graph.current_callable, origin, part, tuners.chosen, by_inductor=True
                )
