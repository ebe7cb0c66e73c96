"""FLOPs of torch's own operators. A multiply-add counts as two; biases, scaling and activations count as nothing.

A formula takes the operator's positional arguments, with each tensor replaced by its shape. It returns None where
those do not settle the count.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, TypeAlias, TypeVar

# An int, or a sympy expression where sizes are symbolic.
Count: TypeAlias = Any
Shape: TypeAlias = Sequence[Count]
Formula: TypeAlias = Callable[..., Count]
F = TypeVar("F", bound=Formula)

FORMULAS: dict[str, Formula] = {}


def _counts(names: str, first: int = 0) -> Callable[[F], F]:
    """Registers a formula for these operators. It gets their arguments from position ``first`` on."""

    def register(formula: F) -> F:
        for name in names.split():
            FORMULAS[name if "::" in name else f"aten::{name}"] = lambda *args: formula(*args[first:])
        return formula

    return register


def _broadcast(a: Shape, b: Shape) -> Count:
    """Returns the number of elements of two shapes broadcast together."""
    return prod(y if x == 1 else x for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1))


# Matrix products


@_counts("mm bmm mv dot vdot matmul linalg_matmul _int_mm _scaled_mm _scaled_mm_v2")
@_counts("addmm addmm_ addmv addmv_ addbmm addbmm_ baddbmm baddbmm_ _addmm_activation", first=1)
def _product(a: Shape, b: Shape, *_: Any) -> Count:
    rows = a[-2] if len(a) > 1 else 1
    columns = b[-1] if len(b) > 1 else 1
    return 2 * _broadcast(a[:-2], b[:-2]) * rows * a[-1] * columns


@_counts("matmul_backward")
def _product_backward(_: Shape, a: Shape, b: Shape, wanted: Sequence[bool]) -> Count:
    return _product(a, b) * sum(wanted)


@_counts("inductor::_mm_plus_mm")
def _two_products(a: Shape, b: Shape, c: Shape, d: Shape, *_: Any) -> Count:
    return _product(a, b) + _product(c, d)


@_counts("_foreach_mm")
def _many_products(left: Sequence[Shape], right: Sequence[Shape]) -> Count:
    return sum(_product(a, b) for a, b in zip(left, right, strict=True))


@_counts("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _grouped_product(a: Shape, b: Shape, *_: Any) -> Count:
    """Counts a grouped product.

    A 2-D operand is cut into the groups, so each of its parts meets one matrix of the other.
    """
    return _product(a, b) if len(a) == len(b) else _product(a[-2:], b[-2:])


@_counts("addr addr_", first=1)
def _outer_product(a: Shape, b: Shape, *_: Any) -> Count:
    return 2 * a[0] * b[0]


@_counts("linear mkldnn_linear _weight_int8pack_mm onednn::linear_dynamic_fp16 onednn::linear_relu_dynamic_fp16")
@_counts("quantized::linear_dynamic_fp16_unpacked_weight")
def _linear(x: Shape, weight: Shape, *_: Any) -> Count:
    return 2 * prod(x[:-1]) * prod(weight)


@_counts("linear_backward mkldnn_linear_backward")
def _linear_backward(x: Shape, _: Shape, weight: Shape, wanted: Sequence[bool]) -> Count:
    return _linear(x, weight) * sum(wanted[:2])


@_counts("mkl::_mkl_linear")
def _mkl_linear(x: Shape, _packed: Shape, weight: Shape, *_: Any) -> Count:
    return _linear(x, weight)


@_counts("mkldnn::_linear_pointwise")
def _fused_linear(x: Shape, second: Shape, third: Shape | None, *_: Any) -> Count:
    """Counts a fused linear. The binary overload has its other operand before the weight. A bias is never 2-D."""
    return _linear(x, third if third and len(third) == 2 else second)


@_counts("onednn::qlinear_pointwise")
def _quantized_linear(x: Shape, _scale: Any, _zero: Any, weight: Shape, *_: Any) -> Count:
    return _linear(x, weight)


@_counts("_weight_int4pack_mm _weight_int4pack_mm_for_cpu quantized::int4mm_packed_weight_cpu")
def _int4_linear(x: Shape, _packed: Shape, _group: Any, scales: Shape) -> Count:
    return 2 * prod(x) * scales[1]


@_counts("bilinear")
def _bilinear(x: Shape, _: Shape, weight: Shape, *__: Any) -> Count:
    return _linear(x, weight)


@_counts("_trilinear")
def _trilinear(*args: Any) -> Count:
    extents: dict[int, Count] = {}
    for shape, missing in zip(args[:3], args[3:6], strict=True):
        axes = [axis for axis in range(len(shape) + len(missing)) if axis not in missing]
        extents |= {axis: size for axis, size in zip(axes, shape, strict=True) if size != 1}
    return 2 * prod(extents.values())


# Convolutions. Every weight meets every output position once, or every input position if it is transposed.
# A grouped weight is smaller by the number of groups, so they need no term of their own.


def _per_axis(setting: Any, axes: int, default: int) -> Sequence[Count]:
    values = list(setting) if isinstance(setting, list | tuple) else [] if setting is None else [setting]
    return values if len(values) == axes else (values or [default]) * axes


def _convolve(x: Shape, weight: Shape, stride: Any = None, padding: Any = None, dilation: Any = None) -> Count:
    axes = len(weight) - 2
    sizes = x[-axes:]
    if padding != "same":
        pads = _per_axis(None if padding == "valid" else padding, axes, 0)
        settings = zip(sizes, weight[2:], _per_axis(stride, axes, 1), pads, _per_axis(dilation, axes, 1), strict=True)
        sizes = [
            _divide(size + 2 * pad - gap * (kernel - 1) - 1, step) + 1 for size, kernel, step, pad, gap in settings
        ]
    return 2 * prod(x[: -axes - 1]) * prod(sizes) * prod(weight)


def _divide(size: Count, step: Count) -> Count:
    return size if step == 1 else size // step


@_counts("conv_transpose1d conv_transpose2d conv_transpose3d slow_conv_transpose2d slow_conv_transpose3d")
@_counts("cudnn_convolution_transpose miopen_convolution_transpose mkldnn::_convolution_transpose_pointwise")
def _transposed(x: Shape, weight: Shape, *_: Any) -> Count:
    axes = len(weight) - 2
    return 2 * prod(x[: -axes - 1]) * prod(x[-axes:]) * prod(weight)


@_counts("conv1d conv2d conv3d _convolution_mode")
def _plain_convolution(x: Shape, weight: Shape, _bias: Any = None, *settings: Any) -> Count:
    return _convolve(x, weight, *settings[:3])


@_counts("convolution _convolution convolution_overrideable")
def _convolution(x: Shape, weight: Shape, _bias: Any, *settings: Any) -> Count:
    stride, padding, dilation, transposed = settings[:4]
    return _transposed(x, weight) if transposed else _convolve(x, weight, stride, padding, dilation)


@_counts("_slow_conv2d_forward thnn_conv2d slow_conv3d slow_conv3d_forward _conv_depthwise2d conv_depthwise3d")
@_counts("slow_conv_dilated2d slow_conv_dilated3d")
def _slow_convolution(x: Shape, weight: Shape, _kernel: Any, _bias: Any = None, *settings: Any) -> Count:
    return _convolve(x, weight, *settings[:3])


@_counts("mkldnn_convolution miopen_convolution miopen_depthwise_convolution _mps_convolution")
def _library_convolution(x: Shape, weight: Shape, _bias: Any, padding: Any, stride: Any, gap: Any, *_: Any) -> Count:
    return _convolve(x, weight, stride, padding, gap)


@_counts("cudnn_convolution")
def _cudnn_convolution(x: Shape, weight: Shape, *settings: Any) -> Count:
    return _library_convolution(x, weight, None, *settings)


@_counts("mkldnn::_convolution_pointwise")
@_counts("mkldnn::_convolution_pointwise_", first=1)
def _fused_convolution(x: Shape, *rest: Any) -> Count:
    """Counts a fused convolution.

    The binary overload has its other operand before the weight. A bias is 1-D or absent.
    """
    return _library_convolution(x, *(rest[1:] if rest[1] and len(rest[1]) > 1 else rest))


@_counts("onednn::qconv_pointwise onednn::qconv1d_pointwise onednn::qconv2d_pointwise onednn::qconv3d_pointwise")
def _quantized_convolution(x: Shape, _scale: Any, _zero: Any, weight: Shape, *rest: Any) -> Count:
    is_binary = bool(rest[2]) and len(rest[2]) > 1
    return _convolve(x, weight, *rest[3 + is_binary :][:3])


@_counts("conv_tbc")
def _time_first_convolution(x: Shape, weight: Shape, _bias: Any, pad: Count = 0) -> Count:
    return 2 * (x[0] + 2 * pad - weight[0] + 1) * x[1] * prod(weight)


@_counts("convolution_backward")
def _convolution_backward(gradient: Shape, x: Shape, weight: Shape, *rest: Any) -> Count:
    transposed, wanted = rest[4], rest[7]
    return _transposed(x if transposed else gradient, weight) * sum(wanted[:2])


@_counts("convolution_backward_overrideable")
def _other_convolution_backward(gradient: Shape, x: Shape, weight: Shape, *rest: Any) -> Count:
    return _convolution_backward(gradient, x, weight, None, *rest)


# Attention. Every pair of query and key counts, whatever the mask: what a kernel skips is not in the shapes.


def _pairs(query: Shape, key: Shape) -> Count:
    """Returns the number of pairs of query and key. With grouped queries, the query's number of heads counts."""
    return _broadcast(query[:-2], key[:-2]) * query[-2] * key[-2]


