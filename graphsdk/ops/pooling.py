"""Maxima and averages over windows of an image. For one dimension, give the image a height of 1.

`data_format`, `strides`, `dilations` and `pads` are as for a convolution, and `ksize` holds the window's four sizes in
the same order. Every window must hold an element of x. The `padding_mode` is one of these:

- "CALCULATED" uses `pads`. With `ceil_mode`, a last window that reaches past them counts, if it starts inside x.
- "VALID" has no padding.
- "SAME" pads so that there are ceil(size / stride) windows. An odd element of padding goes to the end.

With `global_pooling`, the one window is the whole image, whatever `ksize` and `strides` are.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.images import (
    IMAGE_DIMS,
    Attributes,
    DataFormat,
    inverse,
    size_tensor,
    transposed,
    with_rank,
)
from graphsdk.ops.rules.labels import Label, passing_through
from graphsdk.ops.rules.pooling_windows import PoolingAxis, pooling_axes
from graphsdk.ops.rules.tensors import at_least_fp32, count_up_to, mean_along, scalar_like, shape_of, size_of

PaddingMode = Literal["CALCULATED", "SAME", "VALID"]

_MAX_POOL_DTYPES = dtypes.FLOATS | {dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.INT32}


def _pooled_shape(x: TensorType, attrs: Attributes) -> dims.Shape:
    sizes = list(checks.shape_with_rank("x", x, 4))
    if attrs["global_pooling"]:
        require(not any(attrs["pads"]), "pads must be zeros with global_pooling")
        for dim in IMAGE_DIMS[attrs["data_format"]][2:]:
            require(sizes[dim] != 0, "x's height and width must be at least 1")
            sizes[dim] = 1
    else:
        for axis in pooling_axes(attrs):
            sizes[axis.dim] = axis.output_length(sizes[axis.dim])
    return tuple(sizes)


def _max_pool_type(x: TensorType, attrs: Attributes) -> TensorType:
    checks.check_dtype(_MAX_POOL_DTYPES, x=x)
    return x.with_shape(_pooled_shape(x, attrs))


@operator(_max_pool_type, same_in_fixed_point=True, fresh_output=True)
def MaxPoolV3(
    x: Operand,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding_mode: PaddingMode = "CALCULATED",
    pads: Sequence[int] = (0, 0, 0, 0),
    data_format: DataFormat = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> Tensor:
    """Gives the largest element of x in each window, or NaN if there is one. Padding never counts.

    `ksize`, `strides`, `padding_mode`, `pads`, `data_format`, `global_pooling`, `ceil_mode` and `dilations` place the
    windows. Of several largest elements in a window, the first gets the gradient, as in torch.
    """
    return emit(MaxPoolV3, locals())


@operator(
    lambda x, attrs: _max_pool_type(x, attrs).with_dtype(dtypes.INT64),
    internal=True,
    stops_gradient=True,
    same_in_fixed_point=True,
)
def MaxPoolIndices(
    x: Operand,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding_mode: PaddingMode = "CALCULATED",
    pads: Sequence[int] = (0, 0, 0, 0),
    data_format: DataFormat = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> Tensor:
    """Gives row * width + column for the element that MaxPoolV3 picks from each window."""
    return emit(MaxPoolIndices, locals())


def _merged(x: Tensor, dim: int) -> Tensor:
    """Return x with this dimension and the next as one."""
    return ops.Reshape(x, [size_of(x, dim) * size_of(x, dim + 1)], axis=dim, num_axes=2)


def _positions_inside(x: Tensor, axis: PoolingAxis) -> Tensor:
    """Return the positions in each window, where one in the padding is replaced by the window's first inside x."""
    starts, dilation = axis.starts(x), axis.slide.dilation
    positions = starts + count_up_to(x, axis.window) * dilation
    first_inside = starts + ops.Maximum(dilation - 1 - starts, 0) / dilation * dilation
    return ops.SelectV2(positions < size_tensor(x, axis.dim), ops.Maximum(positions, first_inside), first_inside)


@MaxPoolV3.decomposition
def _max_pool_decomposition(x: Tensor, global_pooling: bool, data_format: str, attrs: Attributes) -> Tensor:
    x = with_rank(x, 4)
    if global_pooling:
        return ops.ReduceMax(x, IMAGE_DIMS[data_format][2:], keep_dims=True)
    for axis in pooling_axes(attrs):
        x = ops.ReduceMax(ops.GatherV2(x, _positions_inside(x, axis), axis.dim), [axis.dim + 1])
    return x


@MaxPoolIndices.decomposition
def _max_pool_indices_decomposition(x: Tensor, global_pooling: bool, data_format: str, attrs: Attributes) -> Tensor:
    x = with_rank(x, 4)
    order = IMAGE_DIMS[data_format]
    pixels = _merged(transposed(x, order), 2)
    if global_pooling:
        return transposed(ops.ArgMaxV2(pixels, 2)[:, :, None, None], inverse(order))
    rows, columns = (_positions_inside(x, axis) for axis in pooling_axes(attrs))
    places = _merged(rows[:, None, :, None] * size_tensor(x, order[3]) + columns[None, :, None, :], 2)
    windows = ops.GatherV2(pixels, places, 2)  # [batch, channels, output height, output width, window]
    picked = ops.GatherElements(ops.BroadcastTo(places, shape_of(windows)), ops.ArgMaxV2(windows, 4)[..., None], dim=4)
    return transposed(picked[..., 0], inverse(order))


