"""Pooling.

graphsdk's operators work on [batch, channels, height, width]. A missing batch or height is added with size 1, and a
depth is handled by a second pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.rules.call import TorchCall, fixed, is_number, rank, rule
from graphsdk.formats.torch.rules.windows import Ints, for_each_dim, per_nchw, top_to_right
from graphsdk.formats.torch.sizes import Size, element_count, floor_div
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.pooling import MaxPoolIndices
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32

# Pools an image. It is told which entries of torch's settings apply to the height and the width.
# With None, that dimension is not pooled.
PoolImage = Callable[[Tensor, Sequence[int | None]], Tensor]


def _pooled(call: TorchCall, x: Tensor, count: int, pool_image: PoolImage) -> Tensor:
    """Pool the last `count` dimensions. In three, each plane is pooled, and then the depth."""
    x = x if rank(x) == count + 2 else x[None]
    if count == 1:
        return call.reshape(pool_image(ops.Unsqueeze(x, axes=[2]), [None, 0]), call.sizes())
    if count == 2:
        return call.reshape(pool_image(x, [0, 1]), call.sizes())
    batch, channels, depth, height, width = call.sizes_of(x)
    planes = pool_image(call.reshape(x, [batch, channels * depth, height, width]), [1, 2])
    *_, out_height, out_width = call.sizes()
    columns = call.reshape(planes, [batch, channels, depth, out_height * out_width])
    return call.reshape(pool_image(columns, [0, None]), call.sizes())


def _picked(values: Ints, count: int, positions: Sequence[int | None], neutral: int) -> list[int]:
    """Return a setting for the height and the width."""
    return [neutral if position is None else for_each_dim(values, count)[position] for position in positions]


def _window(count: int, positions: Sequence[int | None], kernel: Ints, stride: Ints, padding: Ints) -> dict[str, Any]:
    pads = _picked(padding, count, positions, 0)
    return {
        "ksize": per_nchw(_picked(kernel, count, positions, 1), 1),
        "strides": per_nchw(_picked(stride or kernel, count, positions, 1), 1),
        "pads": top_to_right(pads, pads),
    }


def _max_pool(
    count: int,
    call: TorchCall,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    *,
    pool: Callable[..., Tensor] = ops.MaxPoolV3,
) -> Tensor:
    def pool_image(image: Tensor, positions: Sequence[int | None]) -> Tensor:
        dilations = per_nchw(_picked(dilation, count, positions, 1), 1)
        window = _window(count, positions, kernel, stride, padding)
        return pool(image, ceil_mode=ceil_mode, dilations=dilations, **window)

    return _pooled(call, x, count, pool_image)


def _max_pool_with_indices(count: int, call: TorchCall, x: Tensor, *settings: Any) -> list[Tensor]:
    if count < 3:
        return [_max_pool(count, call, x, *settings, pool=pool) for pool in (ops.MaxPoolV3, MaxPoolIndices)]
    passes = []

    def pool_and_note_indices(image: Tensor, **window: Any) -> Tensor:
        passes.append(MaxPoolIndices(image, **window))
        return ops.MaxPoolV3(image, **window)

    maxima = _max_pool(count, call, x, *settings, pool=pool_and_note_indices)
    in_plane, in_columns = passes
    # The second pass gives depth * columns + column, and the first has the index within the plane at that place.
    batch, channels, _, columns = call.sizes_of(in_columns)
    *_, depth, height, width = call.sizes_of(x)
    depths = ops.FloorDiv(in_columns, columns)
    in_plane = ops.GatherElements(call.reshape(in_plane, [batch, channels, depth, columns]), depths, dim=2)
    return [maxima, call.reshape(depths * (height * width) + in_plane, call.sizes())]


def _avg_pool(
    count: int,
    call: TorchCall,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    def pool_image(image: Tensor, positions: Sequence[int | None]) -> Tensor:
        is_second_pass = positions[1] is None
        override = 0 if divisor is None else 1 if is_second_pass else divisor
        window = _window(count, positions, kernel, stride, padding)
        return ops.AvgPoolV2(
            image, ceil_mode=ceil_mode, exclusive=not count_include_pad, divisor_override=override, **window
        )

    return _pooled(call, x, count, pool_image)


def _adaptive_windows(call: TorchCall, size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Return where each of `count` windows over a dimension starts, and where it ends, as columns."""
    numbers = call.count_up_to(count)[:, None]
    return ops.FloorDiv(numbers * size, count), ops.FloorDiv((numbers + 1) * size + (count - 1), count)


def _adaptive_avg_pool(count: int, call: TorchCall, x: Tensor, output_size: Sequence[Size]) -> Tensor:
    sizes, old_sizes = call.sizes()[-count:], call.sizes_of(x)[-count:]
    if all(is_number(size, 1) for size in sizes):
        return ops.ReduceMean(x, list(range(-count, 0)), keep_dims=True)
    if count < 3 and all(isinstance(size, int) for size in sizes):
        pooled = [1, *fixed("the output's size", sizes)][-2:]
        return _pooled(call, x, count, lambda image, _: ops.AdaptiveAvgPool2d(image, output_size=pooled))
    x = at_least_fp32(x)
    for axis, old_size, size in zip(range(rank(x) - count, rank(x)), old_sizes, sizes, strict=True):
        starts, ends = _adaptive_windows(call, old_size, size)
        places = starts + call.count_up_to(floor_div(old_size, size) + 2)  # No window is longer.
        trailing = (..., *[None] * (rank(x) - axis - 1))
        windows = ops.MaskedFill(ops.GatherV2(x, ops.Minimum(places, ends - 1), axis), (places >= ends)[trailing], 0)
        x = ops.ReduceSum(windows, [axis + 1]) / as_dtype((ends - starts)[:, 0][trailing], x.data_type)
    return x


def _adaptive_max_pool(count: int, call: TorchCall, x: Tensor, output_size: Sequence[Size]) -> list[Tensor]:
    """Gather each window from the flattened image. One that is shorter than others repeats its last elements."""
    sizes, old_sizes = call.sizes()[-count:], call.sizes_of(x)[-count:]
    positions = call.full(0, [1, 1], dtypes.INT64)  # a row for each window
    for old_size, size in zip(old_sizes, sizes, strict=True):
        starts, ends = _adaptive_windows(call, old_size, size)
        places = ops.Minimum(starts + call.count_up_to(floor_div(old_size, size) + 2), ends - 1)
        combined = positions[:, None, :, None] * old_size + places[:, None, :]
        rows, own_rows, columns, own_columns = call.sizes_of(combined)
        positions = call.reshape(combined, [rows * own_rows, columns * own_columns])
    flat = call.reshape(x, [*call.sizes()[:-count], element_count(old_sizes)])
    windows = ops.GatherV2(flat, positions, rank(flat) - 1)
    best = ops.Unsqueeze(ops.ArgMaxV2(windows, -1), axes=[-1])
    sources = (windows, call.broadcast(positions, call.sizes_of(windows)))
    return [call.reshape(ops.GatherElements(source, best, dim=-1), call.sizes()) for source in sources]


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    rule(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool_with_indices, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_avg_pool, _count))
    rule(f"adaptive_avg_pool{_count}d")(functools.partial(_adaptive_avg_pool, _count))
    rule(f"adaptive_max_pool{_count}d")(functools.partial(_adaptive_max_pool, _count))
for _count in (2, 3):
    rule(f"_adaptive_avg_pool{_count}d")(functools.partial(_adaptive_avg_pool, _count))
