"""Notices the answers that Dynamo folds into a trace without a guard.

An attribute is absent, a package is installed, a function is marked constant: in another process any may differ.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import exc, variables
from torch._dynamo.variables import functions
from torch._dynamo.variables import torch as torch_variables

from preheat.errors import NotReplayable
from preheat.record import compat
from preheat.record.containment import Containment
from preheat.record.paths import escaped, is_process_group
from preheat.replay.fingerprint import literal
from preheat.replay.torch_loader import replaced

# Folded while tracing, but guarded with the rest of the global state, or a function of tensors that are guarded.
_GUARDED_ELSEWHERE = ("autocast", "get_default_dtype", "is_complex", "is_floating_point", "_assert", "stack_depth")


@dataclass
class ConstantCall:
    """A call whose result Dynamo took as a constant. ``then`` is applied to the result, as source."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    then: str = ""
    results: list[Any] = field(default_factory=list)


@dataclass
class Folds:
    calls: list[ConstantCall] = field(default_factory=list)
    # A source, and a path template to apply to it.
    questions: dict[tuple[Any, str], None] = field(default_factory=dict)
    # The source of each process group that was asked for its rank.
    ranks: dict[Any, None] = field(default_factory=dict)

    def ask(self, owner: Any, template: str) -> None:
        if owner.source is not None:
            self.questions[owner.source, template] = None

    def call(self, function: Any, args: Any, kwargs: Any, then: str = "") -> ConstantCall:
        def plain(traced: Any) -> Any:
            # One that is not plain stays as it is, and cannot be stored.
            return traced.as_python_constant() if traced.is_python_constant() else traced

        self.calls.append(ConstantCall(function, [*map(plain, args)], {k: plain(v) for k, v in kwargs.items()}, then))
        return self.calls[-1]

    # Each of the rest is told of one call of a method of Dynamo's: its receiver, its result, and its arguments.

    def attribute(self, owner: Any, result: Any, name: str, *rest: Any) -> None:
        self.ask(owner, f"hasattr({{0}}, {escaped(repr(str(name)))})")

    def key(self, mapping: Any, result: Any, key: Any) -> None:
        plain = key.is_python_constant() and type(key.as_python_constant()) in (str, bytes, int)
        self.ask(mapping, f"{escaped(repr(key.as_python_constant()))} in {{0}}" if plain else "list(dict.keys({0}))")

    def native_method(self, owner: Any, result: Any, name: str, *rest: Any) -> None:
        if name == "rank" and is_process_group(owner.as_python_constant()):
            if owner.source is None:
                raise NotReplayable("it asks for its rank in a group that cannot be found again")
            self.ranks[owner.source] = None

    def torch_call(self, function: Any, result: Any, args: Any, kwargs: Any) -> None:
        if _asks_about_the_machine(function.value) and not result.is_tensor() and result.is_python_constant():
            self.call(function.value, args, kwargs)

    def library_call(self, function: Any, result: Any, args: Any, kwargs: Any) -> None:
        if function.value is importlib.util.find_spec:
            self.call(function.value, args, kwargs, then=" is None")
        elif function.value is importlib.metadata.version:
            self.call(function.value, args, kwargs)

    def builtin_call(self, builtin: Any, result: Any, args: Any, kwargs: Any) -> None:
        if builtin.fn is hash and args[0].is_python_constant() and "#" in (literal(args[0].as_python_constant()) or ""):
            raise NotReplayable("it takes the hash() of a string, which differs in each process")
        if builtin.fn in (str, repr) and args and isinstance(args[0].realize(), variables.UserDefinedObjectVariable):
            self.ask(args[0], f"{builtin.fn.__name__}({{0}})")


def _asks_about_the_machine(function: Any) -> bool:
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module.startswith("torch.distributed"):
        return True
    folded = (*torch_variables.constant_fold_functions, *torch_variables.constant_fold_functions_need_guards)
    if module == "math" or any(word in name for word in _GUARDED_ELSEWHERE):
        return False
    return any(function is each for each in folded)


def _with_subclasses(base: type) -> set[type]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))


@contextlib.contextmanager
def watching(containment: Containment) -> Iterator[Folds]:
    folds = Folds()

    def observe(owner: type, method: str, note: Callable[..., None], raising: type[Exception] | None = None) -> None:
        """Tells ``note`` of each call that returns or, if ``raising`` is given, of each that raises that instead."""
        original, watched = vars(owner)[method], raising or ()

        def tell(self: Any, result: Any, args: Any, kwargs: Any) -> None:
            with containment.step():
                note(self, result, *args, *kwargs.values())

        @functools.wraps(original)
        def observed(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = original(self, tx, *args, **kwargs)
            except watched:
                tell(self, None, args, kwargs)
                raise
            if raising is None:
                tell(self, result, args, kwargs)
            return result

        stack.enter_context(replaced(owner, method, observed))

    take_as_constant = functions.invoke_and_store_as_constant

    def taking_as_constant(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        results = folds.call(function, args, kwargs).results

        def noting_result(*args: Any, **kwargs: Any) -> Any:
            results.append(function(*args, **kwargs))
            return results[0]

        return take_as_constant(tx, noting_result, name, args, kwargs)

    with contextlib.ExitStack() as stack:
        for kind in _with_subclasses(variables.VariableTracker):
            if compat.GET_ATTRIBUTE in vars(kind):
                observe(kind, compat.GET_ATTRIBUTE, folds.attribute, exc.ObservedAttributeError)
            if "call_obj_hasattr" in vars(kind):
                observe(kind, "call_obj_hasattr", folds.attribute)
        observe(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", folds.key, exc.ObservedKeyError)
        observe(torch_variables.TorchInGraphFunctionVariable, "call_function", folds.torch_call)
        observe(compat.NativeObject, "call_method", folds.native_method)
        observe(functions.SkipFunctionVariable, "call_function", folds.library_call)
        observe(variables.BuiltinVariable, "call_function", folds.builtin_call)
        stack.enter_context(replaced(functions, "invoke_and_store_as_constant", taking_as_constant))
        yield folds
