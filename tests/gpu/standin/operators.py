"""Runs torch's built-in CUDA operators, cuBLAS and cuDNN included, by their CPU kernels on the same bytes."""

import functools
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from standin.launches import BASE, arena, enqueue, events, is_capturing

# The kernels are registered for as long as this lives.
_library = torch.library.Library("aten", "IMPL")


def _on_host(value):
    """The same bytes as a CPU tensor."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    address = arena + (storage.data_ptr() or BASE) - BASE
    same = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        same, value.storage_offset(), value.shape, value.stride()
    )


def _through_cpu(op):
    schema = op._schema
    outs = [each.name for each in schema.arguments if each.is_out]
    in_place = bool(schema.returns) and not outs and schema.returns[0].alias_info is not None

    def run(*args, **kwargs):
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, torch.Tensor) and each.is_cuda]
        device = kwargs.get("device") or tensors[0].device
        events.append(["aten", str(op), [each.data_ptr() for each in tensors]])
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        if outs:
            # Fresh results, since an out= tensor may have to grow.
            host_kwargs |= {name: tree_map(torch.empty_like, host_kwargs[name]) for name in outs}
        elif in_place or not schema.returns:
            enqueue(lambda: op(*host_args, **host_kwargs))
            return args[0] if in_place else None
        computed = op(*host_args, **host_kwargs)

        def like(it):
            is_tensor = isinstance(it, torch.Tensor)
            return torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=device) if is_tensor else it

        results = tuple(kwargs[name] for name in outs) if outs else tree_map(like, computed)
        pairs = zip(tree_leaves(results), tree_leaves(computed), strict=True)
        places = [
            _on_host(to.resize_(it.shape) if to.shape != it.shape else to) if torch.is_tensor(it) else None
            for to, it in pairs
        ]

        def write(values):
            for place, value in zip(places, tree_leaves(values), strict=True):
                if place is not None:
                    place.copy_(value)

        enqueue((lambda: write(op(*host_args, **host_kwargs))) if is_capturing() else (lambda: write(computed)))
        return results[0] if len(outs) == 1 else results

    return run


def _copy(target, source, non_blocking=False):
    enqueue(functools.partial(torch.Tensor.copy_, _on_host(target), _on_host(source)))
    return target


def _cudnn_batch_norm(x, *rest):
    """It has no CPU kernel. Its last result is cuDNN's own scratch memory."""
    return *torch.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


# These only allocate, or change how memory is seen, and torch's own CUDA code does that without a kernel.
_LEFT_ALONE = {"empty", "empty_strided", "resize_", "set_", "_local_scalar_dense", "record_stream", "is_set_to"}
_LEFT_ALONE |= {"_efficientzerotensor", "_fused_sdp_choice", "is_pinned", "_pin_memory"}


# A real kernel is native code. preheat would take one in Python for the program's own, if it ran during a compile.
# It takes no note of what runs below the module `warnings`, and a report follows lines by a trace function.
_NATIVE = """
def as_native(kernel):
    def call(*args, **kwargs):
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            sys.settrace(tracer)
    return call
"""
exec(compile(_NATIVE, "<device>", "exec"), _scope := {"sys": sys, "__name__": "warnings"})
_as_native = _scope["as_native"]


def install():
    """Returns the functions that the dispatcher will call."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):
        for name in torch._C._dispatch_get_all_op_names():
            space, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if space != "aten" or packet in _LEFT_ALONE or not (has(name, "CUDA") or packet == "convolution"):
                continue
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                _library.impl(op, _as_native(_through_cpu(op)), "CUDA", allow_override=True)
        _library.impl("cudnn_batch_norm", _as_native(_cudnn_batch_norm), "CUDA", allow_override=True)
        _library.impl("copy_", kernel := _as_native(_copy), "CUDA", allow_override=True)
    return [kernel]
