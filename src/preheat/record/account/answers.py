"""Accounts for what was computed for real while Dynamo traced.

A question that can be asked again is stored as a path, with its answer. Other code is fingerprinted with all that it
can reach.
"""

from __future__ import annotations

import abc
import importlib.machinery
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables import torch as torch_variables

from preheat.entry.guards import Probe
from preheat.errors import NotReplayable
from preheat.record.account import observed, tensors
from preheat.record.account.calls import QUESTIONS, RealCall, function_of
from preheat.record.account.census import NOT_CONSTANT, Census
from preheat.record.account.sightings import FoldedCall, is_about_tensor
from preheat.record.account.trackers import Depth
from preheat.record.graph.builder import BuiltGraph
from preheat.record.guards.paths import as_source, escaped, is_process_group
from preheat.record.guards.translator import Translator
from preheat.replay.identity.fingerprint import is_torch_function, is_torch_name, literal, name_of
from preheat.replay.identity.origins import home_of, is_compiler, is_fixed, is_query, is_traced_state

_FIELD = re.compile(r"\{\w*[.\[][^{}]*\}")
# Functions that only assert or log, and those that torch.func calls in pairs or to set itself up.
_LEAVES_NO_TRACE = re.compile(
    r"_*(sym_)?(assert|check|constrain|log_api|lazy_load|maybe_load|(vmap|grad|jvp|func)_(in|de)crement|set_fwd_grad)"
    r"|_*(exit_dual_level|set_inplace_requires_grad|saved_tensors_hooks|push_dynamic_layer)"
)
_PURE_MODULES = re.compile(r"(builtins|_?operator|_?struct|math|typing|itertools|_?functools|torch|optree)\b")


