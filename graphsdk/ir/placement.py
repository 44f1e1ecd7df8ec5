"""Which part of a whole weight one rank holds."""

from typing import NamedTuple

Segment = tuple[int, int]  # a start and a stop, as in a slice


class SplitDimension(NamedTuple):
    """The part of one dimension that a rank holds: some segments of it, laid end to end.

    A plain split has one segment. Of a fused [gate|up] weight, a rank holds one segment of each half.
    """

    dim: int
    whole_size: int
    segments: tuple[Segment, ...]

    @property
    def local_size(self) -> int:
        return sum(stop - start for start, stop in self.segments)

    def __str__(self) -> str:
        segments = " and ".join(f"{start}:{stop}" for start, stop in self.segments)
        return f"dimension {self.dim}, {segments} of {self.whole_size}"


class Placement(NamedTuple):
    """The dimensions along which a weight is split. The rank holds all of every other dimension."""

    splits: tuple[SplitDimension, ...]

    def whole_shape(self, local_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the weight before it was split."""
        whole_sizes = {split.dim: split.whole_size for split in self.splits}
        return tuple(whole_sizes.get(dim, size) for dim, size in enumerate(local_shape))

    def __str__(self) -> str:
        return "; ".join(map(str, self.splits))
