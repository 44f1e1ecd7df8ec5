"""The groups that a gradient involves, as the axes of a grid of ranks."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence

from graphsdk import ops
from graphsdk.builder import TensorHolder, draft_of
from graphsdk.errors import GraphError
from graphsdk.ir.node import WORLD_GROUP, RankSets

Axes = frozenset[str]  # An axis has the name of the group that runs along it.
NO_AXES: Axes = frozenset()


class Mesh:
    """The groups in use, each as a set of axes. On a TP x DP mesh, the world's group has both axes.

    It is the `Lattice` for a builder, which does not know its rank or the size of the world. A set of axes says that
    ranks hold equal values if their places in the grid differ along those axes only.
    """

    nowhere = NO_AXES

    def __init__(self, used: Iterable[str], declared: Mapping[str, RankSets]) -> None:
        """Find the axes of the `used` groups among the `declared` ones. Raise a GraphError if they form no grid."""
        names = list(dict.fromkeys(used))
        if len(names) > 1:
            self._axes_of = _axes_by_group(names, declared)
        else:
            self._axes_of = {name: frozenset({name}) for name in names}
        self.axes = NO_AXES.union(*self._axes_of.values())

    @property
    def everywhere(self) -> Axes:
        return self.axes

    def within(self, groups: Iterable[str]) -> Axes:
        """Return the axes that these groups run along. A group that is not in use has none."""
        return self.axes & NO_AXES.union(*(self._axes_of.get(group, NO_AXES) for group in groups))

    def has_all_of(self, group: str) -> bool:
        """Return whether the group is in use, and none of its axes has been left out."""
        return bool(self.within([group])) and self._axes_of[group] <= self.axes

    def meet(self, first: Axes, second: Axes) -> Axes:
        return first & second

    def join(self, first: Axes, second: Axes) -> Axes:
        return first | second

    def across(self, inputs: Axes, group: str) -> Axes:
        return inputs - self.within([group])

    def without(self, axes: Axes) -> "Mesh":
        """Return this mesh with some axes left out."""
        smaller = copy.copy(self)
        smaller.axes = self.axes - axes
        return smaller

    def groups(self, axes: Axes) -> list[str]:
        """Return groups that span these axes: a single one if there is one, and otherwise one for each axis."""
        for name, own_axes in self._axes_of.items():
            if own_axes == axes:
                return [name]
        return sorted(axes)

    def sum(self, x: TensorHolder, axes: Axes) -> TensorHolder:
        """Add the all-reduces that sum x along these axes."""
        for group in self.groups(axes):
            x = ops.HcomAllReduce(x, "sum", group)
        return x

    def share(self, x: TensorHolder, axes: Axes) -> TensorHolder:
        """Divide x by the number of ranks along these axes, so that a sum over them counts an equal x once."""
        for group in self.groups(axes):
            x = x / draft_of(x).add(ops.HcomRankSize, (), {"group": group})[0]
        return x


def _axes_by_group(used: Sequence[str], declared: Mapping[str, RankSets]) -> dict[str, Axes]:
    highest_rank = max((max(ranks) for rank_sets in declared.values() for ranks in rank_sets), default=0)
    groups = {**declared, WORLD_GROUP: (tuple(range(highest_rank + 1)),)}
    for name in used:
        if name not in groups:
            raise GraphError(f"the group {name!r} is not declared; use create_group")

    def size_of(name: str) -> int:
        return len(groups[name][0])

    # Small groups are tried as axes first, and of two with one size, the one that is in use.
    axes: list[str] = []
    for name in sorted(groups, key=lambda name: (name == WORLD_GROUP, size_of(name), name not in used)):
        if all(_are_orthogonal(groups[name], groups[axis]) for axis in axes):
            axes.append(name)

    axes_of = {}
    for name in used:
        axes_of[name] = frozenset(axis for axis in axes if _lies_in(groups[axis], groups[name]))
        if math.prod(map(size_of, axes_of[name])) != size_of(name):
            others = ", ".join(repr(other) for other in used if other != name)
            raise GraphError(
                f"gradients need groups that form a grid, as TP x DP does, but {name!r} and {others} do not; "
                "declare a group for each axis of the grid"
            )
    return axes_of


def _are_orthogonal(first: RankSets, second: RankSets) -> bool:
    """Return whether the groups cross as rows and columns do, so that two of their sets share at most one rank."""
    return all(len(set(row) & set(column)) <= 1 for row in first for column in second)


def _lies_in(inner: RankSets, outer: RankSets) -> bool:
    """Return whether each set of `inner` that touches a set of `outer` lies wholly inside it."""
    return all(set(small) <= set(large) or set(small).isdisjoint(large) for small in inner for large in outer)
