"""Splitting a graph by the rows of its batch. Data parallelism, experts and micro-batches all start from this."""

import dataclasses
from collections.abc import Mapping

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel, shape
from graphsdk.analysis.linearity import first_input
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.transforms.shard.schemes import routing
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.propagation import Labels, Propagation
from graphsdk.transforms.shard.schemes.routing import Routed, Rows, is_uniform
from graphsdk.transforms.shard.splits import AxisPlan, Intervals, LabelSplit, ValueSplit

_STEPS_FROM_COUNTS = (ops.Cast, ops.Cumsum, ops.Identity, ops.StopGradient, ops.Reshape)


@dataclasses.dataclass
class BatchPlan:
    """The plan of an axis that splits the batch.

    Attributes:
        plan: What is split.
        rows: What is known of the batch in each value that has it.
        obstacles: For each node that sorts rows and could not be split, the node that prevents it.
    """

    plan: AxisPlan
    rows: dict[Value, Rows]
    obstacles: dict[Node, Node]


def plan_batch(
    graph: Graph,
    phases: Phases,
    labels: Labels,
    seeds: Mapping[Value, int],
    intervals: Intervals,
    *,
    splits_state: bool,
) -> BatchPlan:
    """Follow the batch from the `seeds`, each of which has it in the given dimension.

    With `splits_state`, a variable that has a row for each row of the batch, as a KV cache does, is split too.
    """
    obstacles: dict[Node, Node] = {}
    while True:
        attempt = _Attempt(graph, phases, labels, intervals, obstacles, splits_state)
        attempt.follow(seeds)
        if not attempt.new_obstacles:
            attempt.tidy()
            return BatchPlan(attempt.propagation.plan, attempt.rows, obstacles)
        obstacles = obstacles | attempt.new_obstacles


