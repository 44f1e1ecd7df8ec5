"""Convolution, pooling and resizing.

graphsdk's operators work on [batch, channels, height, width]. A missing batch or height is added with size 1, and a
depth is handled by a second pass.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.torch.rules.call import Call, fixed, is_number, rank, rule
from graphsdk.formats.torch.rules.shape import along
from graphsdk.formats.torch.sizes import Size
from graphsdk.ops.define import Tensor
from graphsdk.ops.pooling import MaxPoolIndices
from graphsdk.ops.rules.tensors import known_shape

Ints = Sequence[int]
# Pools an image. It is told which entries of torch's settings apply to the height and the width.
# With None, that dimension is not pooled.
PoolImage = Callable[[Tensor, Sequence[int | None]], Tensor]


def _for_each_dim(values: Ints, count: int) -> list[int]:
    """Return a setting for each spatial dimension. In torch, a single number serves them all."""
    return fixed("a kernel's size, stride and padding", list(values) * (count // len(values)))


def _pads(before: Ints, after: Ints) -> list[int]:
    """Return top, bottom, left and right. In one dimension, the first two are 0."""
    return [0, 0, *(size for pair in zip(before, after, strict=True) for size in pair)][-4:]


def _per_nchw(values: Ints, neutral: int) -> list[int]:
    return [neutral] * (4 - len(values)) + list(values)


def _convolved(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    output_padding: Ints | None = None,
) -> Tensor:
    """Return a convolution, which is a transposed one if it has an `output_padding`."""
    count = rank(weight) - 2
    stride, dilation = _for_each_dim(stride, count), _for_each_dim(dilation, count)
    if isinstance(padding, str):
        kernel = fixed("the kernel's size", call.sizes_of(weight)[2:])
        totals = [step * (size - 1) if padding == "same" else 0 for step, size in zip(dilation, kernel, strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = after = _for_each_dim(padding, count)
    x = x if rank(x) == rank(weight) else x[None]
    settings: dict[str, Any] = {
        "strides": _per_nchw(stride[-2:], 1),
        "pads": _pads(before, after),
        "dilations": _per_nchw(dilation[-2:], 1),
        "groups": groups,
        "data_format": "NCHW",
    }
    if count == 3:
        require(output_padding is None, "a transposed convolution in three dimensions is not implemented")
        padded = ops.PadV3(x, [0, 0, 0, 0, before[0], after[0], 0, 0, 0, 0]) if before[0] or after[0] else x
        return _convolved_in_depth(call, padded, weight, bias, stride[0], dilation[0], settings)
    if count == 1:
        x, weight = ops.Unsqueeze(x, axes=[2]), ops.Unsqueeze(weight, axes=[2])
    if output_padding is None:
        return call.reshape(ops.Conv2D(x, weight, bias, **settings), call.sizes())
    extra = _per_nchw(_for_each_dim(output_padding, count), 0)
    return call.reshape(ops.Conv2DTranspose([0] * 4, x, weight, bias, output_padding=extra, **settings), call.sizes())


def _convolved_in_depth(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int, settings: dict[str, Any]
) -> Tensor:
    """Return a convolution in three dimensions: a sum of planar ones, one for each layer of the kernel."""
    batch, channels, _, height, width = call.sizes_of(x)
    out_channels, depth, out_height, out_width = call.sizes()[-4:]
    planes = ops.Transpose(x, [0, 2, 1, 3, 4])
    terms = []
    for layer in range(int(known_shape(weight)[2])):
        met = ops.GatherV2(planes, call.count_up_to(depth) * stride + layer * dilation, 1)
        images = call.reshape(met, [batch * depth, channels, height, width])
        terms.append(ops.Conv2D(images, along(weight, 2, layer), None if layer else bias, **settings))
    stacked = call.reshape(functools.reduce(operator.add, terms), [batch, depth, out_channels, out_height, out_width])
    return call.reshape(ops.Transpose(stacked, [0, 2, 1, 3, 4]), call.sizes())


@rule("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def _conv(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Any, dilation: Ints, groups: int
) -> Tensor:
    return _convolved(call, x, weight, bias, stride, padding, dilation, groups)


@rule("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    extra = output_padding if is_transposed else None
    return _convolved(call, x, weight, bias, stride, padding, dilation, groups, extra)


def _pooled(call: Call, x: Tensor, count: int, pool_image: PoolImage) -> Tensor:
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
    return [neutral if position is None else _for_each_dim(values, count)[position] for position in positions]


def _window(count: int, positions: Sequence[int | None], kernel: Ints, stride: Ints, padding: Ints) -> dict[str, Any]:
    pads = _picked(padding, count, positions, 0)
    return {
        "ksize": _per_nchw(_picked(kernel, count, positions, 1), 1),
        "strides": _per_nchw(_picked(stride or kernel, count, positions, 1), 1),
        "pads": _pads(pads, pads),
    }


def _max_pool(
    count: int,
    call: Call,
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
        dilations = _per_nchw(_picked(dilation, count, positions, 1), 1)
        window = _window(count, positions, kernel, stride, padding)
        return pool(image, ceil_mode=ceil_mode, dilations=dilations, **window)

    return _pooled(call, x, count, pool_image)


def _max_pool_with_indices(count: int, call: Call, *arguments: Any) -> list[Tensor | RuleError]:
    maxima = _max_pool(count, call, *arguments)
    if count == 3:
        return [maxima, RuleError("the indices of a max pool in three dimensions are not implemented")]
    return [maxima, _max_pool(count, call, *arguments, pool=MaxPoolIndices)]


def _avg_pool(
    count: int,
    call: Call,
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


def _adaptive_avg_pool(count: int, call: Call, x: Tensor, output_size: Sequence[Size]) -> Tensor:
    sizes = fixed("the output's size", call.sizes()[-count:])
    if set(sizes) == {1}:
        return ops.ReduceMean(x, list(range(-count, 0)), keep_dims=True)

    def pool_image(image: Tensor, positions: Sequence[int | None]) -> Tensor:
        pairs = zip(positions, known_shape(image)[2:], strict=True)
        kept_or_pooled = [int(size) if position is None else sizes[position] for position, size in pairs]
        return ops.AdaptiveAvgPool2d(image, output_size=kept_or_pooled)

    return _pooled(call, x, count, pool_image)


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    rule(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool_with_indices, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_avg_pool, _count))
    rule(f"adaptive_avg_pool{_count}d")(functools.partial(_adaptive_avg_pool, _count))
for _count in (2, 3):
    rule(f"_adaptive_avg_pool{_count}d")(functools.partial(_adaptive_avg_pool, _count))


def _resized(call: Call, x: Tensor, factors: Sequence[float] | None, **settings: Any) -> Tensor:
    scales = [1.0, 1.0, *factors] if factors else []
    require(not any(isinstance(scale, Tensor) for scale in scales), "scale_factor must be fixed; pass size instead")
    return ops.Resize(x, call.vector(call.sizes()), scales=scales, **settings)


@rule("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def _nearest(call: Call, x: Tensor, sizes: object, factors: Sequence[float] | None) -> Tensor:
    return _resized(
        call, x, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor", fp32_positions=True
    )


@rule("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec", "_upsample_nearest_exact3d.vec")
def _nearest_exact(call: Call, x: Tensor, sizes: object, factors: Sequence[float] | None) -> Tensor:
    return _resized(
        call,
        x,
        factors,
        coordinate_transformation_mode="half_pixel",
        nearest_mode="round_prefer_ceil",
        fp32_positions=True,
    )


def _interpolated(
    mode: str, call: Call, x: Tensor, sizes: object, align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    if align_corners:
        return _resized(call, x, None, mode=mode, coordinate_transformation_mode="align_corners")
    if factors and mode == "linear":  # There, torch copies a dimension that keeps its size, whatever its factor.
        sizes_before_and_after = zip(call.sizes_of(x)[2:], call.sizes()[2:], factors, strict=True)
        factors = [
            1.0 if isinstance(old, int) and is_number(new, old) else own for old, new, own in sizes_before_and_after
        ]
    return _resized(call, x, factors, mode=mode, coordinate_transformation_mode="half_pixel")


rule("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    functools.partial(_interpolated, "linear")
)
rule("upsample_bicubic2d.vec")(functools.partial(_interpolated, "cubic"))
