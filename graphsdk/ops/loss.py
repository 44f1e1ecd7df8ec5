"""Losses. For fp16 and bf16 inputs they are computed, and given, in fp32."""

from collections.abc import Callable, Iterator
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
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, size_of, sum_all, sum_along

LossReduction = Literal["mean", "sum", "none"]
AllReduce = Callable[[Tensor, Literal["sum", "max"]], Tensor]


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


@operator(_cross_entropy_type, whole_ports=("features",), cross_entropy=True)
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


def cross_entropy_of_part(
    features: Tensor, labels: Tensor, classes: range, class_count: int, all_reduce: AllReduce
) -> CrossEntropyOutput:
    """Return the whole loss and this rank's part of backprop, given the logits of only these classes.

    It takes the steps of the decomposition, in which the ranks exchange three numbers for each row.
    """
    all_classes = ops.Range(draft_of(labels).constant(0), class_count, 1)
    label = ops.Unsqueeze(ops.GatherV2(all_classes, labels, 0), axes=[-1])  # It fails for one that is no class.
    is_elsewhere = ops.LogicalOr(label < classes.start, label >= classes.stop)
    index = ops.SelectV2(is_elsewhere, 0, label - classes.start)

    logits = at_least_fp32(features)
    shifted = logits - ops.StopGradient(all_reduce(ops.ReduceMax(logits, [-1], keep_dims=True), "max"))
    picked = ops.GatherElements(shifted, index, dim=-1)
    of_label = all_reduce(ops.MaskedFill(picked, is_elsewhere, 0), "sum")
    # Where the label is on another rank, each scatter puts back the element that was there.
    unchanged = ops.Exp(picked)
    other_weights = ops.ScatterElements(ops.Exp(shifted), index, ops.SelectV2(is_elsewhere, unchanged, 0), axis=-1)
    others = all_reduce(sum_along(other_weights, [-1]), "sum")
    weights = ops.ScatterElements(other_weights, index, ops.SelectV2(is_elsewhere, unchanged, -others), axis=-1)
    loss = _log_of_one_plus(others + (ops.Exp(of_label) - 1)) - of_label
    return CrossEntropyOutput(ops.Squeeze(loss, axis=[-1]), weights / (others + ops.Exp(of_label)))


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
def CrossEntropyLoss(
    x: Tensor,
    target: Tensor,
    *,
    reduction: LossReduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Gives torch's cross-entropy of logits and integer targets, but with the classes in the last dimension of x.

    It follows torch and not GE, and adds a SparseSoftmaxCrossEntropyWithLogits with a few nodes around it.

    Args:
        reduction: The mean over the rows that are not ignored, their sum, or with "none" each row's loss. The mean of
            no rows is NaN.
        ignore_index: A row with this target, such as one of padding, has the loss 0 and no gradient.
        label_smoothing: The share of the target's probability that is spread evenly over all classes, from 0 to 1.
    """
    converter_for(LossReduction)(reduction)
    require(isinstance(target, Tensor), f"target must be a tensor; got {target!r:.60}")
    checks.check_dtype(dtypes.INDICES, target=type_of(target))
    smoothing = converter_for(float)(label_smoothing)
    require(0 <= smoothing <= 1, f"label_smoothing must be from 0 to 1; got {smoothing}")

    is_ignored = ops.Equal(target, converter_for(int)(ignore_index))
    labels = ops.SelectV2(is_ignored, 0, target)
    losses = SparseSoftmaxCrossEntropyWithLogits(x, labels).loss
    if smoothing:
        losses = losses + smoothing * _lead_over_mean(at_least_fp32(x), labels)
    losses = ops.MaskedFill(losses, is_ignored, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return sum_all(losses)
    return sum_all(losses) / sum_all(as_dtype(ops.LogicalNot(is_ignored), losses.data_type))


def _lead_over_mean(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the label's logit less the mean of its row. It is one sum over the classes, so `shard` can split them."""
    class_count = size_of(logits, -1)
    classes = ops.Range(draft_of(labels).constant(0), class_count, 1)
    is_label = ops.Equal(classes, ops.Unsqueeze(labels, axes=[-1]))
    return ops.ReduceSum(ops.SelectV2(is_label, logits, 0) - logits / class_count, [-1])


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
