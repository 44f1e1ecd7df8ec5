"""Expert parallelism: each rank holds some experts, and the rows that are routed to them travel by all-to-all.

`batch.py` has already let each rank sort its own rows by expert. Here those rows are sent to their experts' ranks
before the first grouped product, and sent back after the last. The nodes in between work on the rows that arrived,
whose number only the run can tell, and may be 0.
"""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.analysis.labels import resolved, shape
from graphsdk.analysis.linearity import linear_inputs
from graphsdk.builder import TensorHolder, node_of, value_of
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dims, dtypes
from graphsdk.ir.plan import Cause, Reason
from graphsdk.ops.rules.labels import Label
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, known_shape, size_of
from graphsdk.transforms.shard.emit import RankWriter
from graphsdk.transforms.shard.mesh import MeshAxis
from graphsdk.transforms.shard.schemes.batch import BatchPlan
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.propagation import Labels, Propagation
from graphsdk.transforms.shard.schemes.routing import Sorted
from graphsdk.transforms.shard.splits import AxisPlan, LabelSplit, ValueSplit, rank_intervals

EXPERT_GROUP = "ep"


class ExpertPlan(NamedTuple):
    """What is split for the experts.

    Attributes:
        weights: The plan of the axis "ep", which splits the experts' weights.
        replicas: The plan of the axis "dp", whose ranks hold the same experts and sum their gradients.
        at_experts: The nodes that work on rows that have arrived, each with a grouped product that routes those rows.
        row_values: The values that have a row for each routed copy of a token.
    """

    weights: AxisPlan
    replicas: AxisPlan
    at_experts: Mapping[Node, Node]
    row_values: Collection[Value]


def plan_experts(graph: Graph, phases: Phases, labels: Labels, batch: BatchPlan, ep: int, dp: int) -> ExpertPlan:
    """Plan the axes "ep" and "dp" for the experts. This also takes the sums of their gradients out of `batch`."""
    products = [node for node in graph.nodes if node.traits.grouped]
    _check_experts(products, phases, batch, ep)
    intervals = rank_intervals(ep, 1, ep)
    by_expert = ValueSplit(0, intervals)
    weights = Propagation(graph, labels, AxisPlan({}, {}))
    replicas = AxisPlan({}, {})
    for node in products:
        if node.traits.weight_ports:
            weights.split(node, resolved(node, Label({"weight": 0, "bias": 0}, {}, ep)), intervals)
            for value in (*node.input_list("weight"), *node.input_list("bias")):
                weights.pull(value, by_expert, lambda source: source not in phases.from_feeds)
            continue
        weights.split(node, resolved(node, Label({}, {0: 0}, ep)), intervals)
        (by_rows,) = batch.plan.node_splits[node]
        own_rows = resolved(node, by_rows.label.declared._replace(reduction=None))
        batch.plan.node_splits[node] = [by_rows._replace(label=own_rows)]
        if dp > 1:
            replicas.node_splits[node] = [
                LabelSplit(resolved(node, Label({}, {}, dp, "sum")), rank_intervals(dp, 1, dp))
            ]

    weights.forward(lambda node: node not in batch.plan.node_splits)
    for variable, assigns in phases.assigns.items():
        for assign in assigns:
            new_value = weights.splits.get(assign.input("value"))
            if new_value is not None and variable not in phases.trained:  # It is an optimiser's state.
                weights.split_to_give(variable.outputs[0], new_value)
    weights.split_assigns(phases.assigns)
    weights.backward(lambda node: node not in batch.plan.node_splits)
    row_values = {value for value, rows in batch.rows.items() if isinstance(rows.order, Sorted) and rows.dim == 0}
    return ExpertPlan(weights.plan, replicas, _nodes_at_experts(graph, batch, row_values), row_values)


def _check_experts(products: Sequence[Node], phases: Phases, batch: BatchPlan, ep: int) -> None:
    if not products:
        raise GraphError(
            f"ep={ep} spreads experts over the ranks, but the graph has none: they must be GroupedMatmul nodes with "
            "group_type=0. To split only the batch, use dp"
        )
    for node in products:
        if node not in batch.plan.node_splits:
            obstacle = next(iter(batch.obstacles.values()), None) or _last_to_gather(node, batch)
            cause = (
                f"{obstacle.label} needs the rows of all ranks" if obstacle else "no routing of the batch leads to it"
            )
            raise GraphError(
                f"ep={ep} cannot send tokens to {node.label}: {cause}. The rows must be sorted by Sort or "
                "MoeInitRouting and put back afterwards, and only grouped products may read their counts"
            )
        (count,) = shape(node.input("group_list"))
        if not dims.is_static(count) or int(count) % ep:
            raise GraphError(f"ep={ep} does not divide the {count} experts of {node.label}; choose an ep that does")