@_counts("scaled_dot_product_attention _scaled_dot_product_attention_math higher_order::flex_attention")
@_counts("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@_counts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
@_counts("_scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps")
def _attention(query: Shape, key: Shape, value: Shape, *_: Any) -> Count:
    return 2 * _pairs(query, key) * (query[-1] + value[-1])


@_counts("higher_order::flex_attention_backward")
@_counts("_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward", first=1)
@_counts("_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward", first=1)
@_counts("_scaled_dot_product_fused_attention_overrideable_backward", first=1)
def _attention_backward(query: Shape, key: Shape, value: Shape, *_: Any) -> Count:
    """Counts five products: the scores again, and then the gradients of scores, query, key and value."""
    return 2 * _pairs(query, key) * (3 * query[-1] + 2 * value[-1])


def _heads_first(formula: Formula, offsets: int) -> Formula:
    """Adapts a formula to kernels that take (batch, length, heads, width).

    If the argument at ``offsets`` is given, the lengths are data and not shapes, so there is no count.
    """

    def count(*args: Any) -> Count:
        return None if args[offsets] else formula(*((b, h, n, e) for b, n, h, e in args[:3]))

    return count


_counts("_flash_attention_forward")(_heads_first(_attention, offsets=3))
_counts("_efficient_attention_forward")(_heads_first(_attention, offsets=4))
_counts("_flash_attention_backward _efficient_attention_backward", first=1)(_heads_first(_attention_backward, 5))


@_counts("_native_multi_head_attention")
def _multi_head_attention(query: Shape, key: Shape, value: Shape, width: Count, *_: Any) -> Count:
    return 2 * (_linear(query, (width, width)) + _linear(key, (width, width))) + _attention(query, key, value)


@_counts("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Shape, width: Count, *rest: Any) -> Count:
    up, down = rest[12], rest[14]
    return _multi_head_attention(x, x, x, width) + _linear(x, up) + _linear(x, down)


# Recurrent layers. Each weight matrix, of any layer or direction, is applied once to each step of each sequence.


def _recurrent(x: Shape, weights: Sequence[Shape]) -> Count:
    return sum(_linear(x, weight) for weight in weights if len(weight) > 1) or None


@_counts("lstm gru rnn_tanh rnn_relu")
def _network(x: Shape, *rest: Any) -> Count:
    """Counts a whole network. A packed sequence is 2-D, and has its batch sizes as one more argument."""
    return _recurrent(x, rest[2] if len(x) == 2 else rest[1])


@_counts("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(x: Shape, _state: Any, *weights: Any) -> Count:
    return _recurrent(x, weights[:2])


@_counts("mkldnn_rnn_layer")
def _layer(x: Shape, *weights: Any) -> Count:
    return _recurrent(x, weights[:2])


@_counts("mkldnn_rnn_layer_backward")
def _layer_backward(*args: Any) -> Count:
    return 2 * _layer(*args)


@_counts("_cudnn_rnn miopen_rnn")
def _library_network(x: Shape, weights: Sequence[Shape], *_: Any) -> Count:
    return _recurrent(x, weights)


@_counts("_cudnn_rnn_backward miopen_rnn_backward")
def _library_network_backward(x: Shape, weights: Sequence[Shape], *rest: Any) -> Count:
    wanted = rest[-1]
    return _recurrent(x, weights) * (1 + bool(wanted[3]))
