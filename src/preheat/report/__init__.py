"""How much of a program ran in compiled graphs, and what to fix first. Importing this does not import torch."""

from __future__ import annotations

from contextlib import AbstractContextManager

from preheat.report.errors import ReportError
from preheat.report.result import Report, load
from preheat.report.session import Session as _Session

__all__ = ["Report", "ReportError", "load", "measure"]


def measure() -> AbstractContextManager[Report]:
    """Measures what this thread runs in a ``with`` block. The report that it gives is filled in when the block ends."""
    return _Session()
