"""Analysis of FX graphs. Importing it imports torch, but neither Dynamo nor Inductor."""

from __future__ import annotations

from preheat.fx.cost import Cost
from preheat.fx.count import count_bytes, count_flops, measure
from preheat.fx.errors import GraphError, PassError
from preheat.fx.operators import operator_flops, register_flops
from preheat.fx.values import fake_arguments

__all__ = [
    "Cost",
    "GraphError",
    "PassError",
    "count_bytes",
    "count_flops",
    "fake_arguments",
    "measure",
    "operator_flops",
    "register_flops",
]
