"""Convolution and pooling, over one or two spatial dimensions. graphsdk's take two, so one gets a height of 1."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import rank, shape_tensor
from graphsdk.ir import dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.pooling import MaxPoolIndices
from graphsdk.ops.rules.tensors import (
    as_dtype,
    at_least_fp32,
    flat_positions,
    known_shape,
    mean_along,
    scalar_like,
    size_of,
    sum_along,
)

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int] | None


def _check_spatial_rank(count: int) -> None:
    require(count in (1, 2), f"{count} spatial dimensions are not supported, only 1 and 2")


def _refuse_dilations(dilations: Sequence[int]) -> None:
    require(set(dilations) <= {1}, "dilations are not supported")


KernelShape = Annotated[Ints, lambda sizes: _check_spatial_rank(len(sizes))]


class _SlidingWindow(NamedTuple):
    """How a kernel moves over an image. Each list has an entry for the height and one for the width."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def pads(self) -> list[int]:
        return [self.before[0], self.after[0], self.before[1], self.after[1]]

    def with_total_pads(self, totals: Sequence[int], auto_pad: AutoPad) -> "_SlidingWindow":
        """Divide the padding of each dimension. The odd one goes to the end only under SAME_UPPER."""
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
        return self._replace(before=before, after=after)


def _as_image(x: Tensor) -> Tensor:
    _check_spatial_rank(rank(x) - 2)
    return x if rank(x) == 4 else ops.Unsqueeze(x, axes=[2])


def _like(y: Tensor, x: Tensor) -> Tensor:
    """Undo `_as_image` on the result."""
    return y if rank(x) == 4 else ops.Squeeze(y, axis=[2])


def _height_and_width(x: Tensor, name: str, values: Ints, default: int) -> list[int]:
    if not values:
        return [default, default]
    require(len(values) == rank(x) - 2, f"{name} does not fit {rank(x) - 2} spatial dimensions")
    return [default, *values][-2:]


