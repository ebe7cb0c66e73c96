"""Cuts Inductor's generated module down to what the lean loader can run without Inductor."""

from __future__ import annotations

import ast
import builtins
import marshal
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.select_algorithm import extern_kernels

from preheat.compat import inductor
from preheat.entry.gpu import Setting
from preheat.entry.program import Wrapper
from preheat.errors import NotLean, NotReplayable
from preheat.record.cpu.assumptions import BUILDS_CPP, BUILDS_WHOLE_GRAPH
from preheat.record.cpu.kernels import KernelCache
from preheat.record.gpu import layers
from preheat.record.gpu.kernels import is_kernel
from preheat.record.gpu.shelf import GpuShelf
from preheat.record.graph.constants import stored_constant
from preheat.record.guards.paths import as_source
from preheat.replay.program.torch_loader import source_digest

_HEAVY = ("torch._inductor", "torch._dynamo", "torch._functorch", "triton.", "sympy")
# These only serve to compile the kernels.
_FOR_COMPILING = ("async_compile.wait(globals())", "triton_helpers.set_driver_to_gpu()")
_NAMESPACES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}
# How the C++ of a whole graph names an operator that it finds at run time.
_OPERATOR_IN_CPP = re.compile(r'(?:findSchemaOrThrow\("|"torch\.ops\.)(\w+)(?:::|\.)(\w+)')


class Shelves(NamedTuple):
    """Where the native code of one graph is gathered."""

    cpu: KernelCache
    gpu: GpuShelf
    # What torch's pickle of the graph holds of the program's: the classes and functions that it names, and meshes.
    pickled: list[Any]
    # As in GraphFacts.
    with_new_contexts: Container[type]
    # The graph's first inputs, which Dynamo has made attributes of it.
    lifted: Sequence[torch.Tensor]


def _kernel_call(node: ast.AST) -> ast.Call | None:
    is_kernel = isinstance(node, ast.Call) and ast.unparse(node.func) in BUILDS_CPP
    return node if is_kernel else None  # type: ignore[return-value]


def kernel_sources(source: str) -> list[str]:
    """The digest of each C++ kernel that a generated module asks for."""
    assigned = {ast.unparse(it.targets[0]): it.value for it in ast.parse(source).body if isinstance(it, ast.Assign)}

    def value(node: ast.expr) -> Any:
        return ast.literal_eval(assigned[node.id] if isinstance(node, ast.Name) else node)

    return [
        source_digest(*map(value, call.args), **{str(each.arg): value(each.value) for each in call.keywords})
        for call in filter(None, map(_kernel_call, assigned.values()))
    ]


def refuse_cpp_for_gpus(graph: CompiledFxGraph) -> None:
    if BUILDS_WHOLE_GRAPH in graph.source_code and uses_gpu(graph):
        raise NotReplayable("with cpp_wrapper, a graph for a GPU reads its kernels from this machine's folders")


def _extern_source(name: str) -> str:
    function: Any = getattr(extern_kernels, name)
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    for home, module in (("torch", torch), ("torch._C._nn", torch._C._nn)):
        if getattr(module, member := getattr(function, "__name__", ""), None) is function:
            return f"{home}.{member}"
    raise NotLean(f"it calls Inductor's own {name}")


