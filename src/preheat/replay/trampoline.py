"""A frame for Dynamo to start from, where the callable has none that it would trace. Dynamo writes to our globals."""

from collections.abc import Callable
from typing import Any


def through_own_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    return call
