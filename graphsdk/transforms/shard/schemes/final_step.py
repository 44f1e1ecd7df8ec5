"""Placing the nodes that run after the last micro-batch, such as the update, on the stages of a pipeline.

A node runs where its inputs are. A sum whose terms lie on several stages becomes an all-reduce, which is how the norm
for clipping and the gradient of a tied embedding come out right. Anything else that a stage lacks is sent to it.
"""

import collections
from collections.abc import Iterable, Mapping

from graphsdk.analysis.linearity import is_addition
from graphsdk.ir import Graph, Node, Value
from graphsdk.ir.node import variable_of
from graphsdk.transforms.shard.costs import element_count

Stages = frozenset[int]


class FinalStep:
    """Where each node of the final step runs.

    Attributes:
        runs_on: The stages that compute each node.
        sent_to: For some values, the stages that receive them.
        shares: For each Add whose terms lie on several stages, the stages that have some of those terms.
        inner_sums: Those of these Adds that are terms of another, and so need no all-reduce of their own.
    """

    def __init__(self, graph: Graph, placed: Mapping[Node, Stages], stage_count: int) -> None:
        """`placed` has the stages of each node of the earlier steps, and of each variable that those read."""
        self._graph = graph
        self._placed = placed
        self._all_stages = frozenset(range(stage_count))
        self._homes: dict[Node, Stages] = {}  # the stages on which a node can run with the least traffic
        self.shares: dict[Node, Stages] = {}
        self.inner_sums: set[Node] = set()
        for node in graph.nodes:
            self._homes[node] = placed.get(node) or self._home(node)

        # An optimiser's state lies wherever it is read. Its Assign must run there too, and may make it read elsewhere.
        assigns = [node for node in graph.nodes if node.is_assign and node not in placed]
        holders: dict[Node, Stages] = {}
        while True:
            self._trace_needs(holders)
            found = {node: self._holders(node) for node in assigns}
            if found == holders:
                break
            holders = found

    def source_of(self, value: Value) -> int:
        """Return the stage that sends a value, or that brings it to a sum."""
        return min(self._homes[value.node])

    def _holders(self, assign: Node) -> Stages:
        variable = variable_of(assign)
        held = self._placed.get(variable) or self.runs_on.get(variable)
        return frozenset(held or {self.source_of(assign.input("value"))})

    def _home(self, node: Node) -> Stages:
        if node.is_assign:
            return self._homes[node.input("ref").node]
        if is_addition(node) and all(value.type == node.type for value in node.operands) and node.type.is_static:
            inner = [value.node for value in node.operands if self._is_unjoined(value)]
            if inner or not self._common_home(node.operands):
                self.inner_sums.update(inner)
                own_shares = (self.stages_with_share(value) for value in node.operands)
                self.shares[node] = frozenset().union(*own_shares)
                return self._all_stages if node.type.shape == () else self.shares[node]
        # A number, such as the loss scale, costs nothing to send, so it must not draw a tensor's work to one stage.
        tensors = [value for value in node.operands if value.type.shape != ()]
        if home := self._common_home(tensors or node.operands):
            return home
        placed = [value for value in node.operands if self._homes[value.node] != self._all_stages]
        return self._homes[max(placed, key=element_count).node]

    def _common_home(self, values: Iterable[Value]) -> Stages:
        return self._all_stages.intersection(*(self._homes[value.node] for value in values))

    def _is_unjoined(self, value: Value) -> bool:
        return value.node in self.shares and len(self._graph.users[value]) == 1

    def stages_with_share(self, term: Value) -> Stages:
        return self.shares[term.node] if term.node in self.inner_sums else frozenset({self.source_of(term)})

    def _trace_needs(self, holders: Mapping[Node, Stages]) -> None:
        """Go back from the outputs, which every stage gives, and from the Assigns."""
        self.runs_on: dict[Node, Stages] = {}
        self.sent_to: dict[Value, Stages] = {}
        needed: dict[Value, set[int]] = collections.defaultdict(set)
        for value in self._graph.outputs:
            needed[value] |= self._all_stages
        for node in reversed(self._graph.nodes):
            home = self._homes[node]
            stages = set(holders.get(node, ()))
            for value in filter(needed.__contains__, node.outputs):
                stages |= needed[value] & home
                if node not in self.inner_sums and (elsewhere := needed[value] - home):
                    self.sent_to[value] = frozenset(elsewhere)
                    stages.add(self.source_of(value))
            if not stages:
                continue
            self.runs_on[node] = home if node in self.shares else frozenset(stages)
            if node not in self._placed:
                for value in node.operands:
                    needed[value] |= self.stages_with_share(value) if node in self.shares else stages
