"""Rewrites a wrapper to run on whichever GPU is the current one when it is loaded."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from preheat.entry.gpu import CURRENT_GPU

_TAKE_AN_INDEX = ("torch.cuda._DeviceGuard", "torch.cuda.set_device", "get_raw_stream")
_MAKE_A_DEVICE = ("device", "torch.device")
_ABOUT_DEVICES = re.compile(r"cuda|accelerator|stream|device", re.IGNORECASE)
# These have such a word in their name, and take no index.
_TAKE_NONE = re.compile(r"empty_strided_cuda|torch\.ops\..*|aten\..*|triton_\w*\.run")


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _relocated(node: ast.expr, current: int) -> ast.expr:
    is_current = isinstance(node, ast.Constant) and _is_number(node) and node.value == current
    return ast.copy_location(ast.Name(CURRENT_GPU, ast.Load()), node) if is_current else node


def _names_an_index(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and "cuda:" in node.value
    if isinstance(node, ast.keyword):
        return "device" in (node.arg or "") and _is_number(node.value)
    if not isinstance(node, ast.Call):
        return False
    callee, given = ast.unparse(node.func), [*node.args, *(each.value for each in node.keywords)]
    return bool(_ABOUT_DEVICES.search(callee)) and not _TAKE_NONE.fullmatch(callee) and any(map(_is_number, given))


def relocate(statements: Sequence[ast.stmt], current: int) -> bool:
    """Puts a variable in place of the current GPU's index. Returns False if an index of some GPU may be left."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        callee = ast.unparse(call.func)
        if callee in _TAKE_AN_INDEX:
            call.args = [_relocated(each, current) for each in call.args]
        elif callee in _MAKE_A_DEVICE and "type='cuda'" in ast.unparse(call):
            for keyword in call.keywords:
                keyword.value = _relocated(keyword.value, current)
    return not any(map(_names_an_index, nodes))
