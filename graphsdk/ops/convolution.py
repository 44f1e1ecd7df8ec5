"""Convolutions over the height and the width. For one dimension, give the image a height of 1.

An image is [batch, channels, height, width] with the `data_format` "NCHW", and [batch, height, width, channels] with
"NHWC". `strides` and `dilations` hold four numbers in that order, which are 1 for the batch and the channels. `pads` is
[top, bottom, left, right]. Mixed floats are promoted. The quantised forms, with `offset_w` and `offset_x`, are not
implemented.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from graphsdk import ops
from graphsdk.builder import with_provenance
from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import convolution_types
from graphsdk.ops.rules.convolution_types import has_given_size
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.images import (
    FILTER_DIMS,
    IMAGE_DIMS,
    Attributes,
    DataFormat,
    height_and_width,
    inverse,
    size_tensor,
    sizes_of_part,
    slides_of,
    transposed,
    with_rank,
)
from graphsdk.ops.rules.labels import Label, NodePart, shape
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, shape_of, size_of
from graphsdk.ops.rules.work import Work


@operator(
    convolution_types.convolution_type,
    convolution=True,
    weight_ports=("filter",),
    fresh_output=True,
    linear_ports=linear_in(("x", "bias"), ("filter", "bias")),
    group_attribute="groups",
)
def Conv2D(
    x: Operand,
    filter: Operand,
    bias: Operand | None = None,
    offset_w: Auxiliary | None = None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    data_format: DataFormat = "NHWC",
    offset_x: Literal[0] = 0,
) -> Tensor:
    """Computes what torch's conv2d does from x, with these `strides`, `pads` of zeros and `dilations`.

    Args:
        filter: With the `data_format` "NCHW" it is [out, in / groups, height, width], as in torch. With "NHWC" it is
            [height, width, in / groups, out], as in TensorFlow.
        bias: It has an element for each output channel.
        offset_w: It must be absent, and `offset_x` must be 0.
        groups: The channels form this many groups, each with filters of its own.
    """
    return emit(Conv2D, locals())


@operator(
    convolution_types.transposed_convolution_type,
    weight_ports=("filter",),
    fresh_output=True,
    linear_ports=linear_in(("x", "bias"), ("filter", "bias")),
    group_attribute="groups",
)
def Conv2DTranspose(
    input_size: Static,
    x: Operand,
    filter: Operand,
    bias: Operand | None = None,
    offset_w: Auxiliary | None = None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    data_format: DataFormat = "NHWC",
    output_padding: Sequence[int] = (0, 0, 0, 0),
    offset_x: Literal[0] = 0,
) -> Tensor:
    """Computes what torch's conv_transpose2d does from x.

    That is the gradient of the input of a Conv2D with the same `strides`, `pads`, `dilations` and `groups`.

    Args:
        input_size: The shape of the output, or four zeros to have it computed.
        filter: With the `data_format` "NCHW" it is [in, out / groups, height, width], as in torch. With "NHWC" it is
            [height, width, out / groups, in], as in TensorFlow.
        bias: It has an element for each output channel.
        offset_w: It must be absent, and `offset_x` must be 0.
        output_padding: What to add to each size of the smallest output that suits x. It is 0 for the batch and the
            channels.
    """
    return emit(Conv2DTranspose, locals())


@operator(
    convolution_types.filter_gradient_type,
    internal=True,
    fresh_output=True,
    linear_ports=linear_in("x", "out_backprop"),
    group_attribute="groups",
)
def Conv2DBackpropFilter(
    x: Operand,
    filter_size: Static,
    out_backprop: Operand,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    data_format: DataFormat,
) -> Tensor:
    """Computes the gradient of the filter of a Conv2D, from its input x and the gradient of its output."""
    return emit(Conv2DBackpropFilter, locals())


@operator(
    convolution_types.fused_convolution_type,
    internal=True,
    fresh_output=True,
    can_overwrite_input=True,
    no_gradient="use the graph from before compilation",
)
def FusedConv2D(
    addend: Operand | None,
    x: Operand,
    filter: Operand,
    scale: Operand | None,
    bias: Operand | None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    data_format: DataFormat,
) -> Tensor:
    """Computes addend + Conv2D(x, filter * scale, bias), with a scale for each output channel. Only a pass adds it."""
    return emit(FusedConv2D, locals())


def settings_of(attrs: Attributes) -> dict[str, Any]:
    """Return the attributes that all kinds of convolution have."""
    return {name: attrs[name] for name in Conv2DBackpropFilter.attributes}


def _bias_gradient(dy: Tensor, data_format: str) -> Tensor:
    batch, _, height, width = IMAGE_DIMS[data_format]
    return ops.ReduceSum(dy, [batch, height, width])


@Conv2D.gradient
def _convolution_gradient(dy: Tensor, x: Tensor, filter: Tensor, bias: Tensor | None, attrs: Attributes) -> Gradients:
    return {
        "x": Conv2DTranspose(shape_of(x), dy, filter, **settings_of(attrs)),
        "filter": Conv2DBackpropFilter(x, shape_of(filter), dy, **settings_of(attrs)),
        "bias": None if bias is None else _bias_gradient(dy, attrs["data_format"]),
    }


@Conv2DTranspose.gradient
def _transposed_gradient(dy: Tensor, x: Tensor, filter: Tensor, bias: Tensor | None, attrs: Attributes) -> Gradients:
    """An output_padding of a whole stride would make room for one more window, so it takes the place of padding."""
    pads: list[int] = []
    reached = dy  # the part of it that x has an effect on
    spatial_dims = IMAGE_DIMS[attrs["data_format"]][2:]
    extras = height_and_width(attrs, "output_padding", neutral=0)
    for dim, slide, extra in zip(spatial_dims, slides_of(attrs), extras, strict=True):
        after = slide.after - extra if extra >= slide.stride else slide.after
        if after < 0:
            reached = reached[(*[slice(None)] * dim, slice(after))]
        pads += [slide.before, max(after, 0)]
    settings = settings_of({**attrs, "pads": pads})
    return {
        "x": Conv2D(reached, filter, **settings),
        "filter": Conv2DBackpropFilter(reached, shape_of(filter), x, **settings),
        "bias": None if bias is None else _bias_gradient(dy, attrs["data_format"]),
    }


@Conv2DBackpropFilter.gradient
def _filter_gradient_gradient(dy: Tensor, x: Tensor, out_backprop: Tensor, attrs: Attributes) -> Gradients:
    return {"x": Conv2DTranspose(shape_of(x), out_backprop, dy, **attrs), "out_backprop": Conv2D(x, dy, **attrs)}


def _convolution_labels(node: Node, *, filter_out: int, filter_in: int) -> Iterator[Label]:
    """Yield the labels of a node whose filter has the output's channels and x's in these dimensions."""
    data_format, groups = node.attrs["data_format"], node.attrs["groups"]
    batch, channels, _, _ = IMAGE_DIMS[data_format]
    yield Label({"x": batch}, {0: batch}, shape(node.type)[batch])
    if groups > 1:
        inputs = {"x": channels, "filter": FILTER_DIMS[data_format][0], "bias": 0}
        yield Label(inputs, {0: channels}, groups, counts={"groups": groups})
    else:
        yield Label({"filter": filter_out, "bias": 0}, {0: channels}, shape(node.type)[channels])
        yield Label({"x": channels, "filter": filter_in}, {}, shape(node.input("filter").type)[filter_in], "sum")


@Conv2D.sharding
def _convolution_sharding(node: Node, data_format: str) -> Iterator[Label]:
    first, second, _, _ = FILTER_DIMS[data_format]
    return _convolution_labels(node, filter_out=first, filter_in=second)


@Conv2DTranspose.sharding
def _transposed_sharding(node: Node, input_size: TensorType, data_format: str) -> Iterator[Label]:
    first, second, _, _ = FILTER_DIMS[data_format]
    if has_given_size(input_size) is not None:
        yield from _convolution_labels(node, filter_out=second, filter_in=first)


@Conv2DBackpropFilter.sharding
def _filter_gradient_sharding(x: TensorType, y: TensorType, groups: int, data_format: str) -> Iterator[Label]:
    batch, channels, _, _ = IMAGE_DIMS[data_format]
    filter_out, filter_in, _, _ = FILTER_DIMS[data_format]
    yield Label({"x": batch, "out_backprop": batch}, {}, shape(x)[batch], "sum")
    if groups > 1:
        yield Label({"x": channels, "out_backprop": channels}, {0: filter_out}, groups, counts={"groups": groups})
    else:
        yield Label({"out_backprop": channels}, {0: filter_out}, shape(y)[filter_out])
        yield Label({"x": channels}, {0: filter_in}, shape(y)[filter_in])


def _changes_for_partial_sum(part: NodePart, x: Tensor) -> dict[str, Tensor | None]:
    """Return the inputs that differ if the rank computes only a part of each sum.

    Only the first rank adds the bias. A part in fp16 could overflow where the whole does not, so it is kept in fp32.
    """
    changes: dict[str, Tensor | None] = {}
    if "bias" in part.node.op.port_numbers and any(interval.start > 0 for _, interval in part.reduced_cuts):
        changes["bias"] = None
    if part.reduced_cuts and part.node.type.dtype is dtypes.FP16:
        with with_provenance(only_moves=True):
            changes["x"] = as_dtype(x, dtypes.FP32)
    return changes


@Conv2D.local_node
def _convolution_part(part: NodePart, x: Tensor) -> list[Tensor]:
    return part.add(**_changes_for_partial_sum(part, x))


@Conv2DTranspose.local_node
def _transposed_part(part: NodePart, input_size: Tensor, x: Tensor) -> list[Tensor]:
    if has_given_size(part.node.input("input_size").type):
        input_size = sizes_of_part(part, input_size)
    return part.add(input_size=input_size, **_changes_for_partial_sum(part, x))


@Conv2DBackpropFilter.local_node
def _filter_gradient_part(part: NodePart, x: Tensor, filter_size: Tensor) -> list[Tensor]:
    return part.add(filter_size=sizes_of_part(part, filter_size), **_changes_for_partial_sum(part, x))


def _swapped_within_groups(x: Tensor, groups: int) -> Tensor:
    """Turn [groups * a, b, ...] into [groups * b, a, ...]."""
    group_size, other_size = size_tensor(x, 0) / groups, size_tensor(x, 1)
    grouped = ops.Transpose(ops.Reshape(x, [groups, group_size], num_axes=1), [0, 2, 1, 3, 4])
    return ops.Reshape(grouped, [other_size * groups], num_axes=2)


@Conv2DTranspose.decomposition
def _transposed_decomposition(
    input_size: Tensor, x: Tensor, filter: Tensor, bias: Tensor | None, groups: int, attrs: Attributes
) -> Tensor:
    """Spread x out with zeros, and convolve that with the mirrored filter."""
    image_dims = IMAGE_DIMS[attrs["data_format"]]
    spread = transposed(with_rank(x, 4), image_dims)
    filter = transposed(with_rank(filter, 4), FILTER_DIMS[attrs["data_format"]])
    is_computed = ops.Equal(ops.ReduceMax(input_size, [0]), 0)
    extras = height_and_width(attrs, "output_padding", neutral=0)
    for dim, slide, extra in zip((2, 3), slides_of(attrs), extras, strict=True):
        count, reach = size_tensor(spread, dim), (size_tensor(filter, dim) - 1) * slide.dilation
        computed = (count - 1) * slide.stride + reach + (1 + extra - slide.before - slide.after)
        length = ops.SelectV2(is_computed, computed, as_dtype(input_size[image_dims[dim]], dtypes.INT64))
        offsets = count_up_to(x, length + reach) - reach + slide.before
        sources = ops.Minimum(ops.Maximum(offsets / slide.stride, 0), count - 1)
        is_from_x = ops.Reshape(ops.Equal(sources * slide.stride, offsets), [-1] + [1] * (3 - dim))
        spread = ops.SelectV2(is_from_x, ops.GatherV2(spread, sources, dim), 0)
    dilations = (1, 1, *height_and_width(attrs, "dilations"))
    mirrored = _swapped_within_groups(filter, groups)[:, :, ::-1, ::-1]
    y = Conv2D(
        spread, mirrored, bias, strides=[1] * 4, pads=[0] * 4, dilations=dilations, groups=groups, data_format="NCHW"
    )
    return transposed(y, inverse(image_dims))


@Conv2DBackpropFilter.decomposition
def _filter_gradient_decomposition(
    x: Tensor, filter_size: Tensor, out_backprop: Tensor, pads: Sequence[int], groups: int, attrs: Attributes
) -> Tensor:
    """Convolve x with the gradient. The batch and the channels change places, and so do strides and dilations."""
    filter_dims = FILTER_DIMS[attrs["data_format"]]
    batch, channels, height, width = IMAGE_DIMS[attrs["data_format"]]
    by_channel = _swapped_within_groups(ops.Transpose(x, [channels, batch, height, width]), groups)
    sums = Conv2D(
        ops.Transpose(by_channel, [1, 0, 2, 3]),
        ops.Transpose(out_backprop, [channels, batch, height, width]),
        strides=(1, 1, *height_and_width(attrs, "dilations")),
        dilations=(1, 1, *height_and_width(attrs, "strides")),
        pads=pads,
        groups=groups,
        data_format="NCHW",
    )
    sums = ops.Transpose(sums, [1, 0, 2, 3])
    windows = [filter_size[dim] for dim in filter_dims[2:]]
    return transposed(ops.Slice(sums, [0] * 4, [size_of(sums, 0), size_of(sums, 1), *windows]), inverse(filter_dims))


@Conv2D.work
@FusedConv2D.work
def _convolution_work(filter: TensorType, y: TensorType, attrs: Attributes) -> Work:
    return convolution_types.convolution_work(y, filter, attrs)


@Conv2DTranspose.work
def _transposed_convolution_work(x: TensorType, filter: TensorType, attrs: Attributes) -> Work:
    return convolution_types.convolution_work(x, filter, attrs)


@Conv2DBackpropFilter.work
def _filter_gradient_work(out_backprop: TensorType, y: TensorType, attrs: Attributes) -> Work:
    return convolution_types.convolution_work(out_backprop, y, attrs)
