"""Softmax, norms and rotary positions in standard ONNX."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.onnx import reductions
from graphsdk.formats.onnx.emitter import Emitter, lowers, rank_of, shape_known, wide
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import is_long_sum


def softmax(e: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """One softmax of x, which has this shape, over all of these axes."""
    axes = [axis % len(shape) for axis in axes]
    if len(axes) > 1:
        weights = e.op("Exp", e.op("Sub", x, e.op("ReduceMax", x, e.ints(*axes))))
    else:
        weights = e.op("Softmax", x, axis=axes[0])
        if not is_long_sum(shape, axes):  # The error of a long sum is divided out below.
            return weights
    return e.op("Div", weights, reductions.total(e, weights, shape, axes))


@lowers(ops.SoftmaxV2)
def _softmax(e: Emitter, node: Node) -> str:
    return softmax(e, e.widened(node.operands[0]), shape_known(node.operands[0]), node.attrs["axes"])


def _norm_input(e: Emitter, node: Node) -> str:
    """A norm's first operand, or for an Add...Norm the rounded sum of the first two."""
    dtype = node.type.dtype
    if not node.op.name.startswith("Add"):
        return e.get(node.operands[0])
    common = wide(dtypes.promote(dtype, node.operands[1].type.dtype))
    return e.cast(e.op("Add", *(e.operand(value, common) for value in node.operands[:2])), dtype)


@lowers(ops.RmsNorm, ops.AddRmsNorm)
def rms_norm(e: Emitter, node: Node) -> list[str]:
    total, gamma, shape = _norm_input(e, node), node.operands[-1], shape_known(node.operands[0])
    x = e.cast(total, wide(node.type.dtype))
    mean_square = reductions.mean(e, e.op("Mul", x, x), shape, range(len(shape) - rank_of(gamma), len(shape)))
    rstd = e.op("Reciprocal", e.op("Sqrt", e.op("Add", mean_square, e.const(node.attrs["epsilon"], x))))
    return [e.op("Mul", e.op("Mul", x, rstd), e.operand(gamma, e.dtypes[x])), rstd, total]


@lowers(ops.LayerNorm, AddLayerNorm)
def _layer_norm(e: Emitter, node: Node) -> list[str | None]:
    total, shape, epsilon = _norm_input(e, node), shape_known(node.operands[0]), node.attrs["epsilon"]
    x = e.cast(total, wide(node.type.dtype))
    gamma, beta = (e.operand(value, e.dtypes[x]) for value in node.operands[-2:])
    start, spanned = (node.attrs.get(key, -1) % len(shape) for key in ("begin_norm_axis", "begin_params_axis"))
    axes = range(start, len(shape))
    has_statistics = node.op.name == "LayerNorm" and any(map(e.is_used, node.outputs[1:]))
    rest: list[str | None] = [] if node.op.name == "LayerNorm" else [total]
    fits_one_node = start == spanned and not has_statistics and not is_long_sum(shape, axes) and 0 not in shape
    if fits_one_node and e.dtypes[x] is dtypes.FP32:
        x = e.opaque(x)  # Fused with an Add before it, onnxruntime 1.28 loses the variance where the mean is large.
        return [e.op("LayerNormalization", x, gamma, beta, axis=start, epsilon=epsilon), *rest]
    mean = reductions.mean(e, x, shape, axes)
    centred = e.op("Sub", x, mean)
    variance = reductions.mean(e, e.op("Mul", centred, centred), shape, axes)
    normal = e.op("Div", centred, e.op("Sqrt", e.op("Add", variance, e.const(epsilon, x))))
    return [e.op("Add", e.op("Mul", normal, gamma), beta), *(rest or [mean, variance])]


@lowers(ops.RotaryMul)
def _rotary(e: Emitter, node: Node) -> str:
    x, cos, sin = (e.get(value, wide(node.type.dtype)) for value in node.operands)
    a, b = e.equal_parts(x, 2, axis=-1)
    return e.op("Add", e.op("Mul", x, cos), e.op("Mul", e.op("Concat", e.op("Neg", b), a, axis=-1), sin))
