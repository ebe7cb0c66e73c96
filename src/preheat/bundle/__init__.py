"""Bundles: stored artifacts as one portable file. Nothing here imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy

if TYPE_CHECKING:
    from preheat.bundle.errors import BundleError, KindError
    from preheat.bundle.recorders import Recorder, recorder
    from preheat.bundle.registry import kinds, register_kind
    from preheat.bundle.summary import Build, Summary
    from preheat.runtime.artifacts import record, restore
    from preheat.runtime.exporting import export, save, to_bytes
    from preheat.runtime.importing import inspect, load

__all__ = [
    "Build",
    "BundleError",
    "KindError",
    "Recorder",
    "Summary",
    "export",
    "inspect",
    "kinds",
    "load",
    "record",
    "recorder",
    "register_kind",
    "restore",
    "save",
    "to_bytes",
]

# Those in runtime work on the store that the settings name. Every warm start imports the recorder, and no more.
_HOMES = {
    "preheat.bundle.errors": ("BundleError", "KindError"),
    "preheat.bundle.recorders": ("Recorder", "recorder"),
    "preheat.bundle.registry": ("kinds", "register_kind"),
    "preheat.bundle.summary": ("Build", "Summary"),
    "preheat.runtime.artifacts": ("record", "restore"),
    "preheat.runtime.exporting": ("export", "save", "to_bytes"),
    "preheat.runtime.importing": ("inspect", "load"),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
