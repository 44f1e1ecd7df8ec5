"""The analysis that says, for each value, among which ranks it is equal. The checker and `grad` both use it.

It never calls a value equal that can differ, as long as the users' `replicated=` is true. It may miss an equality.

- An input or a variable is equal within the groups that its `replicated=` names.
- An ordinary node's outputs are equal wherever all its inputs are.
- A collective's outputs are equal between two sets of ranks that bring equal inputs. If the operator gives every
  member the same result, they are equal within each set too. What a rank receives from one peer is its own.
- A product that gathers x1 counts as an all-gather and an ordinary node.
- An output of an If is equal wherever the condition and that output of both branches are.

Its two users know different things, which the two parameters of `Variance` express. The checker sees the graphs of all
ranks (see value_numbers.py). `grad` sees one builder, and knows that the loss is shared (see grad/sharing.py).
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from graphsdk.ir import Node, PortKind, Value
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.control import branches

# A statement of which ranks hold equal values: a partition of the world, or a set of mesh axes.
Equality = TypeVar("Equality")


class Lattice(Protocol[Equality]):
    """A way to write down which ranks hold equal values, and to combine such statements."""

    @property
    def everywhere(self) -> Equality:
        """All ranks hold the same value."""

    @property
    def nowhere(self) -> Equality:
        """Each rank may hold another value."""

    def within(self, groups: Iterable[str]) -> Equality:
        """Return that ranks are equal if these groups connect them, directly or through other ranks."""

    def meet(self, first: Equality, second: Equality) -> Equality:
        """Return that ranks are equal if both statements say so."""

    def join(self, first: Equality, second: Equality) -> Equality:
        """Return what follows if both statements are true of one value."""

    def across(self, inputs: Equality, group: str) -> Equality:
        """Return what any collective keeps of its inputs' equality, between the sets of ranks of its group."""


def declared_groups(node: Node) -> tuple[str, ...]:
    """Return the groups within which an input or a variable is declared to be equal."""
    if node.attrs["replicated"]:
        return (WORLD_GROUP,)
    return tuple(node.attrs["replicated_in"] or ())


class Variance(Generic[Equality]):
    """Applies the rules above to nodes, which must be visited in the order of their graph.

    Attributes:
        equal_among: The result for each value so far, those inside branches too. A caller that knows more about a
            value may replace its entry, and the nodes that are visited later build on that.
    """

    def __init__(self, lattice: Lattice[Equality], *, constants_are_equal: bool) -> None:
        """Start with no node visited.

        Args:
            lattice: How the results are written down.
            constants_are_equal: True if the caller itself compares the ranks' graphs, so that whatever is known
                before the run counts as equal here. False if other ranks may have been built with other constants.
        """
        self.equal_among: dict[Value, Equality] = {}
        self._lattice = lattice
        self._constants_are_equal = constants_are_equal

    def visit(self, node: Node) -> None:
        """Work out among which ranks each output of a node is equal."""
        results: Iterable[Equality]
        if node.is_if:
            results = self._if_rule(node)
        elif node.gathers_x1:
            results = self._gathering_product_rule(node)
        else:
            results = itertools.repeat(self._rule(node), len(node.types))
        for value, result in zip(node.outputs, results, strict=True):
            is_known = self._constants_are_equal and value.type.ints is not None
            self.equal_among[value] = self._lattice.everywhere if is_known else result

    def common(self, values: Iterable[Value]) -> Equality:
        """Return among which ranks all of these values are equal."""
        result = self._lattice.everywhere
        for value in values:
            result = self._lattice.meet(result, self.equal_among[value])
        return result

    def of_condition(self, node: Node) -> Equality:
        """Return among which ranks an If takes the same branch."""
        if self._constants_are_equal and branch_by_shape(node) is not None:
            return self._lattice.everywhere
        return self.equal_among[node.input("cond")]

    def _rule(self, node: Node) -> Equality:
        lattice = self._lattice
        collective = node.traits.collective
        if collective is not None:
            if collective.direction:
                return lattice.nowhere
            group = node.attrs["group"]
            kept = lattice.across(self.common(self._deciding_inputs(node)), group)
            return lattice.join(kept, lattice.within((group,))) if collective.same_result else kept
        if node.is_input or node.is_variable:
            return lattice.everywhere if node.attrs["replicated"] else lattice.within(declared_groups(node))
        if not node.inputs and not self._constants_are_equal:
            return lattice.nowhere
        return self.common(self._deciding_inputs(node))

    def _gathering_product_rule(self, node: Node) -> list[Equality]:
        lattice, group = self._lattice, node.attrs["group"]
        x1, *own_operands = node.operands
        gathered = lattice.join(lattice.across(self.equal_among[x1], group), lattice.within((group,)))
        return [lattice.meet(gathered, self.common(own_operands)), gathered]

    def _deciding_inputs(self, node: Node) -> Iterable[Value]:
        """Return the inputs that must be equal for the outputs to be.

        Shapes and lists of axes are constants too. If they counted as differing, no value would stay equal through a
        Reshape, so they are taken to be the same on all ranks, as attributes are. That does not hold for the bounds
        of a slice, nor for an operator that computes from such inputs alone, like Range: these pick a rank's part.
        """
        if self._constants_are_equal or node.op.rules.slicing:
            return node.operands
        ports = zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True)
        data = [value for port, value in ports if value is not None and port.kind is not PortKind.STATIC]
        return data or node.operands

    def _if_rule(self, node: Node) -> list[Equality]:
        results = [self.of_condition(node) for _ in node.types]
        for branch in branches(node).values():
            self._visit_branch(node, branch)
            outputs = [self.equal_among[value] for value in branch.outputs]
            results = list(map(self._lattice.meet, results, outputs))
        return results

    def _visit_branch(self, if_node: Node, branch: Graph) -> None:
        for parameter, argument in branch_arguments(if_node, branch):
            self.equal_among[parameter] = self.equal_among[argument]
        for node in branch.nodes:
            if not node.is_input:
                self.visit(node)


def branch_arguments(if_node: Node, branch: Graph) -> Sequence[tuple[Value, Value]]:
    """Return each input of a branch together with the value that the If passes for it."""
    arguments = if_node.input_list("input")
    return [(node.outputs[0], arguments[node.attrs["index"]]) for node in branch.inputs]


def branch_by_shape(if_node: Node) -> bool | None:
    """Return the condition of an If where its shape decides it: any tensor but a scalar is true unless it is empty."""
    type = if_node.input("cond").type
    if type.shape and type.is_static:
        return 0 not in type.sizes
    return None
