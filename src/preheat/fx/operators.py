"""What one operator call costs: its FLOPs by formula, and the bytes that it reads and writes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from preheat.fx.errors import GraphError, one_line
from preheat.fx.formulas import FORMULAS, Count, F, Formula
from preheat.fx.values import SYMBOLIC, tensors_in

# Keyed by an operator's name without its overload, or by a Python function or a module's class.
_registered: dict[Any, Formula] = {}

# The built-in formulas hold for these. What a sparse operand costs is not in its shape.
DENSE_LAYOUTS = (torch.strided, torch._mkldnn)

# Outside these namespaces nothing is known of an operator, so it is taken to be heavy.
_TORCH_NAMESPACES = re.compile(
    r"aten|prims?|inductor(_prims)?|mkl|mkldnn(_prepacked)?|onednn|_?quantized(_decomposed)?|profiler|rngprims"
    r"|_?c10d(_functional)?(_autograd)?|_dtensor|fsdp|streams|debugprims|export"
)
_HEAVY = re.compile(
    r"(^|_)(q?linear|[a-z]*(?<!su)mm|int4mm|matmul|q?conv(\dd|olution)?|attention|transformer|lstm|gru|rnn|einsum"
    r"|tensordot|multi_dot|inner|[cp]dist|euclidean_dist|i?stft|fft|cholesky|svd(vals)?|qr|geqrf|or[gm]qr|lu|ldl"
    r"|(sp|tensor)?solve|lstsq|eigh?|eigvalsh?|(slog|log)?det|p?inv|tensorinv|householder|matrix_(exp|power|rank))(_|$)"
    r"|^p?inverse$"
)
# These only rearrange weights, or are the pointwise part of a heavy operator.
_LIGHT = re.compile(r"reorder|prepack$|prepack_|unpack(_|$)|flatten_weight|_thnn_\w+_cell|fft_(i?fftshift|r?fftfreq)")

_NO_TRAFFIC = re.compile(r"(new_)?empty.*|sym_.*|_unsafe_view|_?assert.*|is_.*|size|stride|numel|dim|device|resize_.*")
_WRITE_ONLY = re.compile(r".*_like|new_(zeros|ones|full)|zero_|fill_|uniform_|normal_|random_")
_GATHERS = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}


def name_of(operator: Any) -> str | None:
    """Returns ``namespace::name`` for anything that stands for one operator, and None for anything else."""
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, OpOverload):
        return str(operator._schema.name)
    if isinstance(operator, OpOverloadPacket):
        return str(operator._qualified_op_name)
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order::{operator.name()}"
    if isinstance(operator, str):
        parts = re.split(r"::|\.", operator.removeprefix("torch.ops."))
        return "::".join(parts[:2]) if len(parts) > 1 else f"aten::{operator}"
    name = getattr(operator, "__name__", "")
    if any(getattr(home, name, None) is operator for home in (torch._C._VariableFunctions, torch._C._nn)):
        return f"aten::{name}"
    return None


def register_flops(operator: Any) -> Callable[[F], F]:
    """Decorates the FLOP formula of an operator (or its name), of a function in a graph, or of a module's class.

    The formula gets the call's arguments with each tensor replaced by its shape; for a module, the module comes first.
    It replaces any earlier formula, and returns None to leave a call uncounted.
    """
    if not (callable(operator) or isinstance(operator, str)):
        raise GraphError(f"register_flops needs an operator, a function or a module's class, not {operator!r}")

    def register(formula: F) -> F:
        if not callable(formula):
            raise GraphError(f"the formula for {operator} must be callable, not {formula!r}")
        _registered[name_of(operator) or operator] = formula
        return formula

    return register


def has_users_formula(target: Any) -> bool:
    return (name_of(target) or target) in _registered


def has_formula(target: Any) -> bool:
    key = name_of(target) or target
    return key in _registered or key in FORMULAS


def operator_flops(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Count | None:
    """Returns the FLOPs of one call: 0 for an operator that has none, and None for a heavy one that is uncounted.

    ``operator`` is one of ``torch.ops`` or its name, such as ``"aten::addmm"``. A tensor in ``args`` may be given as
    its shape. The count includes that of any operators that this one calls.
    """
    name = name_of(operator)
    key = name or operator
    if key not in _registered and key not in FORMULAS:
        return None if name is None or _is_heavy(name) else 0
    positional, keywords = _by_position(name, operator, args, kwargs or {})
    if key in _registered:
        return _by_users_formula(key, _shapes(positional), {word: _shapes(it) for word, it in keywords.items()})
    if any(each.is_nested or each.layout not in DENSE_LAYOUTS for each in tensors_in(positional)):
        return None
    try:
        return plain(FORMULAS[key](*_shapes(positional)))
    except (TypeError, ValueError, IndexError):
        # A profiler leaves out some arguments, and gives no shape for a nested tensor.
        return None


def _by_users_formula(key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Count | None:
    try:
        count = _shapes(_registered[key](*args, **kwargs))
    except Exception as error:
        raise GraphError(f"the FLOP formula for {key} raised {one_line(error)}") from error
    if not (count is None or isinstance(count, int | float) or hasattr(count, "free_symbols")):
        raise GraphError(f"the FLOP formula for {key} must return a number or None, not {count!r}")
    return plain(count)


@functools.cache
def _is_heavy(name: str) -> bool:
    namespace, _, short = name.partition("::")
    return not _TORCH_NAMESPACES.fullmatch(namespace) or bool(_HEAVY.search(short) and not _LIGHT.search(short))


def _by_position(
    name: str | None, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Puts keywords and defaults in their places, since a graph and the dispatcher spell one call differently."""
    positional, keywords = list(args), dict(kwargs)
    schema = operator._schema if isinstance(operator, OpOverload) else _first_schema(name) if name else None
    for argument in schema.arguments[len(args) :] if schema else ():
        word = "input" if argument.name == "self" and "input" in keywords else argument.name
        if argument.kwarg_only or not (word in keywords or argument.has_default_value()):
            break
        positional.append(keywords.pop(word, argument.default_value))
    return positional, keywords


