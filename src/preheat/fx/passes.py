"""Runs users' passes on the graph that Dynamo hands to the back end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from preheat.compat import inductor
from preheat.fx import values
from preheat.fx.errors import GraphError, PassError, one_line
from preheat.fx.updater import FakeTensorUpdater

Pass = Callable[[GraphModule], Any]


def check_passes(passes: Any) -> tuple[Pass, ...]:
    if not isinstance(passes, list | tuple):
        raise PassError(f"passes must be a list of functions, not {type(passes).__name__}")
    for position, each in enumerate(passes):
        if isinstance(each, type):
            raise PassError(f"passes[{position}] is the class {each.__qualname__}: give an instance of it")
        if not callable(each):
            raise PassError(f"passes[{position}] is not callable: {each!r}")
    return tuple(passes)


def run_passes(graph_module: GraphModule, passes: Sequence[Pass], example_inputs: Sequence[Any]) -> GraphModule:
    """Applies each pass in turn. A pass edits the module in place or returns another, and sees current metadata.

    ``example_inputs`` are used only if the graph has no metadata of its own.
    """
    module = values.module_of(graph_module)
    if not (passes := check_passes(passes)):
        return module
    is_bare = all(values.recorded(node) is values.MISSING for node in module.graph.nodes)
    updater = FakeTensorUpdater(module, example_inputs if is_bare else None)
    updater.update()
    for position, each in enumerate(passes):
        name = f"passes[{position}] ({_name_of(each)})"
        graph, inputs, outputs = module.graph, module.graph.find_nodes(op="placeholder"), _outputs(module)
        with _blaming(f"{name} raised"):
            returned = each(module)
        edited = _result(returned, module, name)
        with _blaming(f"{name} left a broken graph:"):
            _check_signature(edited, len(inputs), outputs)
            _lint(edited)
            if edited is module and edited.graph is graph:
                updater.update()
            else:
                _inherit(edited, module, inputs)
                updater = FakeTensorUpdater(edited)
                updater.update(full=True)
        module = edited
    _lift_new_tensors(module)
    return module


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PassError(f"{what} {error if isinstance(error, GraphError) else one_line(error)}") from error


def _result(returned: Any, module: GraphModule, name: str) -> GraphModule:
    # torch's own passes return a PassResult, and its helpers a flag, a count or a list of matches.
    returned = getattr(returned, "graph_module", returned)
    if isinstance(returned, GraphModule):
        return returned
    if isinstance(returned, Graph):
        module.graph = returned
    elif not (returned is None or isinstance(returned, int | list)):
        raise PassError(f"{name} must return a GraphModule or None, not {type(returned).__name__}")
    return module


def _outputs(module: GraphModule) -> int:
    return sum(len(values.leaves(node.args)) for node in module.graph.find_nodes(op="output"))


def _check_signature(module: GraphModule, inputs: int, outputs: int) -> None:
    """Raises if the number of inputs or outputs has changed. The code that calls the graph is already written."""
    now = len(module.graph.find_nodes(op="placeholder")), _outputs(module)
    if now != (inputs, outputs):
        raise GraphError(f"it had {inputs} inputs and {outputs} outputs, and now has {now[0]} and {now[1]}")


def _lint(module: GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, GraphModule):
            each.graph.lint()
            each.recompile()


def _inherit(new: GraphModule, old: GraphModule, inputs: Sequence[Any]) -> None:
    """Copies to a new module and its placeholders the metadata from which AOTAutograd learns each input's source."""
    new.meta = old.meta | new.meta
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason", "_backend_id"):
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))
    for node, original in zip(new.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta = {key: it for key, it in node.meta.items() if key not in values.KEYS} | original.meta
        if hasattr(original, "_dynamo_source"):
            node._dynamo_source = original._dynamo_source


def _lift_new_tensors(module: GraphModule) -> None:
    """Makes each tensor that a pass added a buffer with a source, since AOTAutograd accepts no other kind."""
    if (sources := getattr(module, "_param_name_to_source", None)) is None:
        return
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        owner = module.get_submodule(path)
        if isinstance(vars(owner).get(name), torch.Tensor):
            owner.register_buffer(name, vars(owner).pop(name))
    held = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    added = {name: inductor.constant_source(f"added_by_a_pass_{index}") for index, (name, _) in enumerate(held)}
    module._param_name_to_source = added | sources
    tensors = [tensor for name, tensor in held if name not in sources]
    if tensors:
        # A graph loaded from the store holds its lifted inputs weakly, and nothing but this module has these.
        inductor.keep_with_variant(tensors)