class _Attempt:
    """One pass over the graph, which leaves whole the routing that earlier passes have found obstacles to."""

    def __init__(
        self,
        graph: Graph,
        phases: Phases,
        labels: Labels,
        intervals: Intervals,
        obstacles: Mapping[Node, Node],
        splits_state: bool,
    ) -> None:
        self.propagation = Propagation(graph, labels, AxisPlan({}, {}))
        self.rows: dict[Value, Rows] = {}
        self.new_obstacles: dict[Node, Node] = {}
        self._graph = graph
        self._phases = phases
        self._intervals = intervals
        self._obstacles = obstacles
        self._splits_state = splits_state
        self._routing_nodes: set[Node] = set()

    def follow(self, seeds: Mapping[Value, int]) -> None:
        self.rows.update((value, Rows(dim)) for value, dim in seeds.items())
        for node in self._graph.nodes:
            given = {index: self.rows[value] for index, value in enumerate(node.inputs) if value in self.rows}
            if given and not (node.traits.reads_only_shape and node.type.known is not None):
                self._visit(node, given)
        for value in self._graph.outputs:
            if value in self.rows:
                self._exposed(self.rows[value], value.node)

    def _visit(self, node: Node, given: Mapping[int, Rows]) -> None:
        found = self._by_routing_rule(node, given) or self._by_sharding_rule(node, given)
        for index, rows in given.items():
            if found is None or found.label.inputs.get(index) != rows.dim:
                self._exposed(rows, node)
        if found is None:
            return
        self.propagation.split(node, found.label, self._intervals)
        routers = frozenset(router for rows in given.values() for router in rows.routers) or frozenset({node})
        for index, rows in found.outputs.items():
            self.rows[node.output(index)] = rows._replace(routers=routers if rows.is_private else frozenset())
        if any(rows.is_private for rows in (*given.values(), *found.outputs.values())):
            self._routing_nodes.add(node)
        if node.traits.grouped and not self._keep_counts_private(node):
            for rows in given.values():
                self._exposed(rows, node.input("group_list").node)
        if self._splits_state:
            self._split_state_read_by(node, found.label)

    def _exposed(self, rows: Rows, reader: Node) -> None:
        for router in rows.routers:
            self.new_obstacles.setdefault(router, reader)

    def _by_routing_rule(self, node: Node, given: Mapping[int, Rows]) -> Routed | None:
        if node.op not in routing.RULES or node in self._obstacles:
            return None
        if any(value.type.shape is None for value in (*node.operands, *node.outputs)):
            return None
        ports = node.op.port_of_each(len(node.inputs))
        return routing.RULES[node.op](node, {ports[index].name: rows for index, rows in given.items()})

    def _by_sharding_rule(self, node: Node, given: Mapping[int, Rows]) -> Routed | None:
        changes_state = node.is_assign or node.traits.optimizer_step
        if changes_state and first_input(node) not in self.rows:
            return None

        def matches(label: NodeLabel) -> list[int]:
            return [index for index, rows in given.items() if label.inputs.get(index) == rows.dim]

        def merit(label: NodeLabel) -> tuple[int, int]:
            sources = [value.node for index in matches(label) if (value := node.inputs[index])]
            return sum(source in self._phases.activations for source in sources), len(sources)

        label = max(self.propagation.options(node, self._intervals), key=merit, default=None)
        if label is None or not matches(label):
            return None
        matched = [given[index] for index in matches(label)]
        first = matched[0]
        if any(rows.is_private for rows in matched) and not self._keeps_order(node, label, given, matched):
            return None
        return Routed(label, {index: Rows(dim, first.order, first.target) for index, dim in label.outputs.items()})

    def _keeps_order(self, node: Node, label: NodeLabel, given: Mapping[int, Rows], matched: list[Rows]) -> bool:
        """Return whether a node that reads private rows treats each alike, and only copies any indexes."""
        if len({rows.order for rows in matched}) > 1:
            return False
        inputs = {index: value for index in label.inputs if (value := node.inputs[index])}
        if any(rows.target for rows in matched):
            is_copy = node.traits.copies_input or bool(node.traits.joins_along)
            if not is_copy or len(inputs) > 1 or node.type.dtype not in dtypes.INDICES:
                return False
        if matched[0].order is None:
            return True
        sizes = {shape(value)[label.inputs[index]] for index, value in inputs.items()}
        sizes |= {shape(node.output(index))[dim] for index, dim in label.outputs.items()}
        others = [value for index, value in inputs.items() if index not in given or given[index] not in matched]
        return len(sizes) == 1 and all(map(is_uniform, others))

    def _keep_counts_private(self, product: Node) -> bool:
        """Leave the sum behind a group_list unjoined, so that it counts the rank's own rows. Say if that worked."""
        value = product.input("group_list")
        readers: list[Node | None] = [reader for reader in self._graph.users[value] if reader and reader.traits.grouped]
        while True:
            if any(own not in readers and not _reads_only_shape(own) for own in self._graph.users[value]):
                return False
            node = value.node
            if node in self.propagation.plan.node_splits or node.op not in _STEPS_FROM_COUNTS:
                break
            value, readers = first_input(node), [node]
        splits = self.propagation.plan.node_splits.get(node)
        if splits is None or splits[0].label.outputs or not node.traits.sums_elements or node.traits.averages:
            return False
        label = splits[0].label
        unjoined = label._replace(declared=label.declared._replace(reduction=None))
        splits[0] = LabelSplit(unjoined, self._intervals)
        self._routing_nodes.add(node)
        return True

    def _split_state_read_by(self, node: Node, label: NodeLabel) -> None:
        for index, dim in label.inputs.items():
            value = node.inputs[index]
            if value is None or value.node not in self._phases.assigns or value.node in self._phases.trained:
                continue
            if self.propagation.split_to_give(value, ValueSplit(dim, self._intervals)):
                self.rows[value] = Rows(dim)

    def tidy(self) -> None:
        """Let no rank compute more than it reads, and none gather what it can compute from its feeds."""
        propagation = self.propagation
        propagation.split_assigns(self._phases.assigns)
        propagation.backward(lambda node: True)
        for node in reversed(self._graph.nodes):
            splits = propagation.plan.node_splits.get(node)
            is_cheap = node not in self._phases.activations and node not in self._routing_nodes
            if splits is None or not is_cheap or node.is_variable or node.effect:
                continue
            is_gathered = any(
                wanted != propagation.splits.get(value)
                for value in node.outputs
                for wanted in propagation.wanted_by_readers(value)
            )
            if is_gathered or splits[0].label.reduction:
                propagation.unsplit(node)


def _reads_only_shape(reader: Node | None) -> bool:
    return reader is not None and reader.traits.reads_only_shape
