"""Watches Inductor's ``freezing``, which computes constants from the weights and takes the weights out of the graph.

An entry holds the steps that led from the weights to each constant, and not the constants. So it stays small, and a
weight that is packed for one CPU is packed anew for the next.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._inductor import compile_fx
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from preheat.compat import patches
from preheat.entry.program import Fold, Part
from preheat.errors import NotReplayable
from preheat.record.graph.constants import stored_constant
from preheat.record.guards.paths import as_source
from preheat.replay import subclasses
from preheat.replay.identity import custom_operators, weights
from preheat.replay.identity.fingerprint import cells
from preheat.replay.program import folding
from preheat.replay.tensors import device_name

# Of the constants whose making was not seen, and which are therefore stored whole.
MOST_STORED_BYTES = 16 * 2**20
_HALF_PRECISION = (torch.bfloat16, torch.float16)


class _Step(NamedTuple):
    # The names of its results, with "_" for one that is of no interest.
    targets: str
    call: str
    reads: frozenset[str]
    operator: str


def _is_real(value: Any) -> bool:
    """Returns True for a tensor that holds its values itself, as a fake or a wrapper does not."""
    is_tensor = issubclass(type(value), torch.Tensor)
    return is_tensor and not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python) and not value.is_meta


class _Tape(TorchFunctionMode):  # type: ignore[misc]
    """Notes each call that makes a tensor from a weight, or from the result of such a call.

    It is no dispatch mode, since Inductor switches those off while it works on real tensors.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.names = WeakIdKeyDictionary({it: f"w{index}" for index, it in enumerate(inputs) if _is_real(it)})
        self.steps: dict[str, _Step] = {}
        # The other tensors that those calls were given.
        self.literals: dict[str, torch.Tensor] = {}
        self.custom_operator = ""
        self._numbers = itertools.count()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        results = result if isinstance(result, list | tuple) else [result]
        if any(map(_is_real, results)):
            self.custom_operator = self.custom_operator or next(iter(custom_operators.names_of(function)), "")
            if any(_is_real(each) and each in self.names for each in tree_leaves((args, kwargs))):
                # A constant that comes of a call which cannot be written down is stored whole.
                with contextlib.suppress(NotReplayable):
                    self._note(function, args, kwargs or {}, result)
        return result

    def _note(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if (name := resolve_name(function)) is None:
            return
        is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        reads: set[str] = set()
        given = [self._source(it, reads) for it in args]
        given += [f"{key}={self._source(it, reads)}" for key, it in kwargs.items()]
        is_several = isinstance(result, list | tuple)
        targets = [self._name(each) for each in (result if is_several else [result])]
        call = f"{'torch.ops.' * is_operator}{name}({', '.join(given)})"
        operator = ".".join(name.split(".")[:2]) * is_operator
        step = _Step(", ".join(targets) + "," * is_several, call, frozenset(reads), operator)
        self.steps.update((target, step) for target in targets if target != "_")

    def _name(self, result: Any) -> str:
        if not _is_real(result) or result in self.names:
            return "_"
        self.names[result] = name = f"v{next(self._numbers)}"
        return name

    def _source(self, value: Any, reads: set[str]) -> str:
        if isinstance(value, list | tuple) and type(value) is not torch.Size:
            items = "".join(f"{self._source(item, reads)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) is torch.device and value.index is not None:
            return f"device({device_name(value)!r})"
        if not _is_real(value):
            # Inductor's own calls give sizes as SymPy's integers.
            return as_source(int(value) if getattr(type(value), "is_Integer", False) is True else value)
        if (name := self.names.get(value)) is None:
            self.literals[name := f"c{next(self._numbers)}"] = value
        reads.add(name)
        return str(name)

    def leading_to(self, names: Sequence[str]) -> list[_Step]:
        """Returns the steps that these tensors come of, in the order in which they were taken."""
        needed, waiting = set(), list(names)
        while waiting:
            if (step := self.steps.get(waiting.pop())) is not None and step not in needed:
                needed.add(step)
                waiting += step.reads
        return [step for step in dict.fromkeys(self.steps.values()) if step in needed]


def _fold_source(inputs: Sequence[str], steps: Sequence[_Step], results: Mapping[str, str]) -> str:
    """Returns a generator of the constants. It drops each tensor after its last use, as there may be gigabytes."""
    last_reader = {name: step for step in steps for name in step.reads}

    def yields(names: Sequence[str]) -> list[str]:
        return [f"yield {constant!r}, {name}" for constant, name in results.items() if name in names]

    lines = yields(inputs)
    for step in steps:
        made = [name for name in step.targets.replace(",", " ").split() if name != "_"]
        spent = [name for name in (*sorted(step.reads), *made) if last_reader.get(name, step) is step]
        lines += [f"{step.targets} = {step.call}", *yields(made), *(f"del {it}" for it in spent if it[0] == "v")]
    return "\n    ".join([f"def fold({', '.join(inputs)}):", "yield from ()", *lines])


def _are_equal(made: torch.Tensor, constant: torch.Tensor) -> bool:
    if made.is_mkldnn or constant.is_mkldnn:
        # The padding of a packed weight is not initialised, so its bytes cannot be compared.
        return (made.layout, made.dtype, made.shape) == (constant.layout, constant.dtype, constant.shape)
    return made.device == constant.device and weights.digest(made) == weights.digest(constant)


@dataclass
class Freezing:
    """What Inductor did to freeze one graph. It stays empty if there was no freezing."""

    # The function that drops the weights from the inputs, and the compiled graph that it calls.
    wrapper: Any = None
    graph: Any = None
    # Positions among the inputs of the flat graph.
    kept: list[int] = field(default_factory=list)
    frozen: list[int] = field(default_factory=list)
    # Whether oneDNN was given weights of a type that only some CPUs can compute with.
    needs_this_cpu: bool = False
    _tape: _Tape | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        freeze_and_compile = compile_fx.fw_compiler_freezing

        def watched(*args: Any, **kwargs: Any) -> Any:
            inputs = list(torch._guards.TracingContext.get().params_flat_unwrap_subclasses)
            with _Tape(inputs) as self._tape:
                self.wrapper = freeze_and_compile(*args, **kwargs)
            held = cells(self.wrapper)
            self.graph, self.kept = held.get("optimized_function"), list(held.get("preserved_arg_indices", ()))
            self.frozen = sorted(set(range(len(inputs))).difference(self.kept))
            return self.wrapper

        with patches.FREEZE.replaced(watched):
            yield

    def is_derived(self, constant: Any) -> bool:
        return self._tape is not None and _is_real(constant) and constant in self._tape.names

    def fold(self, derived: Mapping[str, torch.Tensor], parts: Sequence[Part], lifted: Sequence[torch.Tensor]) -> Fold:
        """Returns how to make the constants again, once that has given the very same ones.

        ``parts`` says where each input of the flat graph comes from.
        """
        tape = self._tape
        assert tape is not None
        if tape.custom_operator:
            # Inductor may have written its result into a kernel, and the operator's own code is never compared.
            raise NotReplayable(f"freezing ran the operator {tape.custom_operator} on weights or constants")
        results = {name: tape.names[constant] for name, constant in derived.items()}
        steps = tape.leading_to(list(results.values()))
        read = {name for step in steps for name in step.reads}
        literals = {name: tape.literals[name] for name in sorted(read & tape.literals.keys())}
        refuse_unless_storable(literals, lifted)
        used = [index for index in self.frozen if f"w{index}" in read or f"w{index}" in results.values()]
        source = _fold_source([f"w{index}" for index in used], steps, results)
        code, sources = marshal.dumps(compile(source, "<preheat fold>", "exec")), [parts[index] for index in used]
        with _disable_current_modes():
            made = folding.constants(code, sources, literals, lifted)
            if {name for name, again in made if _are_equal(again, derived[name])} != derived.keys():
                raise NotReplayable("freezing made its constants in a way that cannot be repeated")
        self.needs_this_cpu = any(it.is_cpu and it.dtype in _HALF_PRECISION for it in derived.values())
        operators = sorted({step.operator for step in steps} - {""})
        stored = {name: stored_constant(literal) for name, literal in literals.items()}
        return Fold(code, sources, stored, operators, [parts[index] for index in self.kept])


def refuse_unless_storable(constants: Mapping[str, Any], lifted: Sequence[torch.Tensor]) -> None:
    """Raises unless copies of these constants may go into an entry."""
    dense = [it for it in constants.values() if _is_real(it) and it.layout is torch.strided]
    storages = {it.untyped_storage()._cdata for it in subclasses.unwrapped(lifted)}
    if any(it.untyped_storage()._cdata in storages for it in dense):
        raise NotReplayable("freezing made a view of a weight in a way that cannot be repeated")
    if (size := sum(it.nbytes for it in dense)) > MOST_STORED_BYTES:
        raise NotReplayable(f"freezing made {size // 2**20} MiB of constants in a way that cannot be repeated")
