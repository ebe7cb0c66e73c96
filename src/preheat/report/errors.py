"""What reports raise."""

from __future__ import annotations

from preheat.errors import PreheatError


class ReportError(PreheatError):
    """A report cannot be taken, read or written."""