def _window(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad) -> _SlidingWindow:
    require(auto_pad == "NOTSET" or not any(pads or ()), "pads cannot be given beside auto_pad")
    pads = pads or []
    window = _SlidingWindow(
        _height_and_width(x, "kernel_shape", kernel, 1),
        _height_and_width(x, "strides", strides, 1),
        _height_and_width(x, "dilations", dilations, 1),
        _height_and_width(x, "pads", pads[: len(pads) // 2], 0),
        _height_and_width(x, "pads", pads[len(pads) // 2 :], 0),
    )
    require(min(window.kernel + window.strides + window.dilations) > 0, "sizes, strides and dilations must be positive")
    return window


def _padded_as_asked(window: _SlidingWindow, image: Tensor, auto_pad: AutoPad) -> _SlidingWindow:
    """Follow the auto_pad that makes the output's size the input's over the stride, rounded up."""
    if auto_pad in ("NOTSET", "VALID"):
        return window
    totals = []
    for size, extent, stride in zip(known_shape(image)[2:], window.extents, window.strides, strict=True):
        is_known = stride == 1 or dims.is_static(size)
        require(is_known, f"auto_pad = {auto_pad!r} with a stride needs the height and width as numbers")
        remainder = 0 if stride == 1 else int(size) % stride
        totals.append(max(0, extent - (remainder or stride)))
    return window.with_total_pads(totals, auto_pad)


def _padded_in_the_run(window: _SlidingWindow, image: Tensor, auto_pad: AutoPad) -> Tensor:
    """Return the image with the zeros that `_padded_as_asked` would find, if its size were a number."""
    pads: list[int | Tensor] = [0, 0, 0, 0]
    for dim, extent, stride in zip((2, 3), window.extents, window.strides, strict=True):
        total = ops.Maximum(extent - 1 - ops.FloorMod(shape_tensor(image)[dim] - 1, stride), 0)
        before = total / 2 if auto_pad == "SAME_UPPER" else total - total / 2
        pads += [before, total - before]
    return ops.PadV3(image, pads)


def _kernel_of(weight: Tensor, kernel_shape: Ints, *, decides_pads: bool) -> Ints:
    """Return the kernel's sizes, or None if they are unknown and the pads do not depend on them."""
    sizes = known_shape(weight)[2:]
    if kernel_shape:
        require(not dims.shapes_differ(sizes, tuple(kernel_shape)), "kernel_shape is not the weight's")
        return kernel_shape
    if all(map(dims.is_static, sizes)):
        return [int(size) for size in sizes]
    require(not decides_pads, "the size of the kernel must be known")
    return None


@import_rule("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: KernelShape = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    image = _as_image(x)
    computes_pads = auto_pad.startswith("SAME")
    kernel = _kernel_of(weight, kernel_shape, decides_pads=computes_pads)
    window = _window(x, kernel, strides, dilations, pads, auto_pad)
    if computes_pads and max(window.strides) > 1 and not all(map(dims.is_static, known_shape(image)[2:])):
        image = _padded_in_the_run(window, image, auto_pad)
    else:
        window = _padded_as_asked(window, image, auto_pad)
    y = ops.Conv2D(
        image,
        _as_image(weight),
        bias,
        strides=[1, 1, *window.strides],
        pads=window.pads,
        dilations=[1, 1, *window.dilations],
        groups=group,
        data_format="NCHW",
    )
    return _like(y, x)


@import_rule("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: KernelShape = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    image = _as_image(x)
    computes_pads = bool(output_shape) or auto_pad.startswith("SAME")
    kernel = _kernel_of(weight, kernel_shape, decides_pads=computes_pads)
    window = _window(x, kernel, strides, dilations, pads, auto_pad)
    extra = _height_and_width(x, "output_padding", output_padding, 0)
    if computes_pads:
        # These are the pads for an output of the input's size times the stride.
        totals = [window.extents[dim] + extra[dim] - window.strides[dim] for dim in range(2)]
        if output_shape:
            sizes = known_shape(image)[2:]
            require(all(map(dims.is_static, sizes)), "output_shape needs the height and width as numbers")
            wanted = _height_and_width(x, "output_shape", output_shape, 1)
            totals = [totals[dim] + int(sizes[dim]) * window.strides[dim] - wanted[dim] for dim in range(2)]
        extra = [own + max(0, -total) for own, total in zip(extra, totals, strict=True)]
        window = window.with_total_pads([max(0, total) for total in totals], auto_pad)
    y = ops.Conv2DTranspose(
        [0, 0, 0, 0],
        image,
        _as_image(weight),
        bias,
        strides=[1, 1, *window.strides],
        pads=window.pads,
        dilations=[1, 1, *window.dilations],
        groups=group,
        data_format="NCHW",
        output_padding=[0, 0, *extra],
    )
    return _like(y, x)


def _pool_attributes(window: _SlidingWindow, image: Tensor, auto_pad: AutoPad, ceil_mode: int) -> dict[str, Any]:
    """Return the attributes that graphsdk's pools share. Under auto_pad, ceil_mode changes no size in ONNX."""
    attrs = {"ksize": [1, 1, *window.kernel], "strides": [1, 1, *window.strides]}
    if auto_pad == "SAME_UPPER":
        return attrs | {"padding_mode": "SAME"}
    pads = _padded_as_asked(window, image, auto_pad).pads
    return attrs | {"pads": pads, "ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET"}


@import_rule("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: KernelShape,
    ceil_mode: int,
    storage_order: Literal[0, 1],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    call: OnnxCall,
) -> list[Tensor]:
    image = _as_image(x)
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    attrs = _pool_attributes(window, image, auto_pad, ceil_mode)
    attrs["dilations"] = [1, 1, *window.dilations]
    y = _like(ops.MaxPoolV3(image, **attrs), x)
    if not any(call.outputs[1:]):
        return [y]
    # ONNX counts the positions through all of x, and graphsdk within each channel.
    positions = MaxPoolIndices(image, **attrs)
    height, width = size_of(image, 2), size_of(image, 3)
    if storage_order:
        positions = ops.FloorMod(positions, width) * height + positions / width
    channels = flat_positions(ops.Fill([size_of(x, 0), size_of(x, 1), 1, 1], scalar_like(x, 0)))
    return [y, _like(channels * height * width + positions, x)]


@import_rule("AveragePool", "LpPool")
def _summing_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: KernelShape,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    p: int | None = None,
    strides: Ints = None,
    dilations: Annotated[Ints, _refuse_dilations] = None,
    pads: Ints = None,
) -> Tensor:
    """Only LpPool has a power `p`."""
    image = _as_image(x)
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    y = ops.AvgPoolV2(
        image if p is None else ops.Abs(at_least_fp32(image)) ** p,
        **_pool_attributes(window, image, auto_pad, ceil_mode),
        exclusive=not count_include_pad,
        divisor_override=0 if p is None else 1,
    )
    return _like(y if p is None else as_dtype(y ** (1 / p), x.data_type), x)


@import_rule("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return mean_along(x, range(2, rank(x)))


@import_rule("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return ops.ReduceMax(x, range(2, rank(x)), keep_dims=True)


@import_rule("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return as_dtype(sum_along(ops.Abs(at_least_fp32(x)) ** p, range(2, rank(x))) ** (1 / p), x.data_type)
