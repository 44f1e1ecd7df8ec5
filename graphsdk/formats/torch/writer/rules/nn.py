"""The rules of softmax, the norms, rotary positions and the loss."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, converted, number_text, tuple_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ops.nn import AddLayerNorm


def _softmax(x: Argument, axes: Sequence[int], *, log: bool) -> str:
    if len(axes) == 1:
        return f"{x}.{'log_softmax' if log else 'softmax'}({axes[0]})"
    return call("operators.softmax", x, tuple_text(axes), log=log or None)


@rule(ops.SoftmaxV2)
def softmax(x: Argument, axes: Sequence[int], y: TensorType) -> str:
    return _softmax(x.to(y.dtype), axes, log=False)


@rule(ops.LogSoftmaxV2)
def log_softmax(logits: Argument, axes: Sequence[int]) -> str:
    return _softmax(logits, axes, log=True)


def _last_axes(count: int) -> str:
    return "-1" if count == 1 else tuple_text(range(-count, 0))


def _in_one_dtype(x: Argument, *parameters: Argument) -> list[Argument]:
    """Return a norm's input and its parameters in the one dtype that torch wants for all of them."""
    is_mixed = any(parameter.dtype is not x.dtype for parameter in parameters)
    return [own.to(x.widened.dtype if is_mixed else x.dtype) for own in (x, *parameters)]


@rule(ops.RmsNorm)
def rms_norm(x: Argument, gamma: Argument, epsilon: float, node: Node, code: Code) -> list[str]:
    exact, weight = _in_one_dtype(x, gamma)
    normed = f"F.rms_norm({exact}, {gamma}.shape, {weight}, {number_text(epsilon)})"
    axes = f"tuple(range(-{gamma}.dim(), 0))" if gamma.shape is None else _last_axes(gamma.rank)
    mean_square = f"{x.widened}.square().mean({axes}, keepdim=True)"
    rstd = code.let("rstd", f"torch.rsqrt({mean_square} + {number_text(epsilon)})")
    return [converted(normed, exact.dtype, x.dtype), converted(rstd, x.widened.dtype, node.types[1].dtype)]


@rule(ops.AddRmsNorm)
def add_rms_norm(x1: Argument, x2: Argument, gamma: Argument, epsilon: float, node: Node, code: Code) -> list[str]:
    common = dtypes.promote(x1.dtype, x2.dtype)
    total = code.let("total", converted(f"{x1.to(common)} + {x2.to(common)}", common, x1.dtype))
    return [*rms_norm(Argument(code, total, x1.dtype, x1.shape), gamma, epsilon, node, code), total]


@rule(ops.LayerNorm)
def layer_norm(x: Argument, gamma: Argument, beta: Argument, begin_norm_axis: int, epsilon: float) -> list[str]:
    axis_count = -begin_norm_axis if begin_norm_axis < 0 else x.rank - begin_norm_axis
    exact, weight, bias = _in_one_dtype(x, gamma, beta)
    if gamma.rank == axis_count:
        normed = f"F.layer_norm({exact}, {gamma}.shape, {weight}, {bias}, {number_text(epsilon)})"
    else:
        normed = f"F.layer_norm({exact}, {x}.shape[{-axis_count}:], eps={number_text(epsilon)}) * {weight} + {bias}"
    axes = _last_axes(axis_count)
    statistics = [f"{x}.mean({axes}, keepdim=True)", f"{x}.var({axes}, correction=0, keepdim=True)"]
    return [converted(normed, exact.dtype, x.dtype), *statistics]


@rule(AddLayerNorm)
def add_layer_norm(
    x1: Argument, x2: Argument, gamma: Argument, beta: Argument, epsilon: float, code: Code
) -> list[str]:
    total = Argument(code, code.let("total", f"{x1} + {x2}"), x1.dtype, x1.shape)
    return [layer_norm(total, gamma, beta, -1, epsilon)[0], str(total)]


@rule(ops.BNInfer, when=lambda node: 0 not in (node.type.shape or ()))
def batch_norm(
    x: Argument, scale: Argument, offset: Argument, mean: Argument, variance: Argument, epsilon: float
) -> str:
    exact, *parameters = _in_one_dtype(x, mean, variance, scale, offset)
    return converted(call("F.batch_norm", exact, *parameters, eps=number_text(epsilon)), exact.dtype, x.dtype)


@rule(ops.GroupNorm)
def group_norm(x: Argument, gamma: Argument, beta: Argument, num_groups: int, eps: float, code: Code) -> list[str]:
    exact, weight, bias = _in_one_dtype(x, gamma, beta)
    # With the channels last, torch finds the variance from the sum of squares, and loses it if the mean is large.
    normed = f"torch.group_norm({exact}.contiguous(), {num_groups}, {weight}, {bias}, {number_text(eps)})"
    groups = code.let("groups", f"{x}.unflatten(1, ({num_groups}, -1)).flatten(2)")
    return [converted(normed, exact.dtype, x.dtype), f"{groups}.mean(2)", f"{groups}.var(2, correction=0)"]


@rule(ops.RotaryMul)
def rotary_mul(x: Argument, r1: Argument, r2: Argument) -> str:
    return f"operators.rotate({x}, {r1}, {r2})"


@rule(ops.SparseSoftmaxCrossEntropyWithLogits)
def cross_entropy(features: Argument, labels: Argument, y: TensorType) -> str:
    return f"operators.cross_entropy({features.to(y.dtype)}, {labels})"
