"""What is equal across ranks, for a user of the analysis that sees the graphs of all ranks.

`Variance` reads one graph as if every rank ran it. To relate different graphs, their values are numbered, so that the
same computation from the same sources gets the same number in each. Two ranks hold equal values if the numbers are the
same and `Variance` says that the value is equal among them.
"""

import collections
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.partitions import RankPartition, RankPartitions
from graphsdk.analysis.variance import Variance, branch_arguments, branch_by_shape
from graphsdk.ir import Node, Value, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import RankSets


class Condition(NamedTuple):
    """The condition of an If."""

    if_node: Node
    number: int
    equal_among: RankPartition


class CollectiveCall(NamedTuple):
    """A communicating node, with the conditions of the Ifs around it. The outermost comes first."""

    node: Node
    conditions: tuple[Condition, ...]


class WorldVariance:
    """The analysis of all the graphs of a world."""

    def __init__(self, graphs: Sequence[Graph], declared_by_rank: Sequence[Mapping[str, RankSets]]) -> None:
        """Analyse the graph of each rank, given the groups that it and its branches declare."""
        distinct = dict.fromkeys(graphs)
        has_one_graph = len(distinct) == 1
        self.partitions = RankPartitions(declared_by_rank, has_one_graph=has_one_graph)
        table: dict[Hashable, int] = {}
        by_graph = {
            graph: NumberedVariance(graph, self.partitions, table, is_only_graph=has_one_graph) for graph in distinct
        }
        self.by_rank = [by_graph[graph] for graph in graphs]


class NumberedVariance(Variance[RankPartition]):
    """The analysis of one graph of a world, with a number for each value.

    Attributes:
        number_of: Each value's number.
        numbers: The numbers of all that the graph computes.
        earlier_all_reduce: For each value, an all-reduce from whose result it is computed, or None.
        calls: The communicating nodes, in the order of the events in the graph's trace.
        users: `Graph.users` of the graph and of its branches.
    """

    def __init__(
        self, graph: Graph, partitions: RankPartitions, table: dict[Hashable, int], *, is_only_graph: bool
    ) -> None:
        """Analyse a graph. All graphs share the `table` of numbers."""
        super().__init__(partitions, constants_are_equal=True)
        self.number_of: dict[Value, int] = {}
        self.earlier_all_reduce: dict[Value, Node | None] = {}
        self.calls: list[CollectiveCall] = []
        self.users = dict(graph.users)
        self._table = table
        self._is_only_graph = is_only_graph
        self._conditions: tuple[Condition, ...] = ()
        self._same_result_counts: collections.Counter[str] = collections.Counter()  # by group
        self.numbers: set[int] = set()
        for node in graph.nodes:
            self.visit(node)

    def visit(self, node: Node) -> None:
        if node.traits.collective is not None:
            self.calls.append(CollectiveCall(node, self._conditions))
        if node.gathers_x1:
            self._number_gathering_product(node)
        else:
            self._number_outputs(node)
        super().visit(node)

    def _number_gathering_product(self, node: Node) -> None:
        product, gathered = node.outputs
        self._record(gathered, self._collective_key(node, has_same_result=True), sources=())
        _, *own_operands = node.operands
        self._record(product, self._computation_key(node), sources=[gathered, *own_operands])

    def _number_outputs(self, node: Node) -> None:
        collective = node.traits.collective
        sources: Collection[Value]
        if collective is not None:
            key = self._collective_key(node, collective.same_result)
            sources = ()
        elif node.is_if:  # This numbers the condition. `_visit_branch` adds the outputs of each branch.
            taken = branch_by_shape(node)
            key = (node.op, taken)
            sources = [node.input("cond")] if taken is None else ()
        else:
            key = self._computation_key(node)
            sources = node.operands
        for value in node.outputs:
            self._record(value, key, sources)
            if collective is not None and collective.all_reduces:
                self.earlier_all_reduce[value] = node

    def _visit_branch(self, if_node: Node, branch: Graph) -> None:
        for parameter, argument in branch_arguments(if_node, branch):
            self.number_of[parameter] = self.number_of[argument]
            self.earlier_all_reduce[parameter] = self.earlier_all_reduce[argument]
        outer_conditions = self._conditions
        self._conditions = (*outer_conditions, self._condition(if_node))
        super()._visit_branch(if_node, branch)
        self._conditions = outer_conditions
        for value, branch_output in zip(if_node.outputs, branch.outputs, strict=True):
            self._record(value, "branch", sources=[value, branch_output])
        self.users.update(branch.users)

    def _condition(self, if_node: Node) -> Condition:
        taken = branch_by_shape(if_node)
        number = self.number_of[if_node.input("cond")] if taken is None else self._number(("by shape", taken))
        return Condition(if_node, number, self.of_condition(if_node))

    def _collective_key(self, node: Node, has_same_result: bool) -> Hashable:
        """Identify a collective by its place in the group's order, as the members' inputs have different numbers."""
        group = node.attrs["group"]
        if not has_same_result:
            return node  # No other graph has this result.
        self._same_result_counts[group] += 1
        return (node.op, group, self._same_result_counts[group])

    def _computation_key(self, node: Node) -> Hashable:
        if self._is_only_graph:
            return node  # There is nothing to compare it with, and comparing weights may mean reading them.
        if node.is_input or node.is_variable:
            return (node.op, node.name)
        absent_inputs = tuple([value is None for value in node.inputs])
        attributes = [own.fingerprint if isinstance(own, Weight) else own for own in node.attrs.values()]
        return (node.op, node.placement, absent_inputs, *attributes)

    def _record(self, value: Value, key: Hashable, sources: Collection[Value]) -> None:
        """Number a value that the computation `key` makes from `sources`, and pass on their earlier all-reduce."""
        if value.type.ints is not None:
            self.number_of[value] = self._number(value.type)
            self.earlier_all_reduce[value] = None
            return
        self.number_of[value] = self._number((key, value.index, *[self.number_of[source] for source in sources]))
        all_reduce = None
        for source in sources:
            all_reduce = all_reduce or self.earlier_all_reduce[source]
        self.earlier_all_reduce[value] = all_reduce

    def _number(self, key: Hashable) -> int:
        number = self._table.setdefault(key, len(self._table))
        self.numbers.add(number)
        return number
