"""Notices what Dynamo looked for and did not find.

It often takes an absent attribute or key as a fact without guarding on it. In another process it may be there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import exc
from torch._dynamo.variables import ConstDictVariable, VariableTracker

from preheat.record import compat
from preheat.record.paths import escaped
from preheat.replay.torch_loader import replaced


def _with_subclasses(base: type) -> set[type]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))


def _has_attribute(name: object) -> str:
    return f"hasattr({{0}}, {escaped(repr(str(name)))})"


def _has_key(key: Any) -> str:
    if key.is_python_constant() and type(constant := key.as_python_constant()) in (str, bytes, int):
        return f"{escaped(repr(constant))} in {{0}}"
    return "list(dict.keys({0}))"


@contextlib.contextmanager
def watching(asked: Callable[[Any, str], None]) -> Iterator[None]:
    """Calls ``asked(source, path template)`` for each attribute or key that was missed or tested for."""

    def getting(original: Any) -> Any:
        @functools.wraps(original)
        def get(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(self, tx, name, *args, **kwargs)
            except exc.ObservedAttributeError:
                asked(self.source, _has_attribute(name))
                raise

        return get

    def asking(original: Any) -> Any:
        @functools.wraps(original)
        def ask(self: Any, tx: Any, name: str) -> Any:
            answer = original(self, tx, name)
            asked(self.source, _has_attribute(name))  # Unguarded either way, for some kinds of object.
            return answer

        return ask

    get_item = ConstDictVariable.getitem_const_raise_exception_if_absent

    def getting_item(self: Any, tx: Any, key: Any) -> Any:
        try:
            return get_item(self, tx, key)
        except exc.ObservedKeyError:
            asked(self.source, _has_key(key))
            raise

    with contextlib.ExitStack() as stack:
        for kind in _with_subclasses(VariableTracker):
            for method, wrap in ((compat.GET_ATTRIBUTE, getting), ("call_obj_hasattr", asking)):
                if method in vars(kind):
                    stack.enter_context(replaced(kind, method, wrap(vars(kind)[method])))
        stack.enter_context(replaced(ConstDictVariable, "getitem_const_raise_exception_if_absent", getting_item))
        yield
