"""Convolutions in standard ONNX. onnxruntime has them only for fp32, so doubles become a matrix product."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, onnx_rule, shape_of
from graphsdk.formats.onnx.rules.images import from_nchw, to_nchw, transposed, window_attributes
from graphsdk.formats.onnx.rules.limits import rule_covers
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.convolution import FusedConv2D
from graphsdk.ops.rules.convolution_types import has_given_size
from graphsdk.ops.rules.images import FILTER_DIMS, IMAGE_DIMS, Slide, height_and_width, slides_of


def suits_onnx_operator(node: Node) -> bool:
    """Whether onnxruntime's own convolutions take the node's dtype and sizes."""
    is_empty = any(0 in (node.input(port).type.shape or ()) for port in ("x", "filter"))
    return node.type.dtype is not dtypes.FP64 and not is_empty


def _operands(emitter: Emitter, node: Node) -> list[str]:
    """Return x and the filter in ONNX's layout, and the bias if there is one."""
    dtype = compute_dtype(node.type.dtype)
    x = to_nchw(emitter, node, emitter.get(node.input("x"), dtype))
    filter = transposed(emitter, emitter.get(node.input("filter"), dtype), FILTER_DIMS[node.attrs["data_format"]])
    return [x, filter, *(emitter.get(bias, dtype) for bias in node.input_list("bias"))]


@onnx_rule(ops.Conv2D)
def _convolution(emitter: Emitter, node: Node) -> str:
    return _convolve(emitter, node, _operands(emitter, node))


@onnx_rule(FusedConv2D)
def _fused_convolution(emitter: Emitter, node: Node) -> str:
    x, filter, *bias = _operands(emitter, node)
    if scale := node.optional_input("scale"):
        filter = emitter.op("Mul", filter, emitter.op("Unsqueeze", emitter.upcast(scale), emitter.ints(1, 2, 3)))
    y = _convolve(emitter, node, [x, filter, *bias])
    addend = node.optional_input("addend")
    return y if addend is None else emitter.op("Add", y, emitter.upcast(addend))


def _convolve(emitter: Emitter, node: Node, operands: list[str]) -> str:
    if suits_onnx_operator(node):
        y = emitter.op("Conv", *operands, group=node.attrs["groups"], **window_attributes(slides_of(node.attrs)))
    else:
        y = _product_with_windows(emitter, node, *operands)
    return from_nchw(emitter, node, y)


def _window_positions(emitter: Emitter, slide: Slide, padded_length: str, window: str) -> str:
    """Return a matrix with a column for each window, which holds the positions of its elements."""
    reach = emitter.op("Mul", emitter.op("Sub", window, emitter.ints(1)), emitter.ints(slide.dilation))
    start_limit = emitter.op("Squeeze", emitter.op("Sub", padded_length, reach))
    starts = emitter.op("Range", emitter.const(0, window), start_limit, emitter.const(slide.stride, window))
    offsets = emitter.op("Mul", emitter.arange(window), emitter.ints(slide.dilation))
    return emitter.op("Add", emitter.reshape(offsets, -1, 1), starts)


def _product_with_windows(emitter: Emitter, node: Node, x: str, filter: str, bias: str | None = None) -> str:
    vertical, horizontal = slides_of(node.attrs)
    pads = emitter.ints(0, 0, vertical.before, horizontal.before, 0, 0, vertical.after, horizontal.after)
    padded = emitter.op("Pad", x, pads)
    rows = _window_positions(emitter, vertical, emitter.size(padded, 2), emitter.size(filter, 2))
    columns = _window_positions(emitter, horizontal, emitter.size(padded, 3), emitter.size(filter, 3))
    windows = emitter.op("Gather", emitter.op("Gather", padded, columns, axis=3), rows, axis=2)
    windows = emitter.op("Transpose", windows, perm=[0, 1, 2, 4, 3, 5])  # The output's height and width come last.

    batch, out_channels, groups = emitter.size(x, 0), emitter.size(filter, 0), emitter.ints(node.attrs["groups"])
    out_lengths = emitter.shape(windows, 4)
    depth = emitter.op("ReduceProd", emitter.shape(filter, 1))
    y = emitter.op(
        "MatMul",
        emitter.reshape_to(filter, emitter.concat(groups, emitter.op("Div", out_channels, groups), depth)),
        emitter.reshape_to(windows, emitter.concat(batch, groups, depth, emitter.op("ReduceProd", out_lengths))),
    )
    y = emitter.reshape_to(y, emitter.concat(batch, out_channels, out_lengths))
    return y if bias is None else emitter.op("Add", y, emitter.op("Unsqueeze", bias, emitter.ints(1, 2)))


def _output_padding(node: Node) -> list[int] | None:
    """Return what the output has beyond the smallest that suits x, or None if only a run can tell."""
    data_format = node.attrs["data_format"]
    if has_given_size(node.input("input_size").type) is False:
        return list(height_and_width(node.attrs, "output_padding", neutral=0))
    if any(value.type.shape is None for value in node.operands):
        return None
    extras = []
    spatial_dims = zip(IMAGE_DIMS[data_format][2:], FILTER_DIMS[data_format][2:], strict=True)
    for slide, (dim, filter_dim) in zip(slides_of(node.attrs), spatial_dims, strict=True):
        shortest = slide.shortest_length(shape_of(node.input("x"))[dim], shape_of(node.input("filter"))[filter_dim])
        extra = dims.plus(dims.to_element(shape_of(node.outputs[0])[dim]), dims.times(shortest, -1))
        if not isinstance(extra, int):
            return None
        extras.append(extra)
    return extras


@rule_covers(ops.Conv2DTranspose)
def _fits_conv_transpose(node: Node) -> bool:
    extras = _output_padding(node)
    if extras is None or not suits_onnx_operator(node):
        return False
    return all(extra < slide.stride for extra, slide in zip(extras, slides_of(node.attrs), strict=True))


@onnx_rule(ops.Conv2DTranspose)
def _transposed_convolution(emitter: Emitter, node: Node) -> str:
    attrs = window_attributes(slides_of(node.attrs))
    attrs.update(group=node.attrs["groups"], output_padding=_output_padding(node))
    y = emitter.op("ConvTranspose", *_operands(emitter, node), **attrs)
    return from_nchw(emitter, node, y)
