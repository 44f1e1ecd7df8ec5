"""Pairing the values of several ranks' graphs, so that each pair can be given one layout.

Names and positions shift when one rank has an extra node, so the pairing follows the data instead. It starts from what
must correspond, which is the outputs, the collectives and the assignments, and goes back through their inputs.
"""

import enum
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir import Node, PortKind, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of

_MAX_EXTRA_STEPS = 3
# Graphs that share their values in unlike ways could have many more pairs than nodes.
_MAX_PAIRS_PER_NODE = 4


class Pairing(enum.Enum):
    ALIKE = enum.auto()  # Every graph computes the value with the same operator.
    EXTRA_STEPS = enum.auto()  # Some graphs add to a common value or pad it, as when only rank 0 adds a bias.
    UNLIKE = enum.auto()


class JointValue:
    """A value of each graph, which together stand for one value of the single-device program.

    Attributes:
        values: The value in each graph.
        value: The one with the most elements around it. Uneven parts may have a size of 1, which rules read as
            broadcasting.
        inputs: For each input of the node, the joint value, or None if it is absent from any graph.
        readers: The joint values that are computed from its elements.
        output_index: Its place among the outputs of the graphs, if it has one.
        is_sent: Whether an HcomSend reads it.
        position: The mean place of its nodes in their graphs.
    """

    def __init__(self, values: tuple[Value, ...]) -> None:
        self.values = values
        self.has_one_shape = all(value.type.shape == values[0].type.shape for value in values)
        self.value = values[0]
        self.pairing = Pairing.UNLIKE
        self.inputs: list[JointValue | None] = []
        self._operands: dict[int, JointValue] = {}
        self.readers: list[JointValue] = []
        self.output_index: int | None = None
        self.is_sent = False
        self.position = 0.0

    @property
    def node(self) -> Node:
        return self.value.node

    @property
    def name(self) -> str:
        """The name of the first graph's node, which messages use."""
        return self.values[0].node.name

    @property
    def label(self) -> str:
        return self.values[0].node.label

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.value.type.shape or ()

    @property
    def is_float(self) -> bool:
        return self.value.type.dtype in dtypes.FLOATS

    def operands(self) -> dict[int, "JointValue"]:
        """Return the inputs that hold data by their positions, which leaves out shapes and axes."""
        return self._operands

    def connect(self, pairing: Pairing, inputs: list["JointValue | None"]) -> None:
        self.pairing = pairing
        self.inputs = inputs
        self._operands = {index: own for index, own in enumerate(inputs) if own}
        if pairing is Pairing.ALIKE:
            ports = self.node.op.port_of_each(len(inputs))
            self._operands = {i: own for i, own in self._operands.items() if ports[i].kind is not PortKind.STATIC}

    def before_copies(self) -> "JointValue":
        """Return the value whose elements this one holds, looking through nodes such as Cast and Reshape."""
        joint = self
        while joint.node.traits.copies_input and 0 in joint.operands():
            joint = joint.operands()[0]
        return joint

    def has_own_settings(self) -> bool:
        """Return whether the graphs differ in the node's attributes, its known static inputs or the output taken."""
        first = self.values[0]
        if any(value.node.attrs != first.node.attrs or value.index != first.index for value in self.values[1:]):
            return True
        return any(len({value.type.known for value in own.values}) > 1 for own in self.static_inputs())

    def static_inputs(self) -> list["JointValue"]:
        operands = self.operands()
        return [own for index, own in enumerate(self.inputs) if own and index not in operands]

    def __repr__(self) -> str:
        return f"<joint {self.value.name}>"


def align(graphs: Sequence[Graph], output_count: int | None = None) -> list[JointValue]:
    """Return the joint values of distinct graphs, each after its inputs. `output_count` leaves out fetches."""
    return _Alignment(graphs, output_count).in_order()


