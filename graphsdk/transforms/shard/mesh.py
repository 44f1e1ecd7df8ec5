"""Reading the plans of all axes together: how a node is split, and in which layout that wants each value."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.analysis.labels import NodeLabel
from graphsdk.ir import Graph, Node, Value
from graphsdk.ir.node import RankSets
from graphsdk.transforms.shard.splits import AxisPlan, Intervals, LabelSplit, ValueSplit

# How a value is split along each axis, by the axis's number. Along the other axes it is replicated.
Layout = Mapping[int, ValueSplit]


class MeshAxis(NamedTuple):
    """An axis of the mesh that has more than one rank."""

    group: str
    ranks: RankSets
    plan: AxisPlan


class NodeSplit(NamedTuple):
    """One label of a node that is split along one axis."""

    axis: int
    planned: LabelSplit

    @property
    def label(self) -> NodeLabel:
        return self.planned.label

    @property
    def intervals(self) -> Intervals:
        return self.planned.intervals


def ranks_along(axes: Sequence[str], sizes: Mapping[str, int]) -> RankSets:
    """Return the sets of ranks whose places in the mesh differ only along these axes."""
    grid = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
    moved = np.moveaxis(grid, [list(sizes).index(axis) for axis in axes], range(-len(axes), 0))
    return tuple(map(tuple, moved.reshape(-1, math.prod(sizes[axis] for axis in axes)).tolist()))


def splits_of(node: Node, axes: Sequence[MeshAxis]) -> list[NodeSplit]:
    return [NodeSplit(number, own) for number, axis in enumerate(axes) for own in axis.plan.node_splits.get(node, ())]


def input_layout(splits: Sequence[NodeSplit], index: int) -> Layout:
    return {axis: planned.of_input(index) for axis, planned in splits if index in planned.label.inputs}


def output_layout(splits: Sequence[NodeSplit], index: int) -> Layout:
    return {axis: planned.of_output(index) for axis, planned in splits if index in planned.label.outputs}


def with_hints(value: Value, layout: Layout, axes: Sequence[MeshAxis]) -> Layout:
    """Return the layout, changed along each axis for which the value has a hint."""
    hinted = {number: axis.plan.hinted[value] for number, axis in enumerate(axes) if value in axis.plan.hinted}
    return {number: split for number, split in {**layout, **hinted}.items() if split is not None}


def split_that_all_want(graph: Graph, value: Value, axes: Sequence[MeshAxis], axis: int) -> ValueSplit | None:
    """Return the split along one axis in which all readers and any hint want a value, if they agree on one."""
    hinted = axes[axis].plan.hinted
    wanted = {hinted[value]} if value in hinted else set()
    for reader in graph.users[value]:
        if reader is None:  # It is an output.
            return None
        if not reads_known_shape(reader):
            indexes = [index for index, own in enumerate(reader.inputs) if own == value]
            wanted.update(input_layout(splits_of(reader, axes), index).get(axis) for index in indexes)
    return wanted.pop() if len(wanted) == 1 else None


def reads_known_shape(node: Node) -> bool:
    """Return whether a node only gives a shape that is known, so that it needs nothing of its input."""
    sizes = node.type.known if node.traits.reads_only_shape else None
    return bool(sizes) and None not in (sizes or ())
