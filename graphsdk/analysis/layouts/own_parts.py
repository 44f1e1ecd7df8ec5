"""Nodes with which each rank takes its own part of a value, by bounds that are constants or come from HcomRankId."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphsdk.analysis.labels import shape
from graphsdk.analysis.layouts import intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.linearity import is_division
from graphsdk.errors import GraphError
from graphsdk.ir import Node, TensorType, Value, dims


class OwnPart(NamedTuple):
    operand: int  # the position of the input that is cut
    dim: int
    is_ordered: bool  # The ranks' parts follow each other, and leave nothing out.
    drops_dim: bool


class RankNumbers:
    """Works out, for each rank, the integers that the graphs compute from HcomRankId.

    That tells `rank / 2`, which the two ranks of a pair share, from the rank itself.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._places: dict[str, list[TensorType]] = {}  # by group: what HcomRankId gives on each rank
        self._types: dict[JointValue, list[TensorType]] = {}
        self._nodes: dict[Hashable, Node] = {}  # Each layer of a model computes the same numbers.

    def are_equal(self, joint: JointValue) -> bool | None:
        """Return whether an integer is the same on all ranks, or None if its elements are not known."""
        collective = joint.node.traits.collective
        if collective is not None and collective.tells == "rank" and joint.pairing is Pairing.ALIKE:
            group, axis = joint.node.attrs["group"], self._facts.axis
            if group not in self._places:
                places = [axis.members(group, rank).index(rank) for rank in axis.ranks]
                self._places[group] = [joint.value.type.with_known((place,)) for place in places]
            self._types[joint] = self._places[group]
        elif not joint.is_float and self._depends_on_rank(joint):
            types = [value.type for value in self.values_by_rank(joint)]
            if types and all(type.known is not None for type in types):
                self._types[joint] = types
        types = self._types.get(joint) or [value.type for value in joint.values]
        if any(type.known is None or None in type.known for type in types):
            return None
        return len(set(types)) == 1

    def _depends_on_rank(self, joint: JointValue) -> bool:
        return joint.pairing is Pairing.ALIKE and any(operand in self._types for operand in joint.inputs)

    def values_by_rank(self, joint: JointValue) -> list[Value]:
        """Return each rank's value, from a node with that rank's numbers. It is empty if a node is invalid."""
        values = [joint.values[number] for number in self._facts.graph_numbers]
        if not self._depends_on_rank(joint):
            return values
        try:
            return [self._with_numbers(joint, value, place) for place, value in enumerate(values)]
        except GraphError:
            return []

    def _with_numbers(self, joint: JointValue, value: Value, place: int) -> Value:
        node = value.node
        inputs = [
            own._replace(type=self._types[operand][place]) if own and operand and operand in self._types else own
            for own, operand in zip(node.inputs, joint.inputs, strict=True)
        ]
        key = (node.op, *node.attrs.values(), *[own and own.type for own in inputs])
        if key not in self._nodes:
            self._nodes[key] = Node(node.op, node.name, tuple(inputs), node.attrs)
        return self._nodes[key].outputs[value.index]


def keeps_difference(joint: JointValue, facts: Facts) -> bool:
    """A seed that differs by rank still does after it is scaled or added to, and so do the masks drawn from it."""
    if joint.pairing is not Pairing.ALIKE or joint in facts.equal:
        return False
    differing = [own for own in joint.operands().values() if own in facts.differing]
    if joint.node.traits.random:
        return bool(differing) or any(value.node.attrs != joint.node.attrs for value in joint.values)
    is_one_to_one = len(differing) == 1 and intent.is_linear_in(joint, differing[0])
    return is_one_to_one and not is_division(joint.node)  # An integer division maps several ranks to one seed.


def own_part(joint: JointValue, facts: Facts, numbers: RankNumbers) -> OwnPart | None:
    """Describe a node whose bounds differ by rank, if it cuts one dimension into parts that do not overlap."""
    node = joint.node
    if node.op.rules.slicing is None and not node.traits.lookup:
        return None
    (index,) = node.input_indexes("x")
    operand = joint.inputs[index]
    values = numbers.values_by_rank(joint)
    if operand is None or not operand.has_one_shape or not values:
        return None
    drops_dim = len(shape(values[0])) < len(operand.shape)
    picks = [_picked(value) for value in values]
    known_picks = [pick for pick in picks if pick is not None]
    if len(known_picks) < len(picks):
        # The size is a name. Which outputs of a Split the ranks take then tells the same as their bounds would.
        cut_dims = facts.unlabelled_dims(node, index)
        outputs = [value.index for value in values]
        if len(set(outputs)) == 1 or len(cut_dims) != 1:
            return None
        return OwnPart(index, cut_dims[0], outputs == list(range(len(node.types))), drops_dim)

    cut_dims = list({dim for dim, _ in known_picks})
    parts = list(dict.fromkeys(positions for _, positions in known_picks))
    positions = [position for part in parts for position in part]
    if len(cut_dims) != 1 or len(parts) == 1 or len(set(positions)) < len(positions):
        return None
    return OwnPart(index, cut_dims[0], positions == list(range(int(operand.shape[cut_dims[0]]))), drops_dim)


def _picked(value: Value) -> tuple[int, Sequence[int]] | None:
    """Return the one dimension that a node cuts to give this value, and the positions that it takes."""
    node = value.node
    whole = node.input("x")
    if any(other.type.ints is None for other in node.operands if other != whole) or not shape(whole):
        return None
    rule = node.op.rules.slicing
    if rule is None:
        dim = node.static_ints("axis")[0] % len(shape(whole))
        return (dim, node.static_ints("indices")) if dims.is_static(shape(whole)[dim]) else None
    slicing = rule(node.op.by_port([own and own.type for own in node.inputs]), node.attrs, y=node.type, node=node)
    return slicing and (slicing[0], slicing[1][value.index])
