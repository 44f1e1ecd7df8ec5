"""Softmax, norms and rotary positions in standard ONNX."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, onnx_rule, rank_of, shape_of
from graphsdk.formats.onnx.rules.arithmetic import arithmetic_operands
from graphsdk.formats.onnx.rules.reduce import mean_along, sum_along
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import is_long_sum


def softmax(emitter: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """Return one softmax of x, which has this shape, over all of these axes together."""
    axes = [axis % len(shape) for axis in axes]
    if len(axes) > 1:
        largest = emitter.op("ReduceMax", x, emitter.ints(*axes))
        weights = emitter.op("Exp", emitter.op("Sub", x, largest))
    else:
        weights = emitter.op("Softmax", x, axis=axes[0])
        if not is_long_sum(shape, axes):  # The error of a long sum is divided out below.
            return weights
    return emitter.op("Div", weights, sum_along(emitter, weights, shape, axes))


@onnx_rule(ops.SoftmaxV2)
def _softmax(emitter: Emitter, node: Node) -> str:
    x = node.input("x")
    return softmax(emitter, emitter.upcast(x), shape_of(x), node.attrs["axes"])


def _rounded_sum(emitter: Emitter, node: Node) -> str:
    """Return x1 + x2 in the node's dtype. A norm that is fused with an addition normalises this rounded sum."""
    return emitter.cast(emitter.op("Add", *arithmetic_operands(emitter, node)), node.type.dtype)


def _normalize_by_rms(emitter: Emitter, node: Node, x: str, shape: dims.Shape) -> list[str]:
    """Return the result, and the reciprocal of the root mean square."""
    gamma = node.input("gamma")
    axes = range(len(shape) - rank_of(gamma), len(shape))
    x = emitter.cast(x, compute_dtype(node.type.dtype))
    mean_square = mean_along(emitter, emitter.op("Mul", x, x), shape, axes)
    rms = emitter.op("Sqrt", emitter.op("Add", mean_square, emitter.const(node.attrs["epsilon"], x)))
    reciprocal_rms = emitter.op("Reciprocal", rms)
    normalized = emitter.op("Mul", x, reciprocal_rms)
    return [emitter.op("Mul", normalized, emitter.arithmetic_operand(gamma, emitter.dtypes[x])), reciprocal_rms]


@onnx_rule(ops.RmsNorm)
def rms_norm(emitter: Emitter, node: Node) -> list[str]:
    x = node.input("x")
    return _normalize_by_rms(emitter, node, emitter.get(x), shape_of(x))


@onnx_rule(ops.AddRmsNorm)
def add_rms_norm(emitter: Emitter, node: Node) -> list[str]:
    total = _rounded_sum(emitter, node)
    return [*_normalize_by_rms(emitter, node, total, shape_of(node.input("x1"))), total]


def _normalize_layer(
    emitter: Emitter, node: Node, x: str, shape: dims.Shape, *, first_axis: int, may_use_onnx_operator: bool
) -> list[str]:
    """Return the result, the mean and the variance, or only the result if ONNX's own operator computes it."""
    epsilon = node.attrs["epsilon"]
    axes = range(first_axis, len(shape))
    x = emitter.cast(x, compute_dtype(node.type.dtype))
    gamma = emitter.arithmetic_operand(node.input("gamma"), emitter.dtypes[x])
    beta = emitter.arithmetic_operand(node.input("beta"), emitter.dtypes[x])

    is_accurate_in_onnx = emitter.dtypes[x] is dtypes.FP32 and not is_long_sum(shape, axes) and 0 not in shape
    if may_use_onnx_operator and is_accurate_in_onnx:
        # If it is fused with an Add before it, onnxruntime 1.28 loses the variance where the mean is large.
        x = emitter.hide_from_optimizer(x)
        return [emitter.op("LayerNormalization", x, gamma, beta, axis=first_axis, epsilon=epsilon)]

    mean = mean_along(emitter, x, shape, axes)
    centred = emitter.op("Sub", x, mean)
    variance = mean_along(emitter, emitter.op("Mul", centred, centred), shape, axes)
    deviation = emitter.op("Sqrt", emitter.op("Add", variance, emitter.const(epsilon, x)))
    normalized = emitter.op("Div", centred, deviation)
    return [emitter.op("Add", emitter.op("Mul", normalized, gamma), beta), mean, variance]


@onnx_rule(ops.LayerNorm)
def _layer_norm(emitter: Emitter, node: Node) -> list[str]:
    x = node.input("x")
    shape = shape_of(x)
    first_axis = node.attrs["begin_norm_axis"] % len(shape)
    gamma_spans_same_axes = first_axis == node.attrs["begin_params_axis"] % len(shape)
    needs_statistics = any(map(emitter.is_used, node.outputs[1:]))
    is_plain = gamma_spans_same_axes and not needs_statistics
    return _normalize_layer(emitter, node, emitter.get(x), shape, first_axis=first_axis, may_use_onnx_operator=is_plain)


@onnx_rule(AddLayerNorm)
def _add_layer_norm(emitter: Emitter, node: Node) -> list[str]:
    total = _rounded_sum(emitter, node)
    shape = shape_of(node.input("x1"))
    y, *_ = _normalize_layer(emitter, node, total, shape, first_axis=len(shape) - 1, may_use_onnx_operator=True)
    return [y, total]


@onnx_rule(ops.RotaryMul)
def _rotary(emitter: Emitter, node: Node) -> str:
    dtype = compute_dtype(node.type.dtype)
    x, cos, sin = (emitter.get(node.input(port), dtype) for port in ("x", "r1", "r2"))
    first_half, second_half = emitter.split_evenly(x, 2, axis=-1)
    cos_term = emitter.op("Mul", x, cos)
    rotated = emitter.op("Concat", emitter.op("Neg", second_half), first_half, axis=-1)
    return emitter.op("Add", cos_term, emitter.op("Mul", rotated, sin))
