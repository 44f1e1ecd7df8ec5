"""Which values the ranks share, as far as a gradient is concerned.

A value that is equal along an axis of the mesh is one value of the single-device program, and each rank gets its
whole gradient. Where it meets values that may differ, each rank sees only a part of that gradient, and the parts
are all-reduced. It is harmless to treat an equal value as differing, but the reverse gives a wrong gradient.

The rules are those of analysis/variance.py, with three differences:

- Constants count as differing, because each rank may have a graph of its own and `grad` sees only one.
- The loss is the same on all ranks, which the run checks. So the floats that reach it with no collective in between
  count as equal too.
- All outputs of an If count alike, because one backward If gives the gradients of all its inputs.
"""

from collections.abc import Mapping, Sequence

from graphsdk.analysis.variance import Variance
from graphsdk.errors import GraphError
from graphsdk.ir import Node, Value, dtypes
from graphsdk.transforms.grad.mesh import NO_AXES, Axes, Mesh


def collective_groups(node: Node) -> list[str]:
    """Return the group of a collective, or those of the collectives in an If. Sends and receives are left out."""
    nodes = [node, *(inner for branch in node.subgraphs.values() for inner in branch.walk())]
    return [own.attrs["group"] for own in nodes if own.traits.collective and not own.direction]


class Sharing:
    """The axes along which each value is equal, and along which each node does the same work.

    Attributes:
        of_value: The axes for each value. On a mesh with no axes it is empty.
        of_node: The axes for each node. A collective does not do the same work along the axes of its own group.
        assumed: The axes along which nothing proves that the loss is equal, so that the run must check it.
    """

    def __init__(self, mesh: Mesh, nodes: Sequence[Node], loss: Value | None = None, summed: Axes = NO_AXES) -> None:
        """Analyse some nodes. Along the `summed` axes, each rank has a loss of its own."""
        variance = Variance(mesh, constants_are_equal=False)
        self.mesh = mesh
        self.of_value = variance.equal_among
        self.of_node: dict[Node, Axes] = {}
        self.assumed = NO_AXES
        if not mesh.axes:
            return
        implied_by_loss = {} if loss is None else _implied_by_loss(mesh, nodes, loss, mesh.axes - summed)
        for node in nodes:
            variance.visit(node)
            if node.gathers_x1:
                self._add_implied_to_each(node, implied_by_loss)
            else:
                self._add_implied(node, variance, _implied_for(node, implied_by_loss))

    def _add_implied_to_each(self, node: Node, implied: Mapping[Value, Axes]) -> None:
        """Do as `_add_implied` does for a product that gathers x1, whose outputs are equal along different axes."""
        product, gathered = node.outputs
        for value, axes in ((product, implied.get(product, NO_AXES)), (gathered, _implied_for(node, implied))):
            self.assumed |= axes - self.of_value[value]
            self.of_value[value] |= axes

    def _add_implied(self, node: Node, variance: Variance[Axes], implied: Axes) -> None:
        """Combine what the analysis has proven of a node with what the shared loss implies."""
        outputs = node.outputs
        if not outputs:
            return
        group_axes = self.mesh.within(collective_groups(node))
        proven = variance.common(outputs)
        if node.is_if:
            proven &= variance.common(node.operands) - group_axes
        self.assumed |= implied - proven
        self.of_value.update(dict.fromkeys(outputs, proven | implied))
        self.of_node[node] = (proven | implied) - group_axes


def _implied_for(node: Node, implied: Mapping[Value, Axes]) -> Axes:
    return NO_AXES.union(*(implied.get(value, NO_AXES) for value in node.outputs))


def _implied_by_loss(mesh: Mesh, nodes: Sequence[Node], loss: Value, loss_axes: Axes) -> dict[Value, Axes]:
    """Return the axes along which each value must be equal, for the loss to be equal along `loss_axes`."""
    implied = {loss: loss_axes}
    for node in reversed(nodes):
        axes = _implied_for(node, implied)
        group_axes = mesh.within(collective_groups(node))
        collective = node.traits.collective
        if collective is not None and not (collective.same_result or collective.gathers_x1) and axes & group_axes:
            group = node.attrs["group"]
            raise GraphError(
                f"y differs between the ranks of {group!r}, because of {node.label}. Join the ranks' values with "
                f"HcomAllReduce first, or pass sum_over={group!r} for the gradient of their sum"
            )
        operand_axes = [axes - group_axes] * len(node.operands)
        if node.gathers_x1:  # Its other operands reach the product with no collective in between.
            operand_axes[1:] = [implied.get(node.outputs[0], NO_AXES)] * (len(node.operands) - 1)
        # That a shape, an index or a comparison is equal says nothing of the values that it was computed from.
        if node.traits.passes_gradient:
            for value, own_axes in zip(node.operands, operand_axes, strict=True):
                if value.type.dtype in dtypes.FLOATS:
                    implied[value] = implied.get(value, NO_AXES) | own_axes
    return implied
