"""Finds calls that change a tensor in place. After one such as ``t_()``, later users of a node see another shape."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence

from torch.fx import Node

_IN_PLACE = re.compile(r".*[^_]_|i(add|sub|mul|truediv|pow)|setitem")
_RESHAPERS = frozenset(
    {
        "t_",
        "transpose_",
        "swapaxes_",
        "swapdims_",
        "squeeze_",
        "unsqueeze_",
        "as_strided_",
        "resize_",
        "resize_as_",
        "set_",
    }
)


def _operator_name(node: Node) -> str:
    return str(node.target if node.op == "call_method" else getattr(node.target, "__name__", "")).partition(".")[0]


def is_in_place(node: Node) -> bool:
    """Returns whether a node changes its first argument. All such calls but ``setitem`` return that very tensor."""
    is_named_so = _IN_PLACE.fullmatch(_operator_name(node)) and node.target not in (operator.and_, operator.or_)
    return bool(is_named_so and node.args and isinstance(node.args[0], Node))


def is_reshaper(node: Node) -> bool:
    """Returns whether a node changes the shape or strides of its first argument in place."""
    return _operator_name(node) in _RESHAPERS and is_in_place(node)


def latest(source: Node, user: Node, reshapers: Sequence[Node]) -> Node:
    """Returns the node whose value ``source`` has by the time that ``user`` runs."""
    earlier = [each for each in reshapers if source < each < user and _origin(each) is _origin(source)]
    return earlier[-1] if earlier else source


def _origin(node: Node) -> Node:
    while is_in_place(node) and node.target is not operator.setitem:
        node = node.args[0]
    return node