def _first_schema(name: str) -> Any:
    return next(iter(torch._C._jit_get_schemas_for_operator(name)), None)


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _shapes(value.shape)
    if isinstance(value, list | tuple):
        return tuple(_shapes(each) for each in value)
    # Arithmetic on sympy's side cannot add a guard to the trace that the sizes belong to.
    return plain(value.node.expr) if isinstance(value, SYMBOLIC) else value


def plain(count: Count) -> Count:
    """Returns a count as an int if nothing symbolic is left in it."""
    is_number = isinstance(count, float) or getattr(count, "is_number", False)
    return int(count) if is_number else count


def operator_bytes(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Count:
    """Returns the bytes that a call moves. Each input is read once, each output written once, and a view is free."""
    name = (name_of(operator) or "").partition("aten::")[2]
    is_view = isinstance(operator, OpOverload) and (operator.is_view or torch.Tag.inplace_view in operator.tags)
    if is_view or _NO_TRAFFIC.fullmatch(name):
        return 0
    inputs = tensors_in([args, [value for word, value in kwargs.items() if word != "out"]])
    written = _bytes(tensors_in(result))
    if _WRITE_ONLY.fullmatch(name):
        return written
    if name in _GATHERS:
        return 2 * written + _bytes(inputs[1:])
    if name in _SCATTERS:
        return _bytes(inputs[1:]) + _bytes(inputs[-1:])
    if name_of(operator) == "mkl::_mkl_linear":
        # It is given the weight twice, packed and as it was, and reads one of them.
        del inputs[1]
    return written + _bytes(inputs[1:] if name in ("copy_", "copy") else inputs)


def _bytes(tensors: Sequence[torch.Tensor]) -> Count:
    total = 0
    for tensor in {id(each): each for each in tensors}.values():
        sizes = _shapes(tensor)
        if tensor.layout == torch.strided:
            # An expanded axis repeats the same memory.
            pairs = zip(sizes, _shapes(tensor.stride()), strict=True)
            sizes = [size for size, stride in pairs if stride != 0 or size == 0]
        total += prod(sizes) * tensor.element_size()
    return total
