"""Where the windows of a pooling lie: as numbers for type rules and kernels, and as tensors for decompositions."""

from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.ir import dims
from graphsdk.ir.dims import Dim
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.images import (
    AXIS_NAMES,
    IMAGE_DIMS,
    Attributes,
    Slide,
    checked_window_count,
    height_and_width,
    size_tensor,
    slides_of,
)
from graphsdk.ops.rules.tensors import count_up_to


class PoolingAxis(NamedTuple):
    """The windows of a pooling along the height or along the width."""

    dim: int
    name: str
    window: int  # the number of elements in each
    # Its padding after x is as long as the last window may reach, so ceil_mode needs no other formula.
    slide: Slide
    padding_after: int  # the part of that which an average counts as padding
    is_centred: bool  # Whether the padding is still to be divided between both ends, which depends on x's length.

    @property
    def extent(self) -> int:
        return self.slide.extent(self.window)

    def output_length(self, length: Dim) -> Dim:
        """Return the number of windows, each of which must hold an element of x."""
        require(length != 0, f"x's {self.name} must be at least 1")
        count = checked_window_count(self.slide, length, self.window, self.name)
        if dims.is_static(length) and self.slide.dilation > int(length):
            stride, dilation, before, _ = self.fitted(int(length)).slide
            starts_in_padding = range(-before, 0, stride)[: int(count)]
            if any(start % dilation >= int(length) for start in starts_in_padding):
                raise RuleError(f"with the dilation {dilation}, a window skips the whole {self.name} of {length}")
        return count

    def fitted(self, length: int) -> "PoolingAxis":
        """Return the axis with just the padding that the windows cover, for an x of this length."""
        count = self.slide.window_count(length, self.window)
        assert isinstance(count, int)
        covered = max((count - 1) * self.slide.stride + self.extent - length, 0)
        before = covered // 2 if self.is_centred else self.slide.before
        return self._replace(slide=self.slide._replace(before=before, after=max(covered - before, 0)), is_centred=False)

    def starts(self, x: Tensor) -> Tensor:
        """Return a column with the position in x at which each window starts. It is negative in the padding."""
        length = size_tensor(x, self.dim)
        stride, _, before, after = self.slide
        count = (length + (before + after - self.extent + stride)) / stride
        offsets = count_up_to(x, count)[:, None] * stride
        if self.is_centred:
            return offsets - ops.Maximum((count - 1) * stride + self.extent - length, 0) / 2
        return offsets - before


def pooling_axes(attrs: Attributes) -> list[PoolingAxis]:
    """Return the two axes of a pooling that is not global."""
    mode = attrs["padding_mode"]
    slides, windows = slides_of(attrs), height_and_width(attrs, "ksize")
    if mode != "CALCULATED":
        require(not any(attrs["pads"]), f"pads must be zeros with the padding_mode {mode!r}; use 'CALCULATED'")
        require(not attrs["ceil_mode"], f"ceil_mode has no meaning with the padding_mode {mode!r}; use 'CALCULATED'")
    axes = []
    for dim, name, window, slide in zip(IMAGE_DIMS[attrs["data_format"]][2:], AXIS_NAMES, windows, slides, strict=True):
        most_padding = slide.extent(window) - 1  # With more, a window could hold nothing else.
        require(
            max(slide.before, slide.after) <= most_padding,
            f"the pads of the {name} must be smaller than its window, which spans {slide.extent(window)}",
        )
        padding_after = most_padding if mode == "SAME" else slide.after
        reach = min(padding_after + slide.stride - 1, most_padding) if attrs["ceil_mode"] else padding_after
        axes.append(PoolingAxis(dim, name, window, slide._replace(after=reach), padding_after, mode == "SAME"))
    return axes
