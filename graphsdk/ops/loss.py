"""Losses. For fp16 and bf16 inputs they are computed, and given, in fp32."""

from typing import Literal, NamedTuple

from graphsdk.builder.attributes import converter_for
from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, composite, emit_all, operator
from graphsdk.ops.elementwise import widened
from graphsdk.ops.reduce import ReduceMean, ReduceSum

LossReduction = Literal["mean", "sum", "none"]


class CrossEntropyOutput(NamedTuple):
    loss: Tensor
    backprop: Tensor


def _cross_entropy(features: TensorType, labels: TensorType) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, features=features)
    rules.check_dtype(dtypes.INDICES, labels=labels)
    require(features.shape != (), "features must have a last dimension, with a score for each class")
    rows = features.shape[:-1] if features.shape else labels.shape
    rules.check_shape(rows, labels=labels)
    dtype = dtypes.promote(features.dtype, dtypes.FP32)
    return [TensorType(dtype, rows), features.with_dtype(dtype)]


@operator(_cross_entropy)
def SparseSoftmaxCrossEntropyWithLogits(features: Operand, labels: Auxiliary) -> CrossEntropyOutput:
    """loss = -log softmax(features)[label] for each row, with the classes last; backprop is its gradient.

    labels are integers, and one that is no class is an error. No one-hot tensor is made.
    """
    return CrossEntropyOutput(*emit_all(SparseSoftmaxCrossEntropyWithLogits, locals()))


@composite
def MseLoss(predict: Tensor, label: Operand, *, reduction: LossReduction = "mean") -> Tensor:
    """The mean, the sum or each of (predict - label)^2. The shapes must be equal: nothing is broadcast."""
    converter_for(LossReduction)(reduction)
    target = label if isinstance(label, Tensor) else predict._builder.create_const(label, data_type=predict.data_type)
    rules.check_dtype(dtypes.FLOATS, predict=predict._value.type)
    require(
        not dims.shapes_differ(predict.shape, target.shape),
        f"predict is {dims.show(predict.shape)} and label is {dims.show(target.shape)}; Reshape one of them",
    )
    error = widened(predict) - target
    if reduction == "none":
        return error * error
    return (ReduceMean if reduction == "mean" else ReduceSum)(error * error, [], noop_with_empty_axes=False)
