"""The boundary of the warm path: whatever goes wrong behind it costs a warning, and never the call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from preheat.errors import Damaged, Gone, NewerFormat, PreheatWarning, Untrusted
from preheat.host import stores
from preheat.notices import logger

T = TypeVar("T")


def caught(step: Callable[[], T], faults: list[Exception]) -> T | None:
    """Returns the step's result. If it fails, adds its error to ``faults`` and returns None."""
    try:
        return step()
    except PreheatWarning:
        raise
    except Exception as error:
        logger.debug("a step of serving a frame failed", exc_info=True)
        faults.append(error)
        return None


def or_warn(step: Callable[[], T]) -> T | None:
    """Returns the step's result. If it fails, warns and returns None."""
    faults: list[Exception] = []
    result = caught(step, faults)
    report(faults)
    return result


def report(faults: Iterable[Exception]) -> None:
    for fault in faults:
        # An unsigned entry beside the one that is hit is no cause for a warning. A miss reports it.
        if not isinstance(fault, Untrusted):
            stores.report_fault(fault)


def is_damage(fault: Exception) -> bool:
    return isinstance(fault, Damaged) and not isinstance(fault, Gone)


def passed_over(faults: Iterable[Exception]) -> list[str]:
    """Returns a line for each kind of record that only a later release can use."""
    lines = (f"a record of a later release was passed over: {it}" for it in faults if isinstance(it, NewerFormat))
    return list(dict.fromkeys(lines))
