"""Watches one attempt of Dynamo's to trace a frame, and keeps each real object that it looked at."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._dynamo import decorators, utils, variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.variables import builder, functions
from torch._dynamo.variables.base import VariableTracker, VariableTrackerMeta

from preheat.compat import dynamo, patches
from preheat.compat.evaluator import Frame
from preheat.errors import NotReplayable
from preheat.record.account import changes, containers, static_inputs
from preheat.record.account.addresses import Addresses
from preheat.record.account.call_events import OnReturn, sparing_pure_functions
from preheat.record.account.calls import CallWatcher
from preheat.record.account.containers import ContainerUses
from preheat.record.containment import Containment
from preheat.replay.identity.fingerprint import literal
from preheat.replay.identity.origins import home_of, is_fixed

# The built-ins that can show more of an object than Dynamo wraps.
_REVEALING_BUILTINS = (str, repr, format, ascii, dir, isinstance, issubclass)
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_FOLDING_TRACKERS = (dynamo.BuiltinTracker, variables.SkipFunctionVariable, variables.TorchInGraphFunctionVariable)


@dataclass
class FoldedCall:
    """A call that Dynamo answered while it traced. Arguments and result are trackers."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None


@dataclass
class Sightings:
    trackers: list[Any] = field(default_factory=list)
    # Source, object and tracker, for each object that was wrapped with a source.
    wrapped: list[tuple[Any, Any, Any]] = field(default_factory=list)
    unsourced: dict[int, Any] = field(default_factory=dict)
    # Each object as it was when Dynamo first met it, by its id.
    glances: dict[int, changes.Glance] = field(default_factory=dict)
    # Trackers whose real object Dynamo took out, to compute with it.
    unwrapped: dict[int, Any] = field(default_factory=dict)
    # The sources of objects that Dynamo looked at without wrapping them, to see if they have ``__torch_function__``.
    peeked: list[Any] = field(default_factory=list)
    # Trackers that were used as keys before their objects had been wrapped.
    hashed: dict[int, Any] = field(default_factory=dict)
    # What was loaded from a global or a cell before it had been wrapped. The load shows that the variable is set.
    loaded: dict[int, Any] = field(default_factory=dict)
    # The pairs of trackers that ``is`` was applied to.
    compared: list[tuple[Any, ...]] = field(default_factory=list)
    # A tracker, and an attribute that it was asked for, by the tracker's id and the name.
    asked: dict[tuple[int, str], Any] = field(default_factory=dict)
    # Attributes and methods of tensors that gave something other than a tensor.
    tensor_questions: set[str] = field(default_factory=set)
    # The globals of the code that loaded each built-in.
    builtins: dict[tuple[str, int], dict[str, Any]] = field(default_factory=dict)
    # For each import statement, by its module and the names taken from it: how many objects had been wrapped by then.
    imports: dict[tuple[str, tuple[str, ...]], int] = field(default_factory=dict)
    folded: list[FoldedCall] = field(default_factory=list)
    # Calls of functions that are marked constant, each with its real result.
    constant_calls: list[FoldedCall] = field(default_factory=list)
    # Calls of native functions that Dynamo has a Python version of, and runs for real if their arguments are constant.
    substituted: list[FoldedCall] = field(default_factory=list)
    # Functions in the graph that took nothing from it and returned nothing. Dynamo has run each for real.
    run_for_effect: list[Any] = field(default_factory=list)
    # Functions in the graph that were given only numbers, some of them dynamic, each with those numbers.
    symbolic_calls: list[tuple[Any, tuple[Any, ...]]] = field(default_factory=list)
    # The dynamic floats that the graph takes out of its inputs, be those floats or tensors of one element.
    symbolic_floats: list[torch.SymFloat] = field(default_factory=list)
    containers: ContainerUses = field(default_factory=ContainerUses)
    calls: CallWatcher = field(init=False)
    addresses: Addresses = field(init=False)
    _of_interest: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.calls = calls = CallWatcher(lambda value: id(value) in self._of_interest)
        self.addresses = Addresses(calls)
        for hasher in dynamo.HASHERS:
            calls.hook(hasher, lambda *arguments: self.addresses.note_result)
        calls.hook(VariableTracker.__init__, self.trackers.append)
        calls.hook(VariableTracker.clone, self.containers.note_copy)
        calls.hook(builder.VariableBuilder.__call__, self._wrapping)
        calls.hook(builder.SourcelessBuilder.create, lambda tracer, value: self._without_source(value))
        calls.hook(variables.LazyVariableTracker.peek_value, lambda tracker: self.peeked.append(tracker.source))
        calls.hook(dynamo.KeyTracker.__init__, self._hashing)
        calls.hook(variables.ConstantVariable.create, self._constant)
        calls.hook(InstructionTranslatorBase.IS_OP, self._comparing)
        calls.hook(InstructionTranslatorBase.BINARY_OP, self.containers.note_operator)
        calls.hook(InstructionTranslatorBase.call_function, self._any_call)
        calls.hook(InstructionTranslatorBase.load_builtin_from_argval, self._loading_builtin)
        calls.hook(InstructionTranslatorBase._load_global, self._loading)
        calls.hook(InliningInstructionTranslator._load_global, self._loading)
        calls.hook(InstructionTranslatorBase.LOAD_DEREF, self._loading)
        calls.hook(InstructionTranslatorBase.IMPORT_NAME, self._importing)
        calls.hook(InstructionTranslatorBase.DELETE_ATTR, self._deleting)
        calls.hook(variables.PolyfilledFunctionVariable.call_function, self._calling_substitute)
        calls.hook(variables.misc.ComptimeVariable.call_function, self._running_comptime)
        calls.hook(OutputGraph.compile_subgraph, self._finishing)
        calls.hook(utils.run_node, self._running_node)
        calls.hook(decorators.mark_static_address, static_inputs.note_marking)
        for kind in VariableTrackerMeta.all_subclasses:
            for method, hook in self._hooks_for(kind).items():
                if method in vars(kind):
                    calls.hook(vars(kind)[method], hook)
        calls.ignore_below(_call_unwatched)

    def release(self) -> None:
        """Lets go of the program's objects now. The hooks form a cycle, which would keep its tensors alive."""
        self.calls.release()
        vars(self).clear()

    def _hooks_for(self, kind: type) -> dict[str, Callable[..., OnReturn | None]]:
        if issubclass(kind, variables.LazyVariableTracker):
            return {}
        hooks: dict[str, Callable[..., OnReturn | None]]
        hooks = dict.fromkeys((dynamo.GET_ATTRIBUTE, "call_obj_hasattr", "call_method"), self._asking)
        # Later versions answer for a native field, such as a function's __doc__, from a table.
        hooks["lookup_tp_getset_member"] = self._asking_for_field
        if issubclass(kind, variables.UserDefinedObjectVariable):
            hooks |= dict.fromkeys(("as_python_constant", "guard_as_python_constant"), self._unwrapping)
        if issubclass(kind, _FOLDING_TRACKERS):
            hooks["call_function"] = self._calling
        return hooks

    def _note(self, value: Any) -> None:
        if id(value) not in self.glances and literal(value) is None:
            self.glances[id(value)] = changes.glance(value)
        if type(value) is FunctionType:
            self._of_interest.add(id(value.__code__))
        if not is_fixed(home_of(value)) or not (literal(value) or issubclass(type(value), type)):
            self._of_interest.add(id(value))
            if not is_fixed(home_of(type(value))):
                self._of_interest.add(id(type(value)))

    def _wrapping(self, wrapper: Any, value: Any) -> OnReturn:
        source = wrapper.source
        self._note(value)

        def wrapped(tracker: Any) -> None:
            if tracker is not None:
                self.wrapped.append((source, value, tracker))

        return wrapped

    def _without_source(self, value: Any) -> None:
        if not issubclass(type(value), VariableTracker):
            self.unsourced[id(value)] = value
            self._note(value)

    def _hashing(self, key: Any, tracker: Any) -> None:
        if type(tracker) is variables.LazyVariableTracker:
            self.hashed[id(tracker)] = tracker

    def _constant(self, value: Any) -> None:
        if issubclass(type(value), list | set | frozenset):
            self._without_source(value)

    def _any_call(self, tracer: Any, callee: Any, args: Any, kwargs: Any) -> OnReturn | None:
        self.containers.note_call(tracer, callee, args, kwargs)
        if containers.value_behind(callee) is delattr and len(args) == 2:
            owner, name = args[0], containers.value_behind(args[1])
            if type(name) is str:
                self.asked[id(owner), name] = owner
        return self.addresses.note_call(tracer, callee, args, kwargs)

    def _deleting(self, tracer: Any, step: Any) -> None:
        # Dynamo looks for the attribute on the real object, without asking its tracker.
        self.asked[id(tracer.stack[-1]), step.argval] = tracer.stack[-1]

    def _comparing(self, tracer: Any, step: Any) -> None:
        self.compared.append(tuple(tracer.stack[-2:]))

    def _loading(self, tracer: Any, step: Any) -> OnReturn:
        def returned(result: Any) -> None:
            if tracer.stack and issubclass(type(tracker := tracer.stack[-1]), variables.LazyVariableTracker):
                self.loaded[id(tracker)] = tracker

        return returned

    def _loading_builtin(self, tracer: Any, name: str) -> None:
        # Dynamo guards on the built-ins of the outermost frame, whichever it has read.
        if tracer.f_builtins is not tracer.output.root_tx.f_builtins:
            raise NotReplayable(f"{tracer.f_code.co_qualname} has built-ins of its own, and reads {name} from them")
        self.builtins[name, id(tracer.f_globals)] = tracer.f_globals

    def _importing(self, tracer: Any, step: Any) -> None:
        level, names = (each.as_python_constant() for each in tracer.stack[-2:])
        module = importlib.util.resolve_name("." * level + step.argval, tracer.calc_package() if level else None)
        self.imports.setdefault((module, tuple(names or ())), len(self.wrapped))

    def _running_comptime(self, callee: Any, tracer: Any, *arguments: Any) -> None:
        # torch's own uses, such as mark_static, only add guards.
        if not is_fixed(str(tracer.f_globals.get("__name__"))):
            raise NotReplayable("it uses comptime, whose state another process cannot check")

    def _finishing(self, *arguments: Any) -> None:
        self.containers.is_finishing = True

    def _running_node(self, tracer: Any, node: Any, args: Any, *arguments: Any) -> OnReturn:
        if node.op == "call_function" and node.all_input_nodes and args and all(type(it) in _NUMBERS for it in args):
            self.symbolic_calls.append((node.target, tuple(args)))
        outer, self.calls.is_in_graph = self.calls.is_in_graph, True

        def returned(result: Any) -> None:
            self.calls.is_in_graph = outer
            if type(result) is torch.SymFloat and result.node._expr.is_Symbol:
                self.symbolic_floats.append(result)
            if result is None and node.op == "call_function" and not node.all_input_nodes:
                self.run_for_effect.append(node.target)

        return returned

    def _asking(self, tracker: Any, tracer: Any = None, name: Any = None, *rest: Any) -> OnReturn | None:
        if type(name) is not str:
            return None
        if name == "__hash__":
            return self.addresses.note_result
        self.asked[id(tracker), name] = tracker

        def answered(result: Any) -> None:
            if name == "_base" or is_about_tensor(result):
                self.tensor_questions.add(name)

        is_tensor = issubclass(type(tracker), variables.TensorVariable)
        return answered if is_tensor and hasattr(torch.Tensor, name) else None

    def _asking_for_field(self, tracker: Any, name: str) -> OnReturn:
        def found(field: Any) -> None:
            if field is not None:
                self.asked[id(tracker), name] = tracker

        return found

    def _unwrapping(self, tracker: Any) -> OnReturn:
        def returned(result: Any) -> None:
            if result is vars(tracker).get("value"):
                self.unwrapped[id(tracker)] = tracker

        return returned

    def _calling(self, callee: Any, tracer: Any, args: Any, kwargs: Any) -> OnReturn | None:
        function = containers.value_behind(callee)
        if (function is operator.is_ or function is operator.is_not) and len(args) == 2:
            self.compared.append(tuple(args))
        if function is id or function is hash:
            return self.addresses.note_result
        if isinstance(callee, dynamo.BuiltinTracker) and not any(function is each for each in _REVEALING_BUILTINS):
            return None
        return _note_call(self.folded, function, args, kwargs)

    def _calling_substitute(self, callee: Any, tracer: Any, args: Any, kwargs: Any) -> OnReturn | None:
        # inspect.unwrap only gives up on an endless chain by this limit, and Inductor raises it at its first compile.
        if callee.fn is sys.getrecursionlimit and tracer.f_code is inspect.unwrap.__code__:
            return None
        return _note_call(self.substituted, callee.fn, args, kwargs) if callee.can_constant_fold_through() else None

    def taking_as_constant(self, take: Any, tracer: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        call = FoldedCall(function, list(args), dict(kwargs))
        self.constant_calls.append(call)

        def run(*args: Any, **kwargs: Any) -> Any:
            # What it reads does not matter: it is called again, and its result is compared.
            call.result = _call_unwatched(function, args, kwargs)
            return call.result

        return take(tracer, run, name, args, kwargs)


def _note_call(calls: list[FoldedCall], function: Any, args: Any, kwargs: Any) -> OnReturn:
    """Adds a call to the list, and returns the function that fills in its result."""
    calls.append(call := FoldedCall(function, list(args), dict(kwargs)))
    return functools.partial(setattr, call, "result")


def _call_unwatched(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function with the hooks off."""
    return function(*args, **kwargs)


def is_about_tensor(result: Any) -> bool:
    """Returns True if a tracker that a tensor gave is an answer that Dynamo has folded."""
    kind = type(result)
    if issubclass(kind, variables.BaseListVariable):
        return any(map(is_about_tensor, result.items))
    return issubclass(kind, (variables.ConstantVariable, variables.SymNodeVariable, variables.UntypedStorageVariable))


@contextlib.contextmanager
def watching(frame: Frame, containment: Containment, on_attempt: Callable[[Sightings], None]) -> Iterator[None]:
    """Gives ``on_attempt`` new sightings each time that Dynamo starts on the frame."""
    create, run = InstructionTranslator.__init__, InstructionTranslatorBase.run
    call_back_end, take_as_constant = OutputGraph.call_user_compiler, functions.invoke_and_store_as_constant
    current: list[Sightings] = []
    roots: list[Any] = []

    def creating(tracer: Any, instructions: Any, code: Any, *args: Any, **kwargs: Any) -> None:
        if code is not frame.f_code:
            # torch compiles an operator such as cond for its own ends. Those sources are not relative to our frame.
            return _call_unwatched(create, (tracer, instructions, code, *args), kwargs)  # type: ignore[no-any-return]
        while current:
            current.pop().release()
        with containment.step():
            current.append(Sightings())
            on_attempt(current[0])
        roots[:] = [tracer]
        with current[0].calls.watching() if current else contextlib.nullcontext():
            create(tracer, instructions, code, *args, **kwargs)
        return None

    def running(tracer: Any) -> Any:
        if not (current and tracer is roots[0]):
            return _call_unwatched(run, (tracer,), {})
        with current[0].calls.watching():
            return run(tracer)

    def calling_back_end(*args: Any, **kwargs: Any) -> Any:
        with current[0].calls.paused() if current else contextlib.nullcontext():
            return call_back_end(*args, **kwargs)

    def taking(*args: Any, **kwargs: Any) -> Any:
        if current and current[0].calls.is_in_torch:
            return current[0].taking_as_constant(take_as_constant, *args, **kwargs)
        return take_as_constant(*args, **kwargs)

    def reading(note: Callable[[ContainerUses, Any, FrameType], None]) -> property:
        def on_read(tracker: Any, reader: FrameType) -> None:
            if current and current[0].calls.is_in_torch:
                with current[0].calls.paused(briefly=True), containment.step():
                    note(current[0].containers, tracker, reader)

        return containers.watched_items(on_read)

    with (
        sparing_pure_functions(),
        patches.CREATE_TRACER.replaced(creating),
        patches.RUN_TRACER.replaced(running),
        patches.CALL_BACK_END.replaced(calling_back_end),
        # To reuse a nested compile region, Dynamo compares a later block's objects without wrapping or guarding them.
        patches.CAN_REUSE_REGION.replaced(lambda *args, **kwargs: False),
        patches.TAKE_AS_CONSTANT.replaced(taking),
        patches.DICT_ITEMS.replaced(reading(ContainerUses.dict_read)),
        patches.SET_ITEMS.replaced(reading(ContainerUses.set_read)),
    ):
        yield