class Answers:
    def __init__(self, guards: Translator, census: Census, graphs: Sequence[BuiltGraph], walked: set[int]) -> None:
        self.guards = guards
        self.table = guards.table
        self.census = census
        self.sightings = census.sightings
        self.graphs = graphs
        self.facts = [built.facts for built in graphs if built.facts is not None]
        self.walked = walked.union(*(facts.walked for facts in self.facts))

    def objects_to_locate(self) -> Iterator[Any]:
        for facts in self.facts:
            yield from facts.opaque
        for call in self.sightings.calls.real_calls.values():
            if not self._is_question(call):
                functions = list(filter(None, map(function_of, call.frames.values())))
                self.census.names.update(function.__name__ for function in functions)
                yield from (function for function in functions if id(function.__code__) not in self.walked)
            if call.frame.f_code.co_name in ("__instancecheck__", "__subclasscheck__"):
                classes = (each if isinstance(each, type) else type(each) for each in call.arguments)
                yield from (each for each in classes if not is_fixed(home_of(each)))
        for constant in self.sightings.constant_calls:
            self._constant_call(constant)

    def write(self) -> None:
        targets = [target for facts in self.facts for target in facts.opaque]
        real_calls = self.sightings.calls.real_calls.values()
        calls = [call for call in real_calls if not (self._is_question(call) and self._ask_again(call))]
        if observed.applies(self.guards, self.graphs):
            observed.write(self.guards, self.census, self.graphs, targets, calls, self.walked)
        else:
            for target in targets:
                self._opaque(target)
            for call in calls:
                self._walk(call)
        for folded in self.sightings.folded:
            if folded.result is not None:
                self._folded(folded)
            else:
                self._failed(folded)
        for substituted in self.sightings.substituted:
            self._substituted(substituted)
        for function in filter(_changes_the_process, self.sightings.run_for_effect):
            raise NotReplayable(
                f"it calls {function.__name__}(), which takes effect only while Dynamo traces; "
                "call it outside the compiled function"
            )
        self._ranks()
        if not self.census.names.isdisjoint(("format", "format_map")) and any(map(_FIELD.search, self.census.texts)):
            raise NotReplayable("a format string reads an attribute or an item, out of Dynamo's sight; use an f-string")
        tensors.write(self.guards, self.sightings.tensor_questions, self.census.names, self.graphs)

    def _located(self, value: Any) -> list[int]:
        seen = self.census.objects.get(id(value))
        return list(seen.paths) if seen and seen.paths else [self.table.locate(value)]

    def _opaque(self, value: Any) -> None:
        for path in self._located(value):
            self.guards.note_identity(path)
            fingerprint = self.guards.fact(path, Probe.OPAQUE)
            self.walked.update(map(id, self.guards.fingerprints.walked.get(fingerprint, ())))

    def _walk(self, call: RealCall) -> None:
        if all(code in self.walked for code in call.frames) and call.is_in_graph:
            return
        for each in call.arguments:
            seen = self.census.objects.get(id(each))
            if seen and seen.paths and literal(each) is None and not call.is_in_graph and call.frames:
                self._opaque(each)
        for code, frame in call.frames.items():
            if code not in self.walked:
                if (function := function_of(frame)) is None:
                    raise NotReplayable(f"{frame.f_code.co_qualname} ran outside Dynamo's sight")
                self._opaque(function)

    def _is_question(self, call: RealCall) -> bool:
        return not call.is_in_graph and self._question(call) is not None

    def _question(self, call: RealCall) -> tuple[str, list[Any]] | None:
        """Returns a template and its arguments, if the call is of a hook that only reports on its object."""
        function = function_of(call.frame)
        if function is None or not call.arguments or inspect.isgeneratorfunction(function):
            return None
        owner, scope = call.arguments[0], function.__globals__
        if scope.get("__getattr__") is function:
            return "outcome(getattr, ARGUMENTS)", [sys.modules.get(scope["__name__"]), *call.arguments]
        for name, member in (pair for base in type(owner).__mro__ for pair in vars(base).items()):
            if member is function and name in QUESTIONS:
                is_first = inspect.getattr_static(type(owner), name) is function
                return (f"outcome(type(OWNER).{name}, ARGUMENTS)", call.arguments) if is_first else None
            if isinstance(member, property) and member.fget is function:
                return "outcome(getattr, ARGUMENTS)", [owner, name]
        return None

    def _ask_again(self, call: RealCall) -> bool:
        question = self._question(call)
        assert question is not None
        template, arguments = question
        if "__instancecheck__" in template and len(arguments) == 2:
            base, instance = arguments
            by_class = function_of(call.frame) is vars(abc.ABCMeta)["__instancecheck__"]
            if by_class or (not call.frames and self.census.path_of(instance) is None):
                template, arguments = "outcome(issubclass, ARGUMENTS)", [type(instance), base]
        homes = [home_of(each) for each in arguments if isinstance(each, type)]
        if len(homes) == len(arguments) and (all(map(is_fixed, homes)) or any(map(is_compiler, homes))):
            return True  # Dynamo was sorting a value into kinds of its own.
        path = self._call_path(template, arguments)
        if path is not None:
            self.guards.fact(path, Probe.ANSWER)
        return path is not None

    def _call_path(self, template: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> int | None:
        """Returns None if an argument can be neither written down nor found again."""
        parents: list[int] = []
        spelled = []
        for prefix, value in [*(("", it) for it in args), *((f"{k}=", it) for k, it in (kwargs or {}).items())]:
            try:
                spelled.append(prefix + escaped(as_source(value)))
            except NotReplayable:
                path = self.table.locate(value) if is_process_group(value) else self.census.path_of(value)
                if path is None:
                    return None
                spelled.append(f"{prefix}{{{len(parents)}}}")
                parents.append(path)
        template = template.replace("OWNER", spelled[0]).replace("REST", ", ".join(spelled[1:]))
        return self.table.add(template.replace("ARGUMENTS", ", ".join(spelled)), *parents)

    def _repeated(self, call: FoldedCall, template: str = "OWNER(REST)") -> int:
        """Returns a path that makes the call again."""
        args = [self.census.real(each) for each in call.args]
        kwargs = {name: self.census.real(each) for name, each in call.kwargs.items()}
        function = call.function
        if isinstance(function, types.MethodType):
            args, function = [function.__self__, *args], function.__func__
        self.census.at(self.table.locate(function), Depth.SHAPE)
        is_plain = not any(each is NOT_CONSTANT or isinstance(each, torch.Tensor) for each in (*args, *kwargs.values()))
        path = self._call_path(template, [function, *args], kwargs) if is_plain else None
        if path is None:
            raise NotReplayable(f"Dynamo took a result of {name_of(function)} as constant, and it cannot be repeated")
        return path

    def _answered_again(self, call: FoldedCall) -> int:
        """Returns a path that repeats a question about the process. Refuses if the compile has changed the answer."""
        path = self._repeated(call)
        traced, now = literal(self.census.real(call.result)), literal(self.table.values[path])
        if traced is not None and now is not None and traced != now:
            raise NotReplayable(f"{self.table.name(path)} gave one answer to the trace, and another after the compile")
        return path

    def _constant_call(self, call: FoldedCall) -> None:
        path = self._repeated(call)
        result, outliner = self.table.values[path], self.guards.outliner
        if any(isinstance(each, torch.Tensor) for each in torch.utils._pytree.tree_leaves(result)):
            raise NotReplayable(f"{self.table.name(path)} is a tensor that was taken as a constant")
        if outliner.whole(call.result) != outliner.whole(result):
            raise NotReplayable(f"{self.table.name(path)} is marked constant, and gives another result each time")
        self.census.at(path, Depth.WHOLE)
        self.guards.constant_results[id(call.result)] = path
        self.census.stand_in(call.result, result)

    def _folded(self, call: FoldedCall) -> None:
        function = call.function
        if function is isinstance or function is issubclass:
            self._virtual_bases(call)
        elif function is torch.autograd.grad or getattr(function, "__name__", "") == "_autograd_grad":
            self.sightings.tensor_questions.add("backward")
        elif any(function is each for each in (str, repr, format, ascii, dir)):
            seen = self.census.seen_through(call.args[0]) if call.args else None
            if seen and seen.paths and (function is dir or self._is_printed_for_real(call.args[0], seen.value)):
                self.guards.fact(self.table.add(f"outcome({function.__name__}, {{0}})", min(seen.paths)), Probe.ANSWER)
        elif any(map(_holds_tensor, (*call.args, *call.kwargs.values()))):
            if is_about_tensor(call.result):
                self.sightings.tensor_questions.add(getattr(function, "__name__", ""))
        elif self._asks_about_the_process(call):
            path = self._answered_again(call)
            if isinstance(self.table.values[path], importlib.machinery.ModuleSpec | None):
                is_read = any(self.census.real(it) is self.census.real(call.result) for it in self._specs_read())
                path = path if is_read else self.table.add("{0} is None", path)
            self.guards.fact(path, Probe.WHOLE)

    def _failed(self, call: FoldedCall) -> None:
        """Asks again a question about the process that raised, since the traced code may have caught the error."""
        module, name = str(getattr(call.function, "__module__", "")), getattr(call.function, "__name__", "")
        is_question = module.startswith("importlib") or (is_torch_name(module) and is_query(name))
        if is_question and not (is_compiler(module) or any(map(_holds_tensor, (*call.args, *call.kwargs.values())))):
            self.guards.fact(self._repeated(call, "outcome(ARGUMENTS)"), Probe.ANSWER)

    def _is_printed_for_real(self, tracker: Any, value: Any) -> bool:
        printers = (inspect.getattr_static(type(value), name) for name in ("__str__", "__repr__", "__format__"))
        is_traced = any(id(getattr(each, "__code__", None)) in self.census.traced for each in printers)
        return issubclass(type(tracker.unwrap()), variables.UserDefinedObjectVariable) and not is_traced

    def _substituted(self, call: FoldedCall) -> None:
        function = call.function
        is_pure = function in (sys.intern, os.fspath) or _PURE_MODULES.match(str(getattr(function, "__module__", "")))
        if is_pure or call.result is None:
            return
        if all(each.is_python_constant() for each in (*call.args, *call.kwargs.values())):
            if self.census.real(call.result) is None:
                raise NotReplayable(f"Dynamo called {name_of(function)} while it traced, and never does again")
            self.guards.fact(self._answered_again(call), Probe.WHOLE)

    def _virtual_bases(self, call: FoldedCall) -> None:
        """Asks again whether one of torch's or Python's classes is registered with an ABC. Others are seen to run."""
        if len(call.args) != 2:
            return
        kind = call.args[0].python_type() if call.function is isinstance else self.census.real(call.args[0])
        given = torch.utils._pytree.tree_leaves(self.census.real(call.args[1]))
        for base in (each for it in given for each in (it, *typing.get_args(it)) if isinstance(each, abc.ABCMeta)):
            if (path := self._call_path("outcome(issubclass, ARGUMENTS)", [kind, base])) is not None:
                self.guards.fact(path, Probe.ANSWER)

    def _specs_read(self) -> list[Any]:
        asked = self.sightings.asked.values()
        return [each for each in asked if isinstance(vars(each).get("value"), importlib.machinery.ModuleSpec)]

    def _asks_about_the_process(self, call: FoldedCall) -> bool:
        function = call.function
        module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
        if module.startswith("importlib"):
            return True
        result = self.census.real(call.result)
        if result is NOT_CONSTANT or module in ("math", "re") or is_compiler(module) or is_traced_state(name):
            return False
        if function in torch_variables.tracing_state_functions():
            return False
        if is_query(name) or (module.startswith("torch.distributed") and result is not None):
            return True
        if result is not None and not (call.args or call.kwargs):
            return function in torch_variables.constant_fold_functions or self._refuse_call(function)
        return False

    def _refuse_call(self, function: Any) -> bool:
        raise NotReplayable(f"Dynamo took the result of {name_of(function)}() as a constant")

    def _ranks(self) -> None:
        """Ranks share an entry unless the code asks for its own."""
        for (_, name), tracker in self.sightings.asked.items():
            if name == "rank" and is_process_group(self.census.real(tracker)):
                if (path := self.census.path_of_source(tracker.source)) is None:
                    raise NotReplayable("it asks for its rank in a group that cannot be found again")
                self.guards.answer("{0}.rank()", path)


def _changes_the_process(function: Any) -> bool:
    """Returns True unless a function that was run only for its effect is known to have none that lasts.

    The compiled graph leaves such a call out. An operator stays in it, and the program's own code is fingerprinted.
    """
    is_native = isinstance(function, types.BuiltinFunctionType)
    if not (is_native or is_torch_function(function)):
        return False
    return not is_compiler(str(function.__module__)) and not _LEAVES_NO_TRACE.match(function.__name__)


def _holds_tensor(tracker: Any) -> bool:
    tracker = tracker.unwrap()
    if issubclass(type(tracker), variables.BaseListVariable):
        return any(map(_holds_tensor, tracker.items))
    return issubclass(type(tracker), (variables.TensorVariable, variables.SymNodeVariable))
