"""What is known so far of the values along one axis. The rules for nodes and the search for mistakes both read it."""

import copy
from collections.abc import Hashable, Sequence

from graphsdk.analysis.labels import NodeLabel, labels_of, shape
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.axes import Axis
from graphsdk.analysis.layouts.solver import Layouts, Solver
from graphsdk.analysis.linearity import divides_by, is_zeros, linear_inputs
from graphsdk.ir import Node, PortKind, TensorType, Value
from graphsdk.ir.graph import Graph
from graphsdk.ir.layout import PARTIAL_SUM, REPLICATED, UNKNOWN, split

ONLY_REPLICATED: Layouts = frozenset({REPLICATED})
ONLY_PARTIAL: Layouts = frozenset({PARTIAL_SUM})
ONLY_UNKNOWN: Layouts = frozenset({UNKNOWN})
_MAX_STEPS_TO_A_DIVISION = 8


def any_split(joint: JointValue) -> Layouts:
    return frozenset(map(split, range(len(joint.shape))))


def any_layout(joint: JointValue) -> Layouts:
    return any_split(joint) | {REPLICATED, PARTIAL_SUM, UNKNOWN}


class Facts(Solver):
    """The solver's results, and what else the rules need to know.

    Attributes:
        axis: The ranks.
        graph_numbers: For each of those ranks, which of the distinct graphs it runs.
        from_weights: The values that depend on no input of the graph.
        differing: The integers that certainly differ between the ranks, such as a seed plus the rank.
        assumed: The values of which nothing showed that they are split or partial until a reader needed them to be.
        exchanges_directly: Whether ranks of the axis send to each other, as in a ring. They may then build a
            collective by hand, out of steps that would otherwise be mistakes.
    """

    def __init__(self, axis: Axis, graphs: Sequence[Graph]) -> None:
        """`graphs` has the graph of each rank of the axis."""
        super().__init__()
        self.axis = axis
        numbers: dict[Graph, int] = {}
        self.graph_numbers = [numbers.setdefault(graph, len(numbers)) for graph in graphs]
        self.graphs = list(numbers)
        self.from_weights: set[JointValue] = set()
        self.differing: set[JointValue] = set()
        self.assumed: set[JointValue] = set()
        self.exchanges_directly = any(
            self.comes_from_axis(node, axis.ranks[self.graph_numbers.index(number)])
            for graph, number in numbers.items()
            for node in graph.nodes
            if node.direction == "receive"
        )
        self._labels: dict[Hashable, list[NodeLabel]] = {}

    def comes_from_axis(self, receive: Node, rank: int) -> bool:
        """Return whether what a rank receives is sent by another rank of the axis."""
        members = self.axis.members(receive.attrs["group"], rank)
        return receive.attrs["src_rank"] < len(members) and members[receive.attrs["src_rank"]] in self.axis.ranks

    def is_unknown(self, joint: JointValue) -> bool:
        return self.possible[joint] == ONLY_UNKNOWN

    def is_open(self, joint: JointValue) -> bool:
        """Return whether nothing shows that a value is split or partial."""
        return REPLICATED in self.possible[joint] or UNKNOWN in self.possible[joint]

    def is_differing_weight(self, joint: JointValue) -> bool:
        return joint in self.from_weights and REPLICATED not in self.possible[joint]

    def joins_axis(self, joint: JointValue) -> bool:
        """Return whether a value is the result of a collective among all the ranks of the axis."""
        node = joint.node
        is_collective = joint.pairing is Pairing.ALIKE and node.traits.collective is not None and not node.direction
        return is_collective and self.axis.is_within(node.attrs["group"])

    def may_be_added_by_all(self, term: JointValue) -> bool:
        """Return whether every rank may add this value to its partial sum without being one itself.

        That is so for zeros, for a weight that differs by rank, and for what was divided by the number of ranks.
        """
        return self.is_differing_weight(term) or is_zeros(term.value) or self.is_divided(term.value)

    def is_divided(self, value: Value) -> bool:
        """Return whether a value was divided by the number of ranks, with only linear steps since."""
        for _ in range(_MAX_STEPS_TO_A_DIVISION):
            if divides_by(value.node, len(self.axis.ranks)):
                return True
            sets = linear_inputs(value)
            is_square = len(set(value.node.operands)) < len(value.node.operands)
            if not sets or is_square:
                return False
            value = value.node.inputs[sets[0][0]] or value
        return False

    def labels(self, node: Node) -> list[NodeLabel]:
        """Return the labels of a rank's node, including those of dimensions that the split has left with size 1."""
        key = (node.op, node.types, *[value and value.type for value in node.inputs], *node.attrs.values())
        if key not in self._labels:
            self._labels[key] = _local_labels(node) + _labels_of_one_group(node)
        return self._labels[key]

    def output_dim(self, joint: JointValue, index: int, dim: int) -> int | None:
        """Return the dimension of a value that a dimension of one of its inputs runs into, if there is one."""
        for label in self.labels(joint.node):
            if label.inputs.get(index) == dim and joint.value.index in label.outputs:
                return label.outputs[joint.value.index]
        return None

    def unlabelled_dims(self, node: Node, index: int) -> list[int]:
        """Return the dimensions of an input along which the node cannot be split."""
        labelled = {label.inputs.get(index) for label in self.labels(node)}
        return [dim for dim in range(len(shape(node.inputs[index]))) if dim not in labelled]


def _local_labels(node: Node) -> list[NodeLabel]:
    """A rule takes an input of size 1 to be broadcast. So it is asked once more, with each such size doubled."""
    labels = labels_of(node)
    if not any(1 in shape(value) for value in (*node.operands, *node.outputs)):
        return labels

    def sizes(label: NodeLabel) -> set[int | str]:
        in_inputs = {shape(node.inputs[index])[dim] for index, dim in label.inputs.items()}
        return in_inputs | {shape(node.outputs[index])[dim] for index, dim in label.outputs.items()}

    widened = copy.copy(node)
    ports = node.op.port_of_each(len(node.inputs))
    inputs = tuple(
        value if value is None or port.kind is PortKind.STATIC else value._replace(type=_widened(value.type))
        for port, value in zip(ports, node.inputs, strict=True)
    )
    widened.connect(inputs)
    widened.types = tuple(map(_widened, node.types))
    # Labels that follow another one refer to it by its position, so none is removed. An empty label allows nothing.
    kept = [
        label if label.inputs or sizes(label) != {1} else label._replace(declared=label.declared._replace(outputs={}))
        for label in labels
    ]
    added: dict[int, int] = {}  # the new position of each label that is taken from the widened node
    for number, label in enumerate(labels_of(widened)):
        is_of_one_unit = label.units == 1 or sizes(label) == {1}
        if label.follows in added or (label.follows is None and is_of_one_unit):
            added[number] = len(kept)
            follows = None if label.follows is None else added[label.follows]
            kept.append(label._replace(declared=label.declared._replace(follows=follows)))
    return kept


def _labels_of_one_group(node: Node) -> list[NodeLabel]:
    """Return the label by which a grouped convolution is split, for a node that may be one group of it."""
    name = node.traits.group_attribute
    if name is None or node.attrs[name] != 1:
        return []
    grouped = copy.copy(node)
    grouped.attrs = {**node.attrs, name: 2}
    return [label for label in labels_of(grouped) if name in label.declared.counts]


def _widened(type: TensorType) -> TensorType:
    return type.with_shape(type.shape and tuple(2 if size == 1 else size for size in type.shape))
