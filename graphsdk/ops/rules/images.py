"""What the operators on images share: their layouts, and the windows that slide over their height and width."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.builder.literals import size_vector
from graphsdk.errors import require
from graphsdk.ir import dims
from graphsdk.ir.dims import Dim, Shape
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.labels import NodePart, shape
from graphsdk.ops.rules.tensors import size_of

DataFormat = Literal["NCHW", "NHWC"]
Attributes = Mapping[str, Any]

# Where an image has its batch, channels, height and width. So this is also the permutation that makes it NCHW.
IMAGE_DIMS: Mapping[str, tuple[int, ...]] = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 3, 1, 2)}
# Where a filter has its output channels, input channels, height and width.
FILTER_DIMS: Mapping[str, tuple[int, ...]] = {"NCHW": (0, 1, 2, 3), "NHWC": (3, 2, 0, 1)}
AXIS_NAMES = ("height", "width")

_MAX_SETTING = 2**30  # torch keeps sizes of windows, strides and pads in 32 bits.


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that undoes this one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(sizes: Shape, order: Sequence[int]) -> Shape:
    return tuple(sizes[dim] for dim in order)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Return x with its dimensions in this order, with a Transpose only if one is needed."""
    return x if list(order) == sorted(order) else ops.Transpose(x, list(order))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Return x with a known number of dimensions, for an operator that takes no other."""
    return x if x.shape is not None else ops.Reshape(x, [size_of(x, dim) for dim in range(rank)])


def size_tensor(x: Tensor, dim: int) -> Tensor:
    """Return the size of one dimension as an int64 scalar, even if it is a known number."""
    size = size_of(x, dim)
    return draft_of(x).constant(size) if isinstance(size, int) else size


def height_and_width(attrs: Attributes, name: str, *, neutral: int = 1) -> tuple[int, int]:
    """Return the entries for the height and the width of an attribute that has one for each dimension.

    The entries for the batch and the channels must be `neutral`, and the others at least that.
    """
    values, data_format = attrs[name], attrs["data_format"]
    require(len(values) == 4, f"{name} must hold 4 numbers, in the order {data_format}; got {list(values)}")
    batch, channels, height, width = (values[dim] for dim in IMAGE_DIMS[data_format])
    require(
        batch == channels == neutral,
        f"{name} must be {neutral} for the batch and the channels; got {list(values)} with data_format {data_format}",
    )
    require(
        neutral <= min(height, width) and max(height, width) < _MAX_SETTING,
        f"{name} must be at least {neutral} and below 2^30; got {list(values)}",
    )
    return height, width


class Slide(NamedTuple):
    """How a window moves along the height or along the width."""

    stride: int
    dilation: int
    before: int  # the padding
    after: int

    def extent(self, window: int) -> int:
        """Return the length that a window of this many elements spans."""
        return (window - 1) * self.dilation + 1

    def _overhang(self, window: Dim) -> Dim | None:
        """Return the extent of a window less the padding, as an element."""
        spread = dims.times(dims.to_element(window), self.dilation)
        return dims.plus(spread, 1 - self.dilation - self.before - self.after)

    def window_count(self, length: Dim, window: Dim) -> Dim | None:
        """Return how many windows fit into a length and its padding, as an element. It is below 1 if none does."""
        room = dims.plus(dims.to_element(length), dims.times(self._overhang(window), -1))
        if room is None:
            return None
        # Rounding down can be worked out if it concerns only the constant term, as in (2*n + 1) // 2.
        constant = dims.terms(room).get((), 0)
        if self.stride > 1 and constant != int(constant):
            return None
        named_part = dims.plus(room, -int(constant))
        steps = named_part if self.stride == 1 else dims.quotient(named_part, self.stride)
        return dims.plus(steps, int(constant) // self.stride + 1)

    def shortest_length(self, count: Dim, window: Dim) -> Dim | None:
        """Return the shortest length into which this many windows fit, as an element."""
        last_start = dims.times(dims.plus(dims.to_element(count), -1), self.stride)
        return dims.plus(last_start, self._overhang(window))


def slides_of(attrs: Attributes) -> list[Slide]:
    """Return the slides along the height and the width that a node's strides, dilations and pads describe."""
    pads = attrs["pads"]
    require(len(pads) == 4, f"pads must be [top, bottom, left, right]; got {list(pads)}")
    require(min(pads) >= 0, f"pads cannot be negative; got {list(pads)}. To crop, use PadV3")
    require(max(pads) < _MAX_SETTING, f"pads must be below 2^30; got {list(pads)}")
    strides = height_and_width(attrs, "strides")
    dilations = height_and_width(attrs, "dilations") if "dilations" in attrs else (1, 1)
    return [Slide(*settings) for settings in zip(strides, dilations, pads[::2], pads[1::2], strict=True)]


def checked_window_count(slide: Slide, length: Dim, window: Dim, axis_name: str) -> Dim:
    """Return the output's height or width, which must be at least 1."""
    count = slide.window_count(length, window)
    require(
        not isinstance(count, int) or count >= 1,
        f"a window of {window} with the dilation {slide.dilation} does not fit into the {axis_name} of {length} "
        "and its padding",
    )
    return dims.from_element(count)


def sizes_of_part(part: NodePart, whole_sizes: Tensor) -> Tensor:
    """Return the output's shape for one rank, given the static input that holds the whole shape.

    Unlike `part.output_sizes`, this works if the sizes of dimensions that are not split are unknown.
    """
    cuts = {label.outputs[0]: interval for label, interval in part.cuts if 0 in label.outputs}
    sizes: list[Dim | Tensor] = []
    for dim, size in enumerate(shape(part.node.type)):
        if dims.is_static(size):
            sizes.append(cuts[dim].size(size) if dim in cuts else size)
        else:
            whole = ops.Reshape(whole_sizes, [-1])[dim]
            sizes.append(whole * cuts[dim].share.numerator / cuts[dim].share.denominator if dim in cuts else whole)
    return size_vector(draft_of(whole_sizes), sizes)