class _Alignment:
    def __init__(self, graphs: Sequence[Graph], output_count: int | None) -> None:
        self._graphs = graphs
        self._joints: dict[Hashable, JointValue] = {}
        self._pending: list[JointValue] = []
        if len({len(graph.outputs) for graph in graphs}) == 1:
            outputs = zip(*(graph.outputs[:output_count] for graph in graphs), strict=True)
            for index, values in enumerate(outputs):
                self._joint(values).output_index = index
        for nodes in _corresponding_effects(graphs):
            if nodes[0].direction == "send":
                self._joint(tuple(node.input("x") for node in nodes)).is_sent = True
            for values in zip(*(node.outputs for node in nodes), strict=False):
                self._joint(values)
        limit = _MAX_PAIRS_PER_NODE * max(len(graph.nodes) for graph in graphs)
        while self._pending and len(self._joints) <= limit:
            self._connect(self._pending.pop())

    def in_order(self) -> list[JointValue]:
        positions = {node: index for graph in self._graphs for index, node in enumerate(graph.nodes)}
        for joint in self._joints.values():
            joint.position = sum(positions[own.node] for own in joint.values) / len(joint.values)
        ordered = sorted(self._joints.values(), key=lambda joint: joint.position)
        for joint in ordered:
            if not joint.node.traits.reads_only_shape:
                for operand in dict.fromkeys(joint.operands().values()):
                    operand.readers.append(joint)
        return ordered

    def _joint(self, values: tuple[Value, ...]) -> JointValue:
        key = tuple([(value.node, value.index) for value in values])
        if key not in self._joints:
            self._joints[key] = JointValue(values)
            self._pending.append(self._joints[key])
        return self._joints[key]

    def _connect(self, joint: JointValue) -> None:
        nodes = [value.node for value in joint.values]
        are_alike = all(_are_alike(node, nodes[0]) for node in nodes[1:])
        # In a chain of sums, an extra term does not show in the operator, only in what lies behind it.
        if not are_alike or (nodes[0].traits.addends and nodes[0].traits.elementwise):
            common = _before_extra_steps(joint.values)
            if common is not None:
                joint.connect(Pairing.EXTRA_STEPS, [self._joint(common)])
                return
        if are_alike:
            by_port = zip(*(node.inputs for node in nodes), strict=True)
            joint.connect(Pairing.ALIKE, [self._joint(values) if all(values) else None for values in by_port])
            if not joint.has_one_shape or not all(own is None or own.has_one_shape for own in joint.inputs):
                joint.value = max(joint.values, key=_elements_around)


def _corresponding_effects(graphs: Sequence[Graph]) -> Iterator[tuple[Node, ...]]:
    """Yield the collectives and assignments that all graphs have, with one node from each."""
    by_graph = []
    for graph in graphs:
        effects: dict[Hashable, list[Node]] = {}
        for node in graph.nodes:
            if node.traits.collective:
                effects.setdefault((node.op, node.attrs["group"]), []).append(node)
            elif node.is_assign:
                effects.setdefault(variable_of(node).name, []).append(node)
        by_graph.append(effects)
    for key in by_graph[0]:
        lists = [effects.get(key, []) for effects in by_graph]
        if len(set(map(len, lists))) == 1:
            yield from zip(*lists, strict=True)


def _are_alike(node: Node, other: Node) -> bool:
    if node.is_input:
        return other.is_input and node.name == other.name
    return node.op is other.op and len(node.inputs) == len(other.inputs)


def _elements_around(value: Value) -> int:
    shapes = [own.type.shape or () for own in (value, *value.node.operands)]
    return sum(math.prod(size for size in shape if isinstance(size, int) and size > 0) for shape in shapes)


def _before_extra_steps(values: Sequence[Value]) -> tuple[Value, ...] | None:
    """Return values that are computed alike, if some graphs have them as they are and the others a few steps back."""
    if len(values) == 1 or values[0].type.dtype not in dtypes.FLOATS:
        return None
    outlines = list(map(_outline, values))
    if len(set(outlines)) == 1:
        return None
    earlier_by_graph = [_earlier_values(value) for value in values]
    for outline in outlines:
        if all(outline in earlier for earlier in earlier_by_graph):
            return tuple(earlier[outline] for earlier in earlier_by_graph)
    return None


def _outline(value: Value, depth: int = 2) -> Hashable:
    """Return the operators that lead to a value, a few steps deep. Weights do not count, as a bias may be absent."""
    operands = [own for own in value.node.operands if own.node.inputs and own.type.dtype in dtypes.FLOATS]
    return value.node.op, tuple(_outline(own, depth - 1) for own in operands if depth)


def _earlier_values(value: Value) -> dict[Hashable, Value]:
    """Return the value and those that reach it through a few linear steps, by their outlines. The nearest wins."""
    found: dict[Hashable, Value] = {}
    layer = [value]
    for _ in range(_MAX_EXTRA_STEPS + 1):
        for own in layer:
            found.setdefault(_outline(own), own)
        layer = list(dict.fromkeys(earlier for own in layer for earlier in _linear_operands(own)))
    return found


def _linear_operands(value: Value) -> list[Value]:
    node = value.node
    if is_product(node):
        return []
    if node.traits.elementwise and node.traits.stops_gradient:  # ZerosLike, by which a rank gives up its term
        return list(node.operands)
    return [own for index in itertools.chain(*linear_inputs(value)) if (own := node.inputs[index])]
