"""Measures how much of a call's time goes to matrix products, which are no faster for knowing their sizes."""

from __future__ import annotations

from collections.abc import Callable

import torch

_PRODUCTS = ("mm", "convolution", "linear", "attention")


def _is_product(event: torch.autograd.profiler.FunctionEvent | None) -> bool:
    return event is not None and "::" in event.name and any(word in event.name for word in _PRODUCTS)


def share(call: Callable[[], float]) -> float:
    """Returns the share on the CPU, or 0 where it cannot be measured. ``call`` returns the seconds that it took."""
    if torch.cuda.is_initialized() or torch.autograd._profiler_enabled():
        return 0.0
    call()
    with torch.autograd.profiler_legacy.profile() as profile:
        microseconds = call() * 1e6
    outermost = (it for it in profile.function_events if _is_product(it) and not _is_within_a_product(it))
    return float(sum(event.cpu_time_total for event in outermost) / microseconds)


def _is_within_a_product(event: torch.autograd.profiler.FunctionEvent) -> bool:
    return event.cpu_parent is not None and (_is_product(event.cpu_parent) or _is_within_a_product(event.cpu_parent))
