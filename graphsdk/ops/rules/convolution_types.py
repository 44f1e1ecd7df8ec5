"""The type rules of a convolution and of its two gradients, which relate the same three shapes."""

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dims import Dim, Shape
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.images import (
    AXIS_NAMES,
    FILTER_DIMS,
    IMAGE_DIMS,
    Attributes,
    Slide,
    checked_window_count,
    height_and_width,
    inverse,
    permuted,
    slides_of,
)
from graphsdk.ops.rules.work import Work, count_elements

_UNKNOWN_SHAPE = (dims.UNKNOWN,) * 4


def _nchw_sizes(name: str, image: TensorType, attrs: Attributes) -> Shape:
    return permuted(checks.shape_with_rank(name, image, 4), IMAGE_DIMS[attrs["data_format"]])


def _filter_sizes(filter: TensorType, attrs: Attributes) -> Shape:
    sizes = permuted(checks.shape_with_rank("filter", filter, 4), FILTER_DIMS[attrs["data_format"]])
    require(0 not in sizes[2:], "the filter's height and width must be at least 1")
    require(attrs["groups"] >= 1, f"groups must be at least 1; got {attrs['groups']}")
    return sizes


def _image_type(dtype: DataType, nchw_sizes: Shape, attrs: Attributes) -> TensorType:
    return TensorType(dtype, permuted(nchw_sizes, inverse(IMAGE_DIMS[attrs["data_format"]])))


def _result_dtype(x: TensorType, filter: TensorType, bias: TensorType | None, offset_w: TensorType | None) -> DataType:
    checks.check_absent("is not implemented", offset_w=offset_w)
    checks.check_dtype(dtypes.FLOATS, x=x, filter=filter, bias=bias)
    return dtypes.promote(x.dtype, filter.dtype)


def _check_channels(channels: Dim, expected: Dim, attrs: Attributes) -> None:
    if dims.differ(channels, expected):
        raise RuleError(
            f"x has {channels} channels, but with groups={attrs['groups']} the filter is for {expected}; "
            f"check that both are laid out for data_format {attrs['data_format']}"
        )


def convolution_type(
    x: TensorType, filter: TensorType, bias: TensorType | None, offset_w: TensorType | None, attrs: Attributes
) -> TensorType:
    dtype = _result_dtype(x, filter, bias, offset_w)
    batch, channels, *lengths = _nchw_sizes("x", x, attrs)
    out_channels, group_channels, *windows = _filter_sizes(filter, attrs)
    slides = slides_of(attrs)
    _check_channels(channels, dims.product((group_channels, attrs["groups"])), attrs)
    dims.divide(out_channels, attrs["groups"], "the number of output channels")
    checks.check_shape((out_channels,), bias=bias)
    counts = map(checked_window_count, slides, lengths, windows, AXIS_NAMES)
    return _image_type(dtype, (batch, out_channels, *counts), attrs)


def fused_convolution_type(
    addend: TensorType | None,
    x: TensorType,
    filter: TensorType,
    scale: TensorType | None,
    bias: TensorType | None,
    attrs: Attributes,
) -> TensorType:
    result = convolution_type(x, filter, bias, None, attrs)
    checks.check_same_dtype(result, addend=addend, x=x, filter=filter, scale=scale, bias=bias)
    checks.check_shape(_filter_sizes(filter, attrs)[:1], scale=scale)
    checks.check_shape(result.shape, addend=addend)
    return result


def has_given_size(input_size: TensorType) -> bool | None:
    """Return whether a Conv2DTranspose is given its output's shape, and not zeros. None means that a run must tell."""
    if any(isinstance(size, int) and size != 0 for size in input_size.known or ()):
        return True
    return None if input_size.ints is None else False


def _requested_type(name: str, sizes: TensorType, dtype: DataType) -> TensorType:
    shape = checks.static_shape(name, sizes)
    require(shape is None or len(shape) == 4, f"{name} must hold 4 sizes")
    return TensorType(dtype, shape or _UNKNOWN_SHAPE)


def _transposed_length(slide: Slide, count: Dim, window: Dim, extra: int, requested: Dim | None, name: str) -> Dim:
    """Return the height or the width of a transposed convolution. `requested` is None if it is to be computed."""
    require(count != 0, f"x's {name} must be at least 1")
    require(
        extra < max(slide.stride, slide.dilation),
        f"output_padding must be less than the stride or the dilation, but for the {name} it is {extra}",
    )
    shortest = slide.shortest_length(count, window)
    if requested is None:
        length = dims.plus(shortest, extra)
        require(not isinstance(length, int) or length >= 0, f"the pads are larger than the output's {name}")
        return dims.from_element(length)
    if isinstance(shortest, int) and dims.is_static(requested):
        allowed = range(shortest + extra, shortest + (extra + 1 if extra else slide.stride))
        choices = f"from {allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else str(allowed[0])
        require(
            requested in allowed, f"for x's {name} of {count}, that in input_size must be {choices}, not {requested}"
        )
    return requested


def transposed_convolution_type(
    input_size: TensorType,
    x: TensorType,
    filter: TensorType,
    bias: TensorType | None,
    offset_w: TensorType | None,
    attrs: Attributes,
) -> TensorType:
    dtype = _result_dtype(x, filter, bias, offset_w)
    batch, channels, *counts = _nchw_sizes("x", x, attrs)
    filter_channels, group_channels, *windows = _filter_sizes(filter, attrs)
    slides = slides_of(attrs)
    _check_channels(channels, filter_channels, attrs)
    dims.divide(filter_channels, attrs["groups"], "the number of input channels")
    out_channels = dims.product((group_channels, attrs["groups"]))
    checks.check_shape((out_channels,), bias=bias)

    requested = _nchw_sizes("input_size", _requested_type("input_size", input_size, dtype), attrs)
    is_given = has_given_size(input_size)
    if is_given:
        batch = dims.merge(batch, requested[0], "the batch sizes of x and in input_size")
        out_channels = dims.merge(out_channels, requested[1], "the filter's output channels and those in input_size")
    requested_lengths = {True: requested[2:], False: (None, None), None: _UNKNOWN_SHAPE[2:]}[is_given]
    extras = height_and_width(attrs, "output_padding", neutral=0)
    lengths = map(_transposed_length, slides, counts, windows, extras, requested_lengths, AXIS_NAMES)
    return _image_type(dtype, (batch, out_channels, *lengths), attrs)


def filter_gradient_type(
    x: TensorType, filter_size: TensorType, out_backprop: TensorType, attrs: Attributes
) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x=x, out_backprop=out_backprop)
    filter = _requested_type("filter_size", filter_size, dtypes.promote(x.dtype, out_backprop.dtype))
    checks.check_shape(convolution_type(x, filter, None, None, attrs).shape, out_backprop=out_backprop)
    return filter


def convolution_work(result: TensorType, filter: TensorType, attrs: Attributes) -> Work:
    """Each element of the filter is used once for each pixel of the convolution's result."""
    batch, _, height, width = map(int, _nchw_sizes("the result", result, attrs))
    return Work(batch * height * width * count_elements(filter))