def _last_to_gather(product: Node, batch: BatchPlan) -> Node | None:
    """Return the nearest node before a product that reads the batch, and cannot work on a part of it."""
    unvisited, seen = collections.deque([product]), {product}
    while unvisited:
        node = unvisited.popleft()
        if any(value in batch.rows for value in node.operands):
            return node
        sources = [value.node for value in node.operands if value.node not in seen]
        seen.update(sources)
        unvisited += sources
    return None


def _nodes_at_experts(graph: Graph, batch: BatchPlan, row_values: Collection[Value]) -> dict[Node, Node]:
    """Return the grouped products, the nodes between them, and those that combine several of their results."""
    leads_to_product: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.traits.grouped or (node in leads_to_product and _is_row_wise(node, batch, row_values)):
            leads_to_product.update(value.node for value in node.operands if value in row_values)
    movable = {node for node in graph.nodes if _is_row_wise(node, batch, row_values)}
    while True:
        found: dict[Node, Node] = {}
        for node in graph.nodes:
            arrived = [value for value in dict.fromkeys(node.operands) if value in row_values and value.node in found]
            if node.traits.grouped:
                found[node] = node
            elif arrived and node in movable and (node in leads_to_product or len(arrived) > 1):
                found[node] = found[arrived[0].node]
        must_stay = _wrong_for_unrouted_rows(graph, found)
        if not must_stay:
            return found
        movable -= must_stay


def _wrong_for_unrouted_rows(graph: Graph, at_experts: Collection[Node]) -> set[Node]:
    """A row that no expert gets comes back as zeros. Return the nodes that would be read so, but may not give zeros."""
    gives_zeros = {node for node in at_experts if node.traits.grouped}
    wrong = set()
    for node in (node for node in at_experts if not node.traits.grouped):
        zero_inputs = {index for index, value in enumerate(node.inputs) if value and value.node in gives_zeros}
        if any(zero_inputs.issuperset(indexes) for indexes in linear_inputs(node.outputs[0])):
            gives_zeros.add(node)
        elif any(reader not in at_experts for value in node.outputs for reader in graph.users[value]):
            wrong.add(node)
    return wrong


def _is_row_wise(node: Node, batch: BatchPlan, row_values: Collection[Value]) -> bool:
    """Return whether each row of a node's results comes from the same row of its inputs."""
    splits = batch.plan.node_splits.get(node)
    if splits is None or not all(value in row_values for value in node.outputs):
        return False
    inputs = [value for index in splits[0].label.inputs if (value := node.inputs[index])]
    return set(splits[0].label.inputs.values()) == {0} and not any(
        value in batch.rows and batch.rows[value].target for value in inputs
    )


class _Route:
    """The way of one layer's rows to their experts and back, on one rank."""

    def __init__(self, counts: TensorHolder, rank_count: int) -> None:
        """`counts` has the number of this rank's rows for each expert."""
        self.exchanged_counts = ops.HcomAllToAll(counts, EXPERT_GROUP)
        received = ops.Reshape(self.exchanged_counts, [rank_count, -1])  # by sender, and by this rank's expert
        self.own_counts = ops.ReduceSum(received, [0])
        self.row_count = ops.ReduceSum(self.own_counts, [0])
        self._sent_rows = ops.ReduceSum(ops.Reshape(counts, [rank_count, -1]), [1])
        self._received_rows = ops.ReduceSum(received, [1])
        self._orders: tuple[TensorHolder, TensorHolder] | None = None
        own_experts = int(known_shape(received)[1])
        if own_experts > 1:  # The rows arrive by sender, and the products need them by expert.
            ends = ops.Cumsum(self.exchanged_counts, 0)
            is_after = count_up_to(counts, self.row_count)[:, None] >= ends
            blocks = ops.ReduceSum(as_dtype(is_after, dtypes.INT32), [1])
            by_expert = ops.Sort(ops.FloorMod(blocks, own_experts)).y2
            self._orders = by_expert, ops.Sort(by_expert).y2

    def to_experts(self, rows: TensorHolder) -> tuple[TensorHolder, TensorHolder]:
        """Return the rows that arrive, and the collective that brings them."""
        arrived, collective = _exchange(rows, self._sent_rows, self._received_rows)
        return (arrived if self._orders is None else ops.GatherV2(arrived, self._orders[0], 0)), collective

    def from_experts(self, rows: TensorHolder, row_count: TensorHolder) -> tuple[TensorHolder, TensorHolder]:
        """Return this rank's own `row_count` rows, and the collective that brings them."""
        by_sender = rows if self._orders is None else ops.GatherV2(rows, self._orders[1], 0)
        returned, collective = _exchange(by_sender, self._received_rows, self._sent_rows)
        # Rows after the last expert's have not travelled. A grouped product gives zeros for them.
        other_sizes = known_shape(rows)[1:]
        paddings: list[int | TensorHolder] = [0, row_count - size_of(returned, 0), *[0, 0] * len(other_sizes)]
        return ops.Reshape(ops.PadV3(returned, paddings), [row_count, *other_sizes]), collective