def _defined_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            return [(alias.asname or alias.name).partition(".")[0] for alias in names]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Assign(targets=targets):
            return [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.Delete() | ast.Expr(value=ast.Constant()):
            return []
    if ast.unparse(statement) in _FOR_COMPILING:
        return []
    raise NotLean(f"its module runs `{ast.unparse(statement)[:60]}`")


def _without_inductor(statement: ast.stmt) -> ast.stmt:
    """Returns our own definition in place of an import of a helper from Inductor, and other statements as they are."""
    stand_in = inductor.STAND_INS.get(ast.unparse(statement)) if isinstance(statement, ast.ImportFrom) else None
    return ast.parse(stand_in).body[0] if stand_in else statement


def _dotted_names(statement: ast.stmt) -> Iterator[str]:
    """Each name that a statement reads, with the attributes that it takes from it."""
    inner: set[ast.AST] = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', alias.name)}." for alias in node.names)
        elif node not in inner and isinstance(node, ast.Attribute | ast.Name):
            parts, root = [], node
            while isinstance(root, ast.Attribute):
                parts.append(root.attr)
                inner.add(root := root.value)  # type: ignore[assignment]
            if isinstance(root, ast.Name):
                yield ".".join([root.id, *reversed(parts)])


def _compiled(statements: list[ast.stmt]) -> bytes:
    return marshal.dumps(compile(ast.Module(statements, []), "<preheat graph>", "exec"))


def uses_gpu(graph: CompiledFxGraph) -> bool:
    return "cuda" in graph.device_types


def from_inductor(
    graph: CompiledFxGraph,
    shelves: Shelves,
    graph_settings: Mapping[str, Setting],
    to_store: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Wrapper:
    """``to_store`` is given the module's constants by name, and returns those that the wrapper must hold."""
    refuse_cpp_for_gpus(graph)
    around = layers.around(graph.current_callable)
    scope = around.scope
    statements = list(map(_without_inductor, ast.parse(graph.source_code).body))
    definitions = {name: statement for statement in statements for name in _defined_by(statement)}
    kept: set[ast.stmt] = set()
    kernels, triton_kernels, externs, operators = {}, set(), set(), set[str]()
    constants = {name: scope[name] for name in around.constants()}
    if BUILDS_WHOLE_GRAPH in graph.source_code:
        operators.update(map(".".join, _OPERATOR_IN_CPP.findall(graph.source_code)))
    waiting, seen = ["call"], set()
    while waiting:
        dotted = waiting.pop()
        name, *attributes = dotted.split(".")
        if dotted in seen:
            continue
        seen.add(dotted)
        if dotted.startswith(_HEAVY):
            raise NotLean(f"it uses {dotted.rstrip('.')}")
        if name in _NAMESPACES and attributes:
            operators.add(f"{_NAMESPACES[name]}.{attributes[0]}")
        elif dotted.startswith("torch.ops.") and len(attributes) > 2:
            operators.add(".".join(attributes[1:3]))
        statement = definitions.get(name)
        if name == "extern_kernels":
            externs.add(attributes[0])
            waiting.append(_extern_source(attributes[0]))
        elif is_kernel(scope.get(name)):
            if attributes != ["run"]:
                raise NotLean("it does more with a Triton kernel than run it")
            triton_kernels.add(name)
        elif statement is None and isinstance(scope.get(name), torch.Tensor):
            constants[name] = scope[name]
        elif statement is None or statement in kept:
            if name in scope and statement is None and not hasattr(builtins, name):
                raise NotLean(f"Inductor gives it {name} from outside")
        elif isinstance(statement, ast.Assign) and _kernel_call(statement.value):
            kernels[name] = shelves.cpu.digest(scope[name])
        elif (
            isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant) and scope[name] is not None
        ):
            constants[name] = scope[name]
        else:
            kept.add(statement)
            waiting.extend(_dotted_names(statement))
    members = ", ".join(f"{name}={_extern_source(name)}" for name in sorted(externs))
    prelude = ast.parse(f"import torch, types\nextern_kernels = types.SimpleNamespace({members})").body
    body = prelude + [statement for statement in statements if statement in kept]
    gpu = shelves.gpu.part(graph, around, triton_kernels, body, graph_settings) if uses_gpu(graph) else None
    if gpu is None and (around.aligned or around.follows_graph):
        raise NotLean("Inductor wraps its call")
    stored = {name: stored_constant(it) for name, it in to_store(dict(sorted(constants.items()))).items()}
    return Wrapper(_compiled(body), dict(sorted(kernels.items())), stored, sorted(operators), gpu)


def from_empty_graph(module: torch.fx.GraphModule) -> Wrapper:
    """Inductor does not compile a graph that only hands on its inputs."""
    inputs = {node: index for index, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    outputs = module.graph.output_node().args[0] or ()
    if len(module.graph.nodes) != len(inputs) + 1:
        raise NotLean("Inductor left its graph as it was")
    results = [f"args[{inputs[each]}]" if isinstance(each, torch.fx.Node) else as_source(each) for each in outputs]
    return Wrapper(_compiled(ast.parse(f"def call(args): return [{', '.join(results)}]").body), {}, {}, [])