@MaxPoolV3.gradient
def _max_pool_gradient(dy: Tensor, x: Tensor, data_format: str, attrs: Attributes) -> Gradients:
    x = with_rank(x, 4)
    height = IMAGE_DIMS[data_format][2]
    places = _merged(MaxPoolIndices(x, **attrs), height)
    slopes = _merged(at_least_fp32(with_rank(dy, 4)), height)
    zeros = ops.Fill(shape_of(_merged(x, height)), scalar_like(slopes, 0))
    return {"x": ops.Reshape(ops.ScatterElements(zeros, places, slopes, axis=height, reduction="add"), shape_of(x))}


def _average_pool_type(x: TensorType, divisor_override: int, attrs: Attributes) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x=x)
    require(0 <= divisor_override < 2**31, f"divisor_override must be from 0 to 2^31 - 1; got {divisor_override}")
    return x.with_shape(_pooled_shape(x, attrs))


@operator(_average_pool_type, fresh_output=True, linear_ports=linear_in("x"))
def AvgPoolV2(
    x: Operand,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding_mode: PaddingMode = "CALCULATED",
    pads: Sequence[int] = (0, 0, 0, 0),
    data_format: DataFormat = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: int = 0,
) -> Tensor:
    """Computes the average of x in each window.

    `ksize`, `strides`, `padding_mode`, `pads`, `data_format`, `global_pooling` and `ceil_mode` place the windows.

    Args:
        exclusive: Whether only x's own elements count. If False, the padding counts as zeros, as with torch's
            count_include_pad. What ceil_mode adds beyond the padding never counts.
        divisor_override: Unless it is 0, each sum is divided by this number.
    """
    return emit(AvgPoolV2, locals())


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Return a vector or a matrix in a shape that broadcasts with its first dimension at `dim`."""
    added = rank - dim - len(vector.shape or ())
    return ops.Unsqueeze(vector, axes=list(range(-added, 0))) if added else vector


def _window_sums(x: Tensor, dim: int, starts: Tensor, stops: Tensor, longest: int | Tensor) -> Tensor:
    """Sum an image along one dimension from each start up to its stop. Both are columns of positions inside x."""
    positions = starts + count_up_to(x, longest)
    windows = ops.GatherV2(x, ops.Minimum(positions, stops - 1), dim)
    return ops.ReduceSum(ops.SelectV2(_along(positions < stops, dim, 5), windows, 0), [dim + 1])


@AvgPoolV2.decomposition
def _average_pool_decomposition(x: Tensor, exclusive: bool, divisor_override: int, attrs: Attributes) -> Tensor:
    sums = x = at_least_fp32(with_rank(x, 4))
    if attrs["global_pooling"]:
        spatial_dims = IMAGE_DIMS[attrs["data_format"]][2:]
        if not divisor_override:
            return mean_along(x, spatial_dims)
        return ops.ReduceSum(x, spatial_dims, keep_dims=True) / divisor_override
    counts = []
    for axis in pooling_axes(attrs):
        length, starts = size_tensor(x, axis.dim), axis.starts(x)
        first, stop = ops.Maximum(starts, 0), ops.Minimum(starts + axis.window, length)
        sums = _window_sums(sums, axis.dim, first, stop, axis.window)
        count = stop - first if exclusive else ops.Minimum(length + axis.padding_after - starts, axis.window)
        counts.append(_along(count[:, 0], axis.dim, 4))
    return sums / (divisor_override or counts[0] * counts[1])


def _adaptive_pool_type(x: TensorType, output_size: Sequence[int]) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x=x)
    is_valid = len(output_size) == 2 and min(output_size) >= 1
    require(is_valid, f"output_size must be a height and a width of at least 1; got {list(output_size)}")
    batch, channels, *lengths = checks.shape_with_rank("x", x, 4)
    require(0 not in lengths, "x's height and width must be at least 1")
    return x.with_shape((batch, channels, *output_size))


@operator(_adaptive_pool_type, fresh_output=True, linear_ports=linear_in("x"))
def AdaptiveAvgPool2d(x: Operand, *, output_size: Sequence[int]) -> Tensor:
    """Averages x, which is NCHW, down to the height and width in `output_size`, as torch's adaptive_avg_pool2d does.

    Of n elements, window i of m holds those from floor(i n / m) up to ceil((i + 1) n / m).
    """
    return emit(AdaptiveAvgPool2d, locals())


@AdaptiveAvgPool2d.decomposition
def _adaptive_pool_decomposition(x: Tensor, output_size: Sequence[int]) -> Tensor:
    x = at_least_fp32(with_rank(x, 4))
    if max(output_size) == 1:
        return mean_along(x, [2, 3])
    for dim, count in zip((2, 3), output_size, strict=True):
        length = size_tensor(x, dim)
        scaled_starts = count_up_to(x, count)[:, None] * length
        starts, stops = scaled_starts / count, (scaled_starts + length + (count - 1)) / count
        longest = (length + (2 * count - 2)) / count
        x = _window_sums(x, dim, starts, stops, longest) / _along((stops - starts)[:, 0], dim, 4)
    return x


@MaxPoolV3.sharding
@MaxPoolIndices.sharding
@AvgPoolV2.sharding
@AdaptiveAvgPool2d.sharding
def _pooling_sharding(node: Node, attrs: Attributes) -> Iterable[Label]:
    return passing_through(node, IMAGE_DIMS[attrs.get("data_format", "NCHW")][:2])