def _exchange(rows: TensorHolder, sent: TensorHolder, received: TensorHolder) -> tuple[TensorHolder, TensorHolder]:
    """Send each rank its run of rows. `sent` and `received` count rows, and HcomAllToAllV counts elements."""
    other_sizes = known_shape(rows)[1:]
    width = math.prod(map(int, other_sizes))
    send_counts, recv_counts = sent * width, received * width
    send_starts, recv_starts = (ops.Cumsum(counts, 0) - counts for counts in (send_counts, recv_counts))
    payload = as_dtype(rows, dtypes.UINT8) if rows.data_type is dtypes.BOOL else rows
    flat = ops.HcomAllToAllV(payload, send_counts, send_starts, recv_counts, recv_starts, EXPERT_GROUP)
    return as_dtype(ops.Reshape(flat, [-1, *other_sizes]), rows.data_type), flat


class ExpertRankWriter(RankWriter):
    """Writes a rank's graph, and moves rows wherever a node and its input are on different sides of an all-to-all."""

    def __init__(
        self,
        graph: Graph,
        axes: Sequence[MeshAxis],
        rank: int,
        delayed: Collection[Value],
        experts: ExpertPlan,
        batch: BatchPlan,
    ) -> None:
        self._experts = experts
        self._batch_axis = next(number for number, axis in enumerate(axes) if axis.plan is batch.plan)
        self._rank_count = next(len(axis.ranks[0]) for axis in axes if axis.plan is experts.weights)
        self._routes: dict[Value, _Route] = {}  # by group_list
        self._moved: dict[Value, TensorHolder] = {}  # by the value of the rank's graph that was moved
        super().__init__(graph, axes, rank, delayed)

    def _is_untouched(self, node: Node) -> bool:
        """A value can be whole along every axis, and still lie on the other side of an all-to-all."""
        return not node.inputs and super()._is_untouched(node)

    def _as_input_of(self, node: Node, value: Value, tensor: TensorHolder) -> TensorHolder:
        at_experts = self._experts.at_experts
        if node.traits.grouped and value == node.input("group_list"):
            counts = self._route(node).own_counts
            return counts if node.attrs["group_list_type"] else ops.Cumsum(counts, 0)
        has_arrived = value.node in at_experts and value in self._experts.row_values
        must_arrive = node in at_experts and self._has_rows(node, value)
        if has_arrived == must_arrive:
            return tensor
        if value_of(tensor) not in self._moved:
            if must_arrive:
                moved, collective = self._route(at_experts[node]).to_experts(tensor)
            else:
                moved, collective = self._route(at_experts[value.node]).from_experts(tensor, self._own_size(value))
            cause = Cause.TO_EXPERTS if must_arrive else Cause.FROM_EXPERTS
            self.reasons[node_of(collective).name] = Reason(cause, value.node.name)
            self._moved[value_of(tensor)] = moved
        return self._moved[value_of(tensor)]

    def _row_count(self, node: Node) -> TensorHolder | None:
        product = self._experts.at_experts.get(node)
        return None if product is None else self._route(product).row_count

    def _has_rows(self, node: Node, value: Value) -> bool:
        (split,) = self._axes[self._batch_axis].plan.node_splits[node]
        return node.inputs.index(value) in split.label.inputs

    def _own_size(self, value: Value) -> TensorHolder:
        """Return how many of a value's rows are of this rank's tokens."""
        intervals = self.layouts[value][self._batch_axis].intervals
        return self._replay.sizes([intervals[self._positions[self._batch_axis]].size(shape(value)[0])])[0]

    def _route(self, product: Node) -> _Route:
        group_list = product.input("group_list")
        if group_list not in self._routes:
            counts = as_dtype(self._in_layout(group_list, {}, Cause.NEEDED_WHOLE), dtypes.INT64)
            if not product.attrs["group_list_type"]:  # It holds running totals.
                counts = counts - ops.PadV3(counts[:-1], [1, 0])
            route = self._routes[group_list] = _Route(counts, self._rank_count)
            self.reasons[node_of(route.exchanged_counts).name] = Reason(Cause.EXPERT_COUNTS, product.name)
        return self._routes[group_list]
