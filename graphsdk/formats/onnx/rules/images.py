"""What the rules for operators on images share. ONNX has only the layout NCHW."""

from collections.abc import Sequence
from typing import Any

from graphsdk.formats.onnx.emitter import Emitter
from graphsdk.ir import Node
from graphsdk.ops.rules.images import IMAGE_DIMS, Slide, inverse


def transposed(emitter: Emitter, x: str, order: Sequence[int]) -> str:
    return x if list(order) == sorted(order) else emitter.op("Transpose", x, perm=list(order))


def to_nchw(emitter: Emitter, node: Node, x: str) -> str:
    return transposed(emitter, x, IMAGE_DIMS[node.attrs["data_format"]])


def from_nchw(emitter: Emitter, node: Node, y: str) -> str:
    return transposed(emitter, y, inverse(IMAGE_DIMS[node.attrs["data_format"]]))


def window_attributes(slides: Sequence[Slide]) -> dict[str, Any]:
    """Return the attributes that place the windows of a convolution or a pooling."""
    return {
        "strides": [slide.stride for slide in slides],
        "dilations": [slide.dilation for slide in slides],
        "pads": [slide.before for slide in slides] + [slide.after for slide in slides],
    }
