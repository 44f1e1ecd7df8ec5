"""Which part of a whole weight one rank holds."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from graphsdk.ir import dtypes
from graphsdk.ir.weights.base import MissingWeight, Weight
from graphsdk.ir.weights.derived import Joined, in_memory

Segment = tuple[int, int]  # a start and a stop, as in a slice
Block = tuple[Segment, ...]  # one segment of each dimension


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

    @property
    def segments_text(self) -> str:
        return " and ".join(f"{start}:{stop}" for start, stop in self.segments)

    def local_segments(self) -> list[Segment]:
        """Return where each segment lies in the rank's part."""
        lengths = (stop - start for start, stop in self.segments)
        return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))

    def narrowed(self, start: int, stop: int) -> "SplitDimension":
        """Return what remains when only the range `start:stop` of the rank's part is kept."""
        kept = []
        for (whole_start, _), (local_start, local_stop) in zip(self.segments, self.local_segments(), strict=True):
            low = max(start, local_start)
            high = min(stop, local_stop)
            if low < high:
                offset = whole_start - local_start
                kept.append((low + offset, high + offset))
        return self._replace(segments=tuple(kept) or ((0, 0),))

    def __str__(self) -> str:
        return f"dimension {self.dim}, {self.segments_text} of {self.whole_size}"


class Placement(NamedTuple):
    """The dimensions along which a weight is split. The rank holds all of every other dimension.

    The dimensions are those of the weight as the node stores it, so they swap when `quantize` transposes a matrix.
    """

    splits: tuple[SplitDimension, ...] = ()

    def split_of(self, dim: int) -> SplitDimension | None:
        """Return the split of a dimension, or None if the rank holds all of it."""
        return next((split for split in self.splits if split.dim == dim), None)

    def whole_shape(self, local_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the weight before it was split."""
        whole_sizes = {split.dim: split.whole_size for split in self.splits}
        return tuple(whole_sizes.get(dim, size) for dim, size in enumerate(local_shape))

    def narrowed(self, dim: int, local_size: int, start: int, stop: int) -> "Placement":
        """Return the placement of a slice of the rank's part, which has `local_size` elements along `dim`."""
        return self.then(Placement((SplitDimension(dim, local_size, ((start, stop),)),)))

    def then(self, inner: "Placement") -> "Placement":
        """Return the placement of a part of the rank's part. `inner` places it within the rank's part."""
        splits = {split.dim: split for split in self.splits}
        for own in inner.splits:
            outer = splits.get(own.dim)
            if outer is None:
                splits[own.dim] = own
            else:
                kept = (segment for start, stop in own.segments for segment in outer.narrowed(start, stop).segments)
                splits[own.dim] = outer._replace(segments=tuple(kept))
        return Placement(tuple(splits.values()))

    def transposed(self) -> "Placement":
        """Return the placement of the transpose of a matrix."""
        return Placement(tuple(split._replace(dim=1 - split.dim) for split in self.splits))

    def blocks(self, local_shape: tuple[int, ...]) -> Iterator[tuple[Block, Block]]:
        """Yield each rectangular block of the rank's part: where it lies in the whole weight, and where in the part."""
        splits = [self.split_of(dim) or SplitDimension(dim, size, ((0, size),)) for dim, size in enumerate(local_shape)]
        in_whole = itertools.product(*(split.segments for split in splits))
        in_part = itertools.product(*(split.local_segments() for split in splits))
        return zip(in_whole, in_part, strict=True)

    def part_of(self, whole: Weight) -> Weight:
        """Return the rank's part of the whole weight. Only that part is read, and only when it is needed."""
        weight = whole
        # Joining comes last, because a slice of a joined weight has to read all of it.
        for split in sorted(self.splits, key=lambda split: len(split.segments)):
            pieces = [weight.part(split.dim, start, stop) for start, stop in split.segments or ((0, 0),)]
            weight = pieces[0] if len(pieces) == 1 else _joined(pieces, split.dim)
        if isinstance(weight, Joined) and weight.dtype in dtypes.BLOCKS:
            return in_memory(weight)  # A joined weight is sent to a rank as a plain array, which has no block format.
        return weight

    def __str__(self) -> str:
        return "; ".join(map(str, self.splits))


def _joined(pieces: list[Weight], dim: int) -> Weight:
    joined = Joined(pieces, dim)
    identities = [piece.identity for piece in pieces if isinstance(piece, MissingWeight)]
    return MissingWeight(joined.dtype, joined.shape, "+".join(identities)) if identities else joined


WHOLE = Placement()  # A node that holds a whole weight has None instead, so write `node.placement or WHOLE`.
