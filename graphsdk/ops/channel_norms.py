"""Norms with parameters for each channel. x is [batch, channels, ...], with any number of further dimensions.

On fp16 and bf16 they compute in fp32 and round once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.images import size_tensor
from graphsdk.ops.rules.labels import Label, dims_except, passing_through, shape
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, mean_along, shape_of, size_of

BATCH_NORM_PARAMETERS = ("scale", "offset", "mean", "variance")


def _batch_and_channels(x: TensorType, **parameters: TensorType) -> dims.Shape:
    """Check x and the parameters that have an element for each channel, and return x's first two sizes."""
    checks.check_dtype(dtypes.FLOATS, x=x, **parameters)
    require(x.shape is None or len(x.shape) >= 2, "x must have at least 2 dimensions, the batch and the channels")
    sizes = x.shape[:2] if x.shape else (dims.UNKNOWN, dims.UNKNOWN)
    checks.check_shape(sizes[1:], **parameters)
    return sizes


def _with_merged_positions(x: Tensor) -> Tensor:
    """Return x as [batch, channels, positions]."""
    merged = ops.Reshape(x, [-1], axis=2)
    return merged if merged.shape is not None else ops.Reshape(merged, [size_of(merged, dim) for dim in range(3)])


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """Return a vector in x's dtype, and in a shape that broadcasts along x's channels."""
    return ops.Reshape(as_dtype(parameter, x.data_type), [-1] + [1] * (len(x.shape or ()) - 2))


def _batch_norm_type(
    x: TensorType, scale: TensorType, offset: TensorType, mean: TensorType, variance: TensorType, epsilon: float
) -> TensorType:
    _batch_and_channels(x, scale=scale, offset=offset, mean=mean, variance=variance)
    require(epsilon >= 0, "epsilon cannot be negative")
    return x


@operator(_batch_norm_type, fresh_output=True)
def BNInfer(
    x: Operand, scale: Operand, offset: Operand, mean: Auxiliary, variance: Auxiliary, *, epsilon: float
) -> Tensor:
    """Computes scale (x - mean) / sqrt(variance + epsilon) + offset, a batch norm with stored statistics."""
    return emit(BNInfer, locals())


@BNInfer.decomposition
def _batch_norm_decomposition(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    wide = at_least_fp32(x if x.shape is not None else _with_merged_positions(x))
    factor = _per_channel(scale, wide) * ops.Rsqrt(_per_channel(variance, wide) + epsilon)
    y = (wide - _per_channel(mean, wide)) * factor + _per_channel(offset, wide)
    return y if x.shape is not None else ops.Reshape(y, shape_of(x))


@BNInfer.sharding
def _batch_norm_sharding(node: Node, y: TensorType) -> Iterator[Label]:
    yield from passing_through(node, dims_except(y, 1), ports=["x"])
    yield Label({"x": 1, **dict.fromkeys(BATCH_NORM_PARAMETERS, 0)}, {0: 1}, shape(y)[1])


class GroupNormOutput(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor


def _group_norm_type(
    x: TensorType, gamma: TensorType, beta: TensorType, num_groups: int, eps: float
) -> list[TensorType]:
    batch, channels = _batch_and_channels(x, gamma=gamma, beta=beta)
    require(eps >= 0, "eps cannot be negative")
    require(num_groups >= 1, f"num_groups must be at least 1; got {num_groups}")
    dims.divide(channels, num_groups, "the number of channels")
    statistics = x.with_shape((batch, num_groups))
    return [x, statistics, statistics]


@operator(_group_norm_type, fresh_output=True, whole_ports=("x",))
def GroupNorm(x: Operand, gamma: Operand, beta: Operand, *, num_groups: int, eps: float = 1e-4) -> GroupNormOutput:
    """Computes y = gamma (x - mean) / sqrt(variance + eps) + beta.

    The channels form `num_groups` groups. The mean and the variance are over each group and all the further dimensions,
    and have the shape [batch, num_groups]. With a group for each channel, this is an instance norm.
    """
    return GroupNormOutput(*emit_all(GroupNorm, locals()))


@GroupNorm.decomposition
def _group_norm_decomposition(x: Tensor, gamma: Tensor, beta: Tensor, num_groups: int, eps: float) -> list[Tensor]:
    wide = _with_merged_positions(at_least_fp32(x))
    grouped = ops.Reshape(wide, [num_groups, size_tensor(wide, 1) / num_groups], axis=1, num_axes=1)
    mean = mean_along(grouped, [2, 3])
    centred = grouped - mean
    variance = mean_along(centred * centred, [2, 3])
    normalized = ops.Reshape(centred * ops.Rsqrt(variance + eps), shape_of(wide))
    y = normalized * _per_channel(gamma, wide) + _per_channel(beta, wide)
    return [ops.Reshape(y, shape_of(x)), ops.Squeeze(mean, axis=[2, 3]), ops.Squeeze(variance, axis=[2, 3])]


@GroupNorm.sharding
def _group_norm_sharding(y: TensorType, num_groups: int) -> Iterator[Label]:
    yield Label({"x": 0}, {0: 0, 1: 0, 2: 0}, shape(y)[0])
    yield Label({"x": 1, "gamma": 0, "beta": 0}, {0: 1, 1: 1, 2: 1}, num_groups, counts={"num_groups": num_groups})
