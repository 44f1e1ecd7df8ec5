"""Losses. For fp16 and bf16 inputs they are computed, and given, in fp32."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from graphsdk import ops
from graphsdk.builder import draft_of, type_of
from graphsdk.builder.attributes import converter_for
from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit_all, operator, shorthand
from graphsdk.ops.nn import softmax_backward
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients, OutputGradients, add_present
from graphsdk.ops.rules.labels import Label, shape
from graphsdk.ops.rules.tensors import at_least_fp32, sum_along

LossReduction = Literal["mean", "sum", "none"]


class CrossEntropyOutput(NamedTuple):
    loss: Tensor
    backprop: Tensor


def _cross_entropy_type(features: TensorType, labels: TensorType) -> list[TensorType]:
    checks.check_dtype(dtypes.FLOATS, features=features)
    checks.check_dtype(dtypes.INDICES, labels=labels)
    require(features.shape != (), "features must have a last dimension, with a score for each class")
    rows = features.shape[:-1] if features.shape else labels.shape
    checks.check_shape(rows, labels=labels)
    dtype = dtypes.promote(features.dtype, dtypes.FP32)
    return [TensorType(dtype, rows), features.with_dtype(dtype)]


@operator(_cross_entropy_type, whole_ports=("features",))
def SparseSoftmaxCrossEntropyWithLogits(features: Operand, labels: Auxiliary) -> CrossEntropyOutput:
    """Gives loss = -log softmax(features)[label] for each row, and backprop, which is the gradient of that loss.

    Args:
        features: The logits, with the classes in the last dimension.
        labels: An integer for each row. One that is no class is an error. No one-hot tensor is made.
    """
    return CrossEntropyOutput(*emit_all(SparseSoftmaxCrossEntropyWithLogits, locals()))


@SparseSoftmaxCrossEntropyWithLogits.decomposition
def _cross_entropy_decomposition(features: Tensor, labels: Tensor) -> CrossEntropyOutput:
    logits = at_least_fp32(features)
    index = ops.Unsqueeze(labels, axes=[-1])
    shifted = logits - ops.StopGradient(ops.ReduceMax(logits, [-1], keep_dims=True))
    of_label = ops.GatherElements(shifted, index, dim=-1)
    # The other classes are summed apart from the label's, so that a loss near 0 keeps its digits.
    other_weights = ops.ScatterElements(ops.Exp(shifted), index, ops.ZerosLike(of_label), axis=-1)
    others = sum_along(other_weights, [-1])
    loss = _log_of_one_plus(others + (ops.Exp(of_label) - 1)) - of_label
    backprop = ops.ScatterElements(other_weights, index, -others, axis=-1) / (others + ops.Exp(of_label))
    return CrossEntropyOutput(ops.Squeeze(loss, axis=[-1]), backprop)


def _log_of_one_plus(x: Tensor) -> Tensor:
    """Return log(1 + x), corrected by what the rounding of 1 + x lost."""
    rounded = 1 + x
    return ops.Log(rounded) + (x - (rounded - 1)) / rounded


@SparseSoftmaxCrossEntropyWithLogits.gradient
def _cross_entropy_gradient(dys: OutputGradients, ys: list[Tensor], features: Tensor) -> Gradients:
    dloss, dbackprop = dys
    through_loss = through_backprop = None
    if dloss is not None:
        through_loss = CrossEntropyOutput(*ys).backprop * ops.Unsqueeze(dloss, axes=[-1])
    if dbackprop is not None:
        through_backprop = softmax_backward(ops.SoftmaxV2(at_least_fp32(features)), dbackprop, [-1])
    return {"features": add_present(through_loss, through_backprop)}


@SparseSoftmaxCrossEntropyWithLogits.sharding
def _cross_entropy_sharding(y: TensorType) -> Iterator[Label]:
    for dim, size in enumerate(shape(y)):
        yield Label({"features": dim, "labels": dim}, {0: dim, 1: dim}, size)


@shorthand
def MseLoss(predict: Tensor, label: Operand, *, reduction: LossReduction = "mean") -> Tensor:
    """Gives (predict - label)^2: its mean, its sum, or with the `reduction` "none" each element.

    The two shapes must be equal, because nothing is broadcast.
    """
    converter_for(LossReduction)(reduction)
    target = label if isinstance(label, Tensor) else draft_of(predict).constant(label, predict.data_type)
    checks.check_dtype(dtypes.FLOATS, predict=type_of(predict))
    require(
        not dims.shapes_differ(predict.shape, target.shape),
        f"predict is {dims.show(predict.shape)} and label is {dims.show(target.shape)}; Reshape one of them",
    )
    error = at_least_fp32(predict) - target
    if reduction == "none":
        return error * error
    reduce = ops.ReduceMean if reduction == "mean" else ops.ReduceSum
    return reduce(error * error, [], noop_with_empty_axes=False)
