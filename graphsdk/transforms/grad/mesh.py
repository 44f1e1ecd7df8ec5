"""Which values the ranks share, as far as a gradient is concerned.

A value that is equal along an axis of the mesh is one value of the single-device program, and each rank gets its
whole gradient. Where it meets values that may differ, each rank sees only a part of that gradient, and the parts
are all-reduced. To take an equal value for differing is harmless, so only three kinds count as equal:

- what a collective makes equal, and inputs and variables that are declared replicated;
- the floats that reach y without such a collective between, since y itself is shared, which the run checks;
- what is computed from those alone. Constants are not among them: ranks may each have a graph of their own.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence

from graphsdk import ops
from graphsdk.analysis.communication import communicates
from graphsdk.analysis.variance import SAME_ON_EVERY_MEMBER
from graphsdk.builder import TensorHolder, draft_of
from graphsdk.errors import GraphError
from graphsdk.ir import Node, PortKind, Value, dtypes
from graphsdk.ir.node import WORLD_GROUP, RankSets

Axes = frozenset[str]
NONE: Axes = frozenset()


class Mesh:
    """The groups in use, each as a set of axes that cross like those of a grid."""

    def __init__(self, used: Iterable[str], declared: Mapping[str, RankSets]) -> None:
        names = list(dict.fromkeys(used))
        self.axes_of: dict[str, Axes] = {name: frozenset({name}) for name in names}
        if len(names) > 1:
            world = (tuple(range(1 + max((max(own) for sets in declared.values() for own in sets), default=0))),)
            groups = {**declared, WORLD_GROUP: world}
            if unknown := [name for name in names if name not in groups]:
                raise GraphError(f"the group {unknown[0]!r} is not declared; use create_group")
            axes: list[str] = []
            for name in sorted(groups, key=lambda name: (name == WORLD_GROUP, len(groups[name][0]), name not in names)):
                if all(_cross(groups[name], groups[other]) for other in axes):
                    axes.append(name)
            for name in names:
                self.axes_of[name] = frozenset(axis for axis in axes if _lies_in(groups[axis], groups[name]))
                if math.prod(len(groups[axis][0]) for axis in self.axes_of[name]) != len(groups[name][0]):
                    raise GraphError(
                        f"gradients need groups that form a grid, as TP x DP does, but {name!r} and "
                        f"{', '.join(repr(other) for other in names if other != name)} do not; "
                        "declare a group for each axis of the grid"
                    )
        self.axes = NONE.union(*self.axes_of.values())

    def of(self, groups: Iterable[str]) -> Axes:
        return self.axes & NONE.union(*(self.axes_of.get(group, NONE) for group in groups))

    def without(self, axes: Axes) -> "Mesh":
        smaller = copy.copy(self)
        smaller.axes = self.axes - axes
        return smaller

    def groups(self, axes: Axes) -> list[str]:
        """As few groups as span these axes."""
        return [name for name, own in self.axes_of.items() if own == axes][:1] or sorted(axes)

    def sum(self, x: TensorHolder, axes: Axes) -> TensorHolder:
        for group in self.groups(axes):
            x = ops.HcomAllReduce(x, "sum", group)
        return x

    def share(self, x: TensorHolder, axes: Axes) -> TensorHolder:
        """Of a value that is equal along these axes, the part that makes it count once in a sum."""
        for group in self.groups(axes):
            x = x / draft_of(x).add(ops.HcomRankSize, (), {"group": group})[0]
        return x


def _cross(a: RankSets, b: RankSets) -> bool:
    return all(len(set(left) & set(right)) <= 1 for left in a for right in b)


def _lies_in(inner: RankSets, outer: RankSets) -> bool:
    return all(set(own) <= set(other) or not set(own) & set(other) for own in inner for other in outer)


def collective_groups(node: Node) -> list[str]:
    inner = [other for graph in node.subgraphs.values() for other in graph.walk()]
    return [n.attrs["group"] for n in (node, *inner) if n.traits.collective and not n.direction]


class Sharing:
    """Along which axes each value is equal, and each node does equal work."""

    def __init__(self, mesh: Mesh, nodes: Sequence[Node], y: Value | None, summed: Axes) -> None:
        self.mesh = mesh
        self.of_value: dict[Value, Axes] = {}
        self.of_node: dict[Node, Axes] = {}
        self.assumed = NONE  # the axes along which nothing proves y equal
        if not mesh.axes:
            return
        needed: dict[Node, Axes] = {} if y is None else {y.node: mesh.axes - summed}
        for node in reversed(nodes):
            need, own = needed.get(node, NONE), mesh.of(collective_groups(node))
            if need & own and node.op.name not in SAME_ON_EVERY_MEMBER and not node.subgraphs:
                raise GraphError(
                    f"y differs between the ranks of {node.attrs['group']!r}, because of {node.label}. Join the ranks' "
                    f"values with HcomAllReduce first, or pass sum_over={node.attrs['group']!r} for the gradient of "
                    "their sum"
                )
            # That a shape, an index or a comparison is equal says nothing of the values behind it.
            for value in node.operands if node.traits.passes_gradient else ():
                if value.type.dtype in dtypes.FLOATS:
                    needed[value.node] = needed.get(value.node, NONE) | (need - own)
        for node in nodes:
            need, own = needed.get(node, NONE), mesh.of(collective_groups(node))
            proven = self._from_inputs(node) - own
            self.of_node[node] = proven | (need - own)
            gained = own if node.op.name in SAME_ON_EVERY_MEMBER else need & own
            self.assumed |= need - proven - (own if not node.subgraphs else NONE)
            self.of_value.update(dict.fromkeys(node.outputs, self.of_node[node] | gained))

    def _from_inputs(self, node: Node) -> Axes:
        if node.is_input or node.is_variable:
            return self.mesh.axes if node.attrs["replicated"] else self.mesh.of(node.attrs["replicated_in"] or ())
        if not node.inputs or node.direction == "send":
            return self.mesh.axes if communicates(node) and not node.direction else NONE
        ports = zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True)
        values = [v for port, v in ports if v and (port.kind is not PortKind.STATIC or node.op.rules.slicing)]
        return self.mesh.axes.intersection(*(self.of_value[value] for value in values))
