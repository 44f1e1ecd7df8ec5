"""Telling the parts of a single-device graph apart: weights and activations, the two passes and the update."""

from graphsdk.analysis.labels import shape
from graphsdk.analysis.linearity import is_product
from graphsdk.ir import Graph, Node, dtypes
from graphsdk.ir.node import variable_of


class Phases:
    """The role of each node.

    Attributes:
        backward: The nodes that `grad` added.
        update: The nodes that an optimiser added, and any others that follow from a gradient.
        from_feeds: The nodes that depend on the elements of an input, and not just on its shape.
        activations: Those of them in which the feeds have met a weight. The others, such as masks, are cheap.
        assigns: The Assigns of each variable that has some.
        trained: The variables that the forward pass reads and the update assigns.
    """

    def __init__(self, graph: Graph) -> None:
        self.backward: set[Node] = set()
        self.update: set[Node] = set()
        self.from_feeds: set[Node] = set()
        self.activations: set[Node] = set()
        self.assigns: dict[Node, list[Node]] = {}
        from_variables: set[Node] = set()
        for node in graph.nodes:
            sources = {value.node for value in node.operands}
            if node.provenance.gradient_of is not None:
                self.backward.add(node)
            elif node.provenance.update_of is not None or not self._are_forward(sources):
                self.update.add(node)
            if node.is_assign:
                self.assigns.setdefault(variable_of(node), []).append(node)
            if node.types and node.type.known is not None:  # It is a shape.
                continue
            if (node.is_variable and node.type.dtype in dtypes.FLOATS) or not from_variables.isdisjoint(sources):
                from_variables.add(node)
            if node.is_input or not self.from_feeds.isdisjoint(sources):
                self.from_feeds.add(node)
                if node in from_variables or self.applies_weight(node) or not self.activations.isdisjoint(sources):
                    self.activations.add(node)
        read_in_forward = _read_by(graph, {node for node in self.activations if self.is_forward(node)})
        self.trained = [
            variable
            for variable, assigns in self.assigns.items()
            if variable in read_in_forward and self.update.issuperset(assigns)
        ]

    def is_forward(self, node: Node) -> bool:
        return node not in self.backward and node not in self.update

    def _are_forward(self, nodes: set[Node]) -> bool:
        return self.backward.isdisjoint(nodes) and self.update.isdisjoint(nodes)

    def multiplies_activations(self, node: Node) -> bool:
        """Return whether a node is a product with no weight, as the two of attention are if it is spelled out."""
        return node.traits.matmul and all(node.input(port).node in self.activations for port in ("x1", "x2"))

    def applies_weight(self, node: Node) -> bool:
        """Return whether a node is a product, or the lookup in an embedding table."""
        if not node.traits.lookup:
            return is_product(node)
        table = node.input("x")
        return table.node not in self.from_feeds and len(shape(table)) == 2 and node.type.dtype in dtypes.FLOATS


def _read_by(graph: Graph, readers: set[Node]) -> set[Node]:
    """Return these nodes and all that they depend on."""
    found = set(readers)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(value.node for value in node.operands)
    return found
