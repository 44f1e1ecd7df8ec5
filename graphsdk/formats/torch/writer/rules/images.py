"""The rules of convolutions, pooling and padding. What torch has no argument for is decomposed."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.writer.code import Code, call, grouped, tuple_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ops.convolution import FusedConv2D
from graphsdk.ops.padding import pad_pairs
from graphsdk.ops.rules.images import FILTER_DIMS, IMAGE_DIMS, height_and_width, inverse, slides_of

Attributes = Mapping[str, Any]


def _permuted(tensor: object, order: Sequence[int]) -> str:
    return str(tensor) if list(order) == sorted(order) else f"{grouped(str(tensor))}.permute{tuple_text(order)}"


def _in_nchw(x: Argument, attrs: Attributes) -> str:
    """Return an image in torch's order. A copy is made, because oneDNN is wrong on some with the channels last."""
    order = IMAGE_DIMS[attrs["data_format"]]
    return str(x) if attrs["data_format"] == "NCHW" else f"{_permuted(x, order)}.contiguous()"


def _from_nchw(image: str, attrs: Attributes) -> str:
    return _permuted(image, inverse(IMAGE_DIMS[attrs["data_format"]]))


def _pair(numbers: Sequence[int], default: int | None = None) -> str | None:
    """Return a setting for the height and the width, or None if it is torch's default."""
    height, width = numbers
    if height == width:
        return None if height == default else str(height)
    return tuple_text(numbers)


@rule(ops.Conv2D)
def convolution(
    x: Argument, filter: Argument, bias: Argument | None, groups: int, attrs: Attributes, y: TensorType
) -> str:
    require(0 not in (filter.shape or ()), "torch cannot convolve with an empty filter")
    rows, columns = slides = slides_of(attrs)
    image = _in_nchw(x.to(y.dtype), attrs)
    padding = [slide.before for slide in slides]
    if any(slide.before != slide.after for slide in slides):
        image = f"F.pad({image}, {(columns.before, columns.after, rows.before, rows.after)})"
        padding = [0, 0]
    result = call(
        "F.conv2d",
        image,
        _permuted(filter.to(y.dtype), FILTER_DIMS[attrs["data_format"]]),
        bias and bias.to(y.dtype),
        stride=_pair([slide.stride for slide in slides], 1),
        padding=_pair(padding, 0),
        dilation=_pair([slide.dilation for slide in slides], 1),
        groups=groups if groups > 1 else None,
    )
    return _from_nchw(result, attrs)


@rule(FusedConv2D)
def fused_convolution(inputs: Attributes, attrs: Attributes, y: TensorType, code: Code) -> str:
    filter, scale, addend = inputs["filter"], inputs["scale"], inputs["addend"]
    if scale is not None:
        for_each_channel = f"{scale}[:, None, None, None]" if attrs["data_format"] == "NCHW" else str(scale)
        filter = Argument(code, code.let("filter", f"{filter} * {for_each_channel}"), filter.dtype, filter.shape)
    result = convolution(inputs["x"], filter, inputs["bias"], attrs["groups"], attrs, y)
    return result if addend is None else f"{addend} + {result}"


def _has_torch_windows(node: Node) -> bool:
    """Whether a pooling pads as torch does: both ends alike, and by at most half a window."""
    attrs = node.attrs
    if node.type.dtype not in dtypes.FLOATS or attrs["global_pooling"]:
        return False
    if attrs["padding_mode"] == "SAME" or attrs["ceil_mode"] or 0 in (node.type.shape or ()):
        return False
    pairs = zip(slides_of(attrs), height_and_width(attrs, "ksize"), strict=True)
    return all(slide.before == slide.after <= window // 2 for slide, window in pairs)


def _pooling(function: str, x: Argument, attrs: Attributes, **keywords: object) -> str:
    slides = slides_of(attrs)
    window = _pair(height_and_width(attrs, "ksize"))
    stride, padding = _pair([slide.stride for slide in slides]), _pair([slide.before for slide in slides], 0)
    dilation = _pair([slide.dilation for slide in slides], 1)
    pooled = call(function, _in_nchw(x, attrs), window, stride=stride, padding=padding, dilation=dilation, **keywords)
    return _from_nchw(pooled, attrs)


@rule(ops.MaxPoolV3, when=_has_torch_windows)
def max_pool(x: Argument, attrs: Attributes) -> str:
    return _pooling("F.max_pool2d", x, attrs)


@rule(ops.AvgPoolV2, when=_has_torch_windows)
def average_pool(x: Argument, exclusive: bool, divisor_override: int, attrs: Attributes) -> str:
    return _pooling(
        "F.avg_pool2d", x, attrs, count_include_pad=not exclusive, divisor_override=divisor_override or None
    )


@rule(ops.AdaptiveAvgPool2d)
def adaptive_average_pool(x: Argument, output_size: Sequence[int]) -> str:
    return f"F.adaptive_avg_pool2d({x}, {tuple_text(output_size)})"


def _pads_with_zeros(node: Node) -> bool:
    paddings = node.input("paddings").type.ints
    is_constant = node.attrs["mode"] == "constant" and node.optional_input("constant_values") is None
    return is_constant and paddings is not None and min(paddings, default=-1) >= 0


@rule(ops.PadV3, when=_pads_with_zeros)
def pad(x: Argument, paddings: Argument, paddings_contiguous: bool) -> str:
    pairs = pad_pairs(paddings.items, paddings_contiguous)
    return f"F.pad({x}, {tuple_text(amount for pair in reversed(pairs) for amount in pair)})"
