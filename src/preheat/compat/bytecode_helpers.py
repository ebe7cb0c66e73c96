"""Stands in for the modules of Dynamo that rewritten code calls for small things, so that a hit imports none."""

from __future__ import annotations

import dataclasses
import threading
import types
from collections.abc import Callable
from typing import Any

from preheat.compat import dynamo_if_loaded

MAKES_INNER_FUNCTION = "_create_nested_fn"


def _set_in_instance_dict(owner: Any, name: str, value: Any) -> None:
    base = threading.local if isinstance(owner, threading.local) else object
    base.__getattribute__(owner, "__dict__")[name] = value


def _inner_function(
    code: types.CodeType,
    scope: dict[str, Any],
    name: str,
    defaults: tuple[Any, ...] | None,
    closure: tuple[types.CellType, ...] | None,
    keyword_defaults: dict[str, Any] | None,
    annotations: Any,
    annotate: Any = None,
) -> types.FunctionType:
    function: Any = types.FunctionType(code, scope, name, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    # Before Python 3.14 the bytecode gives them as one tuple of names and values.
    is_flat = isinstance(annotations, tuple)
    function.__annotations__ = dict(zip(annotations[::2], annotations[1::2], strict=True)) if is_flat else annotations
    if annotate is not None:
        function.__annotate__ = annotate
    made: types.FunctionType = function
    return made


HELPERS: dict[str, dict[str, Any]] = {
    dynamo_if_loaded.UTILITIES: {
        "call_size": lambda tensor, dim: tensor.size(dim),
        "call_stride": lambda tensor, dim: tensor.stride(dim),
        "call_storage_offset": lambda tensor: tensor.storage_offset(),
        "dict_keys_getitem": lambda mapping, index: list(dict.keys(mapping))[index],
        "dict_getitem": dict.__getitem__,
        "list_getitem": list.__getitem__,
        "object_new": object.__new__,
        "dataclass_fields": dataclasses.fields,
        "make_cell": lambda value=None: types.CellType(value),
        "object_setattr_ignore_descriptor": _set_in_instance_dict,
    },
    "torch._dynamo.variables.functions": {MAKES_INNER_FUNCTION: _inner_function},
}


class StandIn:
    """One of the modules in ``HELPERS``. For any other name it asks ``real`` for the module itself."""

    def __init__(self, module: str, real: Callable[[str], Any]) -> None:
        vars(self).update(HELPERS[module])
        self._module, self._real = module, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(self._module), name)
