"""Analysis and editing of FX graphs. Importing it imports torch, but neither Dynamo nor Inductor."""

from __future__ import annotations

from preheat.fx.cost import Cost
from preheat.fx.count import count_bytes, count_flops, measure
from preheat.fx.errors import GraphError, PassError
from preheat.fx.operators import operator_flops, register_flops
from preheat.fx.passes import run_passes
from preheat.fx.queries import is_realized, matches_module_function
from preheat.fx.updater import FakeTensorUpdater
from preheat.fx.values import fake_arguments

__all__ = [
    "Cost",
    "FakeTensorUpdater",
    "GraphError",
    "PassError",
    "count_bytes",
    "count_flops",
    "fake_arguments",
    "is_realized",
    "matches_module_function",
    "measure",
    "operator_flops",
    "register_flops",
    "run_passes",
]
