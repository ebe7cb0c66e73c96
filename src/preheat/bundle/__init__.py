"""Bundles: stored artifacts as one portable file. Nothing here imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from preheat import lazy

if TYPE_CHECKING:
    from preheat.bundle.artifacts import record, restore
    from preheat.bundle.errors import BundleError, KindError
    from preheat.bundle.exporter import export, save, to_bytes
    from preheat.bundle.importer import load
    from preheat.bundle.inspection import inspect
    from preheat.bundle.recorders import Recorder, recorder
    from preheat.bundle.registry import kinds, register_kind
    from preheat.bundle.summary import Build, Summary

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

# Imported when first asked for: every warm start imports the recorder, and no more.
_HOMES = {
    "preheat.bundle.errors": ("BundleError", "KindError"),
    "preheat.bundle.recorders": ("Recorder", "recorder"),
    "preheat.bundle.registry": ("kinds", "register_kind"),
    "preheat.bundle.summary": ("Build", "Summary"),
    "preheat.bundle.artifacts": ("record", "restore"),
    "preheat.bundle.exporter": ("export", "save", "to_bytes"),
    "preheat.bundle.importer": ("load",),
    "preheat.bundle.inspection": ("inspect",),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
