"""Where Inductor's graphs differ between the tested versions of torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from preheat.fx.values import MISSING


def declared_result(lowering: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """In later versions a lowering may have a function for its fake result, or say that it returns an input."""
    if (function := getattr(lowering, "_inductor_lowering_output_metadata_fn", None)) is not None:
        return function(*args, **kwargs)
    if (place := getattr(lowering, "_inductor_lowering_output_metadata_is_input", None)) is not None:
        return args[place] if isinstance(place, int) else kwargs[place]
    return MISSING
