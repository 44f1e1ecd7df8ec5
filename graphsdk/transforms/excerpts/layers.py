"""The layers of a graph, each with its backward pass and with the nodes that prepare its weights."""

from graphsdk.ir import Graph, Node
from graphsdk.transforms.excerpts.microbatches import later_microbatches, original_name
from graphsdk.transforms.excerpts.residuals import ResidualStream
from graphsdk.transforms.shard.schemes.layers import ForwardPass
from graphsdk.transforms.shard.schemes.phases import Phases


class GraphLayers:
    """A graph's layers, numbered from 0 in the order in which they run. Only the first micro-batch is looked at.

    Attributes:
        count: The number of layers.
        has_microbatches: Whether the graph repeats them for further micro-batches.
        is_stage: Whether the graph is a stage of a pipeline, so that other layers lie elsewhere.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._phases = phases = Phases(graph)
        phases.activations |= _from_receives(graph)
        self._later = later_microbatches(graph, phases.activations)
        phases.activations -= self._later
        self._forward = self._transformer_layers() or self._layers_between_gaps()
        self.count = len(self._forward)
        self.has_microbatches = bool(self._later)
        self.is_stage = any(node.direction for nodes in self._forward for node in nodes)

    def _transformer_layers(self) -> list[list[Node]]:
        phases = self._phases
        computed = (phases.activations | phases.from_feeds) - self._later
        nodes = [node for node in self._graph.nodes if node in computed and phases.is_forward(node)]
        return ResidualStream(nodes).layers()

    def _layers_between_gaps(self) -> list[list[Node]]:
        """Return the layers of any other model, as `shard` finds them, without an embedding that stands alone."""
        blocks = ForwardPass(self._graph, self._phases).layers()
        return [block for block in blocks if any(map(self._multiplies, block))]

    def _multiplies(self, node: Node) -> bool:
        return self._phases.applies_weight(node) and not node.traits.lookup

    def nodes_of(self, number: int) -> list[Node]:
        """Return a layer's nodes in the graph's order. The optimiser's are not among them."""
        members = self._with_helpers(set(self._forward[number]))
        members = self._with_helpers(members | self._backward_of(members))
        return [node for node in self._graph.nodes if node in members]

    def _with_helpers(self, members: set[Node]) -> set[Node]:
        """Return these nodes and those that work for them alone, such as the weights and their gathers."""
        phases = self._phases
        members = set(members)
        for node in reversed(self._graph.nodes):
            is_computed_elsewhere = node in phases.activations and node.direction != "receive"
            if node.is_input or is_computed_elsewhere or node in self._later:
                continue
            readers = {reader for value in node.outputs for reader in self._graph.users[value]} - self._later
            if phases.is_forward(node):  # It belongs to the layer that reads it in the forward pass.
                readers -= phases.backward
            readers -= phases.update
            if readers and readers <= members:
                members.add(node)
        return members

    def _backward_of(self, forward: set[Node]) -> set[Node]:
        own_names = set(map(original_name, forward))
        all_names = set(map(original_name, self._graph.nodes))
        read = {value.node for node in forward for value in node.operands}
        found: set[Node] = set()
        for node in self._graph.nodes:
            origin = node.provenance.gradient_of
            if origin is None or node in self._later:
                continue
            if origin in own_names or (origin not in all_names and self._continues(node, read, found)):
                found.add(node)
        return found

    def _continues(self, node: Node, read: set[Node], backward: set[Node]) -> bool:
        """Place a gradient whose forward node is unknown: `shard` has replaced that, or torch made the gradient.

        It belongs to the layer if it reads what the layer's forward pass has `read`, or else a gradient of the layer.
        """
        sources = [value.node for value in node.operands]
        saved = [source for source in sources if self._phases.is_forward(source) and self._is_data(source)]
        return not read.isdisjoint(saved) if saved else not backward.isdisjoint(sources)

    def _is_data(self, node: Node) -> bool:
        return node.is_variable or node in self._phases.activations


def _from_receives(graph: Graph) -> set[Node]:
    """Return the activations that follow from another stage's, which `Phases` does not know of."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_shape = bool(node.types) and node.type.known is not None
        if not is_shape and (node.direction == "receive" or any(value.node in found for value in node.operands)):
            found.add(node)
    return found
