"""What bundles raise."""

from __future__ import annotations

from preheat.errors import PreheatError


class BundleError(PreheatError):
    """A bundle cannot be written, or is refused."""


class KindError(PreheatError, ValueError):
    """An artifact kind is unknown, or cannot be registered."""
