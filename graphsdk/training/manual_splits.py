"""Reading `split=`, which says how variables were split by hand."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphsdk.analysis.slices import is_fused
from graphsdk.errors import ConfigError, suggestion
from graphsdk.ir import Graph, Node, Placement, SplitDimension
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.support.user_warnings import warn_user

# The dimension, perhaps with the group that holds the parts, and with the sizes of a fused weight's segments.
ManualSplits = Mapping[str, int | tuple[int, str] | tuple[int, Sequence[int]] | tuple[int, str, Sequence[int]]]


class ManualSplit(NamedTuple):
    """How one variable is split. The members of the group hold the parts of each segment in their order."""

    dim: int
    group: str = WORLD_GROUP
    segment_sizes: Sequence[int] | None = None

    def placement(self, name: str, rank: int, nodes: Mapping[int, Node], graph: Graph) -> Placement:
        """Return a rank's placement, given the variable's node on each rank that has it."""
        rank_sets = [tuple(nodes)] if self.group == WORLD_GROUP else graph.groups.get(self.group, ())
        members = next((ranks for ranks in rank_sets if rank in ranks), ())
        shapes = [nodes[member].type.sizes for member in members if member in nodes]
        all_members_hold_it = 0 < len(shapes) == len(members)
        if not all_members_hold_it or not all(-len(shape) <= self.dim < len(shape) for shape in shapes):
            raise _refusal(name, self.dim if self.group == WORLD_GROUP else (self.dim, self.group))
        lengths = [shape[self.dim] for shape in shapes]
        position = members.index(rank)
        segments = self._segments(name, sum(lengths), sum(lengths[:position]), sum(lengths[: position + 1]))
        return Placement((SplitDimension(self.dim % len(shapes[position]), sum(lengths), segments),))

    def _segments(self, name: str, whole_size: int, start: int, stop: int) -> tuple[tuple[int, int], ...]:
        """Return the same share of each segment that `start:stop` is of the whole."""
        if self.segment_sizes is None:
            return ((start, stop),)
        sizes = list(self.segment_sizes)
        if sum(sizes) != whole_size:
            raise ConfigError(
                f"split gives the segments {sizes} for {name!r}, but the ranks' parts add up to {whole_size}; give the "
                "sizes that the segments have in the whole weight"
            )
        if any(size * bound % whole_size for size in sizes for bound in (start, stop)):
            raise ConfigError(
                f"split gives the segments {sizes} for {name!r}, but a part of the size {stop - start} cannot hold the "
                "same share of each; check the sizes, or keep each segment in a variable of its own"
            )
        segments, offset = [], 0
        for size in sizes:
            segments.append((offset + size * start // whole_size, offset + size * stop // whole_size))
            offset += size
        return tuple(segments)

    def warn_if_fused(self, name: str, node: Node, graph: Graph) -> None:
        """The ranks' parts of such a weight, laid end to end, are right only on the same number of ranks."""
        dim = self.dim % len(node.type.sizes)
        if self.segment_sizes is None and is_fused(graph, node, dim):
            warn_user(
                f"{name!r} looks like a fused weight, since its product is cut along dimension {dim}, but split gives "
                "no segments for it. Its parts are joined as they are, which is wrong on another number of ranks. Give "
                f"the sizes of its segments, as in split={{{name!r}: ({dim}, [512, 512])}}. A list with one size says "
                "that it is not fused",
                UserWarning,
            )


def read_splits(split: ManualSplits, variables: Mapping[str, object]) -> dict[str, ManualSplit]:
    if not isinstance(split, Mapping):
        raise ConfigError(f"split must be a dict from names to dimensions, such as {{'w': 1}}; got {split!r:.60}")
    for name in split:
        if name not in variables:
            raise ConfigError(f"split names {name!r}, but there is no such variable{suggestion(name, variables)}")
    return {name: _read_split(name, entry) for name, entry in split.items() if entry is not None}


def _read_split(name: str, entry: Any) -> ManualSplit:
    match entry:
        case int(dim):
            split = ManualSplit(dim)
        case (int(dim), str(group)):
            split = ManualSplit(dim, group)
        case (int(dim), [*sizes]):
            split = ManualSplit(dim, segment_sizes=sizes)
        case (int(dim), str(group), [*sizes]):
            split = ManualSplit(dim, group, sizes)
        case _:
            raise _refusal(name, entry)
    are_sizes = all(type(size) is int and size > 0 for size in split.segment_sizes or ())
    if isinstance(split.dim, bool) or not are_sizes:
        raise _refusal(name, entry)
    return split


def _refusal(name: str, entry: object) -> ConfigError:
    return ConfigError(
        f"split gives {entry!r:.60} for {name!r}; give one of its dimensions, or a dimension and a group, with a list "
        "of the segments' sizes after them if it is fused"
    )
