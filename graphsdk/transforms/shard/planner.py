"""Choosing what to split along one axis of the mesh.

A label is one way to split a node. Labels that meet on an edge form a candidate, which can be split as a whole with no
communication inside it. One layer's heads are a candidate, from the rows of its Q, K and V weights to the columns of
its output projection. Candidates that share a node exclude each other, and the planner picks a set of them that saves
the most work for the least traffic.

Within a candidate, the labels that must be split at the same places form a dimension class. Most candidates have one.
Grouped-query attention has two, the query heads and the KV heads, and the second follows the first.
"""

import collections
import math
import statistics
from collections.abc import Hashable, Iterable, Mapping

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel, shape
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.ir.node import variable_of
from graphsdk.transforms.shard.choice import Candidate, best_set
from graphsdk.transforms.shard.costs import element_count, multiply_adds
from graphsdk.transforms.shard.fused import Fusion
from graphsdk.transforms.shard.splits import (
    AxisPlan,
    FusedSegment,
    Intervals,
    LabelSplit,
    ValueSplit,
    laid_end_to_end,
    rank_intervals,
)

_LARGE_TABLE_BYTES = 64 << 20
_ALL_REDUCE_COST = 2  # An all-reduce moves twice as much as an all-gather.


class _UnionFind:
    """Disjoint sets, each of which is known by one of its members."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self._roots: set[Hashable] = set()  # the members that others have been put under

    def find(self, item: Hashable) -> Hashable:
        parents = self._parent
        while (parent := parents.get(item)) is not None:
            if (grandparent := parents.get(parent)) is None:
                return parent
            parents[item] = grandparent
            item = grandparent
        return item

    def union(self, first: Hashable, second: Hashable) -> None:
        first, second = self.find(first), self.find(second)
        if first == second:
            return
        if first in self._roots:  # A new member joins an old set, and not the reverse, so searches stay short.
            first, second = second, first
        self._parent[first] = second
        self._roots.add(second)


class Planner:
    """Plans one axis.

    Args:
        graph: The single-device graph.
        labels: The labels of each node. The last one of a fusion's node is that fusion's.
        fusions: The nodes that cut or join the segments of fused variables.
        weight_nodes: The weights, and the nodes that compute from weights alone.
        rank_count: The size of the axis.
        hints: For some values, the dimension to split along this axis, or None to keep them replicated.
    """

    def __init__(
        self,
        graph: Graph,
        labels: Mapping[Node, list[NodeLabel]],
        fusions: Mapping[Node, Fusion],
        weight_nodes: set[Node],
        rank_count: int,
        hints: Mapping[Value, int | None],
    ) -> None:
        self._graph = graph
        self._labels = labels
        self._fusions = fusions
        self._weight_nodes = weight_nodes
        self._rank_count = rank_count
        self._hints = hints
        # Its members are labels, as (node, number), and dimensions of values, as (value, dim).
        self._dimension_classes = _UnionFind()
        self._candidate_sets = _UnionFind()  # Its members are dimension classes.
        self._connect_labels()
        self._candidates: dict[Hashable, Candidate] = collections.defaultdict(Candidate)
        for node in graph.nodes:
            for number in range(len(labels[node])):
                self._candidate_of((node, number)).labels.append((node, number))
        for value, dim in hints.items():
            if dim is not None:
                self._candidate_of((value, dim)).hints.append((value, dim))

    def _connect_labels(self) -> None:
        """Join each label with the dimensions that it gives split, and with those that can reach it split."""
        splittable = {(value, dim) for value, dim in self._hints.items() if dim is not None}
        classes = self._dimension_classes
        links: list[tuple[Hashable, Hashable]] = []  # between members of two classes that are one candidate
        for node in self._graph.nodes:
            if self._is_shared_bias(node):  # Each product gets its own part, or one choice would bind all layers.
                continue
            for number, label in enumerate(self._labels[node]):
                outputs = [(node.output(index), dim) for index, dim in label.outputs.items()]
                if node.inputs and self._hints:  # A hint for another layout ends the candidate at this output.
                    outputs = [(value, dim) for value, dim in outputs if self._hints.get(value, dim) == dim]
                splittable.update(outputs)
                inputs = [(node.inputs[index], dim) for index, dim in label.inputs.items()]
                fusion = self._fusion_at(node, number)
                for dimension in [own for own in inputs if own in splittable] + outputs:
                    if fusion is None or dimension[0] == fusion.fused:
                        classes.union(dimension, (node, number))
                    else:  # Each segment has a class of its own.
                        links.append((dimension, (node, number)))
                if label.follows is not None:
                    links.append(((node, number), (node, label.follows)))
        for first, second in links:
            self._candidate_sets.union(classes.find(first), classes.find(second))

    def _fusion_at(self, node: Node, number: int) -> Fusion | None:
        return self._fusions.get(node) if number == len(self._labels[node]) - 1 else None

    def _is_shared_bias(self, node: Node) -> bool:
        """Whether several products add this constant. Exporters store equal biases only once."""
        if not node.is_constant or len(shape(node.outputs[0])) != 1 or node.outputs[0] in self._hints:
            return False
        return sum(bool(user and user.traits.matmul) for user in self._graph.users[node.outputs[0]]) > 1

    def _candidate_of(self, member: Hashable) -> Candidate:
        return self._candidates[self._candidate_sets.find(self._dimension_classes.find(member))]

    def plan(self, earlier_plans: Iterable[AxisPlan]) -> AxisPlan:
        """Return the plan for this axis. It splits no dimension that the plan of an earlier axis splits."""
        taken = {
            (node, id(label))
            for earlier in earlier_plans
            for node, splits in earlier.node_splits.items()
            for label, *_ in splits
        }
        hinted = [candidate for candidate in self._candidates.values() if candidate.hints]
        for candidate in hinted:
            self._check_hint(candidate, taken)
        hinted_nodes = {node for candidate in hinted for node, _ in candidate.labels if not node.is_constant}
        self._estimate_gains()
        worthwhile = [
            candidate for candidate in self._candidates.values() if candidate.gain > 0 and not candidate.hints
        ]
        available = [candidate for candidate in worthwhile if self._is_available(candidate, hinted_nodes, taken)]

        plan = AxisPlan({}, {value: None for value, dim in self._hints.items() if dim is None})
        hinted.sort(key=lambda candidate: min(_turn_of_hint(value.node) for value, _ in candidate.hints))
        for candidate in hinted + best_set(available):
            self._add_to_plan(candidate, plan)
        return plan

    def _check_hint(self, candidate: Candidate, taken: set[tuple[Node, int]]) -> None:
        value, dim = candidate.hints[0]
        if any((node, id(self._labels[node][number])) in taken for node, number in candidate.labels):
            raise GraphError(
                f"the hint for {value.node.name!r} splits dimension {dim} along two axes of the mesh; use one"
            )
        if self._intervals(candidate) is None:
            raise GraphError(
                f"the hint for {value.node.name!r} cannot be followed: dimension {dim} does not split "
                f"over {self._rank_count} ranks without cutting a head or a block; choose another dimension"
            )

    def _is_available(self, candidate: Candidate, hinted_nodes: set[Node], taken: set[tuple[Node, int]]) -> bool:
        """Return whether the planner is free to split a candidate that no hint asks for."""
        leaders = [node for node, number in candidate.labels if self._labels[node][number].follows is None]
        splits_a_node_twice = len(set(leaders)) < len(leaders)
        if splits_a_node_twice:
            return False
        for node, number in candidate.labels:
            label = self._labels[node][number]
            is_hinted_weight = not node.inputs and node.outputs[0] in self._hints
            if (
                node in hinted_nodes
                or is_hinted_weight
                or (node, id(label)) in taken
                or not dims.is_static(label.units)
            ):
                return False
        return bool(self._intervals(candidate))

    def _add_to_plan(self, candidate: Candidate, plan: AxisPlan) -> None:
        intervals = self._intervals(candidate) or {}
        segments = self._segments(candidate, intervals)
        intervals |= {key: laid_end_to_end(own) for key, own in segments.items()}
        for value, dim in candidate.hints:
            key = self._dimension_classes.find((value, dim))
            plan.hinted[value] = ValueSplit(dim, intervals[key], segments.get(key, ()))
        for node, number in candidate.labels:
            label = self._labels[node][number]
            key, fusion = self._dimension_classes.find((node, number)), self._fusion_at(node, number)
            # A hint can part a ConcatV2 from the Split that tells how its segments are split.
            if self._goes_against_hint_of_variable(node, label) or (fusion and key not in segments):
                continue
            splits = plan.node_splits.setdefault(node, [])
            # Hints can ask for two splits of one node. The first wins, and values are moved to suit it.
            if label.follows is None:
                is_accepted = not splits
            else:
                leader = self._labels[node][label.follows]
                is_accepted = any(accepted.label is leader for accepted in splits)
            if is_accepted:
                splits.append(LabelSplit(label, intervals[key], segments.get(key, ()), fusion))

    def _cuts_by_class(self, candidate: Candidate) -> dict[Hashable, Fusion]:
        """Return the candidate's fused dimension classes, each with a node that cuts it into its segments."""
        fusions = ((self._fusion_at(node, number), (node, number)) for node, number in candidate.labels)
        return {self._dimension_classes.find(label): fusion for fusion, label in fusions if fusion and fusion.cuts}

    def _segments(
        self, candidate: Candidate, intervals: Mapping[Hashable, Intervals]
    ) -> dict[Hashable, tuple[FusedSegment, ...]]:
        """Return the segments of each fused class. They are split as the values are that they are cut into."""
        class_of = self._dimension_classes.find
        return {
            key: tuple(
                FusedSegment(int(size), intervals[class_of((piece, fusion.dim))])
                for piece, size in zip(fusion.pieces, fusion.sizes, strict=True)
            )
            for key, fusion in self._cuts_by_class(candidate).items()
        }

    def _goes_against_hint_of_variable(self, node: Node, label: NodeLabel) -> bool:
        """A variable is held and assigned as its hint says, however the nodes around it are split."""
        if not (node.is_variable or node.is_assign):
            return False
        dim = label.outputs.get(0)
        return self._hints.get(variable_of(node).outputs[0], dim) != dim

    def _intervals(self, candidate: Candidate) -> dict[Hashable, Intervals] | None:
        """Return the ranks' parts for each dimension class of a candidate, or None if it cannot be split.

        A fused class is left out, since its parts follow from those of its segments.
        """
        class_of = self._dimension_classes.find
        sizes: dict[Hashable, list[dims.Dim]] = {}
        for node, number in candidate.labels:
            sizes.setdefault(class_of((node, number)), []).append(self._labels[node][number].units)
        for value, dim in candidate.hints:
            sizes.setdefault(class_of((value, dim)), []).append(shape(value)[dim])
        cuts = self._cuts_by_class(candidate)
        for key, fusion in cuts.items():
            sizes.pop(key)
            for piece, size in zip(fusion.pieces, fusion.sizes, strict=True):
                sizes.setdefault(class_of((piece, fusion.dim)), []).append(size)
        all_sizes = [size for own in sizes.values() for size in own]
        # The number of equal units, such as heads, into which each class can be divided.
        units = {key: math.gcd(*(int(size) for size in own if dims.is_static(size))) for key, own in sizes.items()}
        group_count = math.gcd(*units.values())

        if not all(map(dims.is_static, all_sizes)):  # A named size can only be split evenly.
            if group_count % self._rank_count:
                return None
            return dict.fromkeys(sizes, rank_intervals(self._rank_count, 1, self._rank_count))
        if 0 in all_sizes:
            return None

        following = [
            (node, number) for node, number in candidate.labels if self._labels[node][number].follows is not None
        ]
        followers = {class_of(label) for label in following}
        leaders = {class_of((node, 0)) for node, _ in following}
        # Ranks can share a group, as they do a KV head, if each follower has just one unit in it.
        can_share_groups = bool(followers) and all(units[key] == group_count for key in followers)
        units_per_group = 1
        # A sum over a fused dimension would count a KV head once for each rank that shares it.
        sums_fused = any(
            self._labels[node][number].reduction and class_of((node, number)) in cuts
            for node, number in candidate.labels
        )
        if can_share_groups and leaders.isdisjoint(followers) and not sums_fused:
            leader_units = math.gcd(*(count for key, count in units.items() if key not in followers)) or group_count
            units_per_group = leader_units // group_count
        if group_count * units_per_group < 2:
            return None
        return {
            key: rank_intervals(group_count, 1 if key in followers else units_per_group, self._rank_count)
            for key in sizes
        }

    def _estimate_gains(self) -> None:
        """Set the gain and the traffic of every candidate."""
        nodes = _deciding_nodes(self._graph)
        tables = self._embedding_tables()
        readable_dims = self._dims_that_all_readers_can_split(nodes)
        products = {node: self._work_with_weight(node, tables) for node in nodes}
        widths = {node: width for node, (port, work) in products.items() if (width := _width(node, port, work))}
        # The price is in proportion to the model's width, so that a toy is split as its full-size version would be.
        price = statistics.median_low(widths.values()) / 4 if widths else 1
        for node, (weight_port, work) in products.items():
            # A narrow product, such as a router's or that of a single KV head, is not worth a collective of its own.
            is_narrow = node.traits.matmul and widths.get(node, price) < price
            weight_indexes = node.input_indexes(weight_port) if weight_port and not is_narrow else []
            for number, label in enumerate(self._labels[node]):
                candidate = self._candidate_of((node, number))
                if any(index in label.inputs for index in weight_indexes):
                    candidate.gain += work
                candidate.traffic += self._traffic(node, label, readable_dims)
        for candidate in self._candidates.values():
            candidate.gain -= price * candidate.traffic

    def _dims_that_all_readers_can_split(self, readers: Iterable[Node]) -> dict[Value, set[int]]:
        """Return the dimensions along which each value can stay split. An output of the graph has none."""
        readable: dict[Value, set[int]] = {value: set() for value in self._graph.outputs}
        for node in readers:
            for index, value in enumerate(node.inputs):
                if value is not None and not node.traits.reads_only_shape:
                    own = {label.inputs[index] for label in self._labels[node] if index in label.inputs}
                    readable[value] = readable.get(value, own) & own
        return readable

    def _traffic(self, node: Node, label: NodeLabel, readable_dims: Mapping[Value, set[int]]) -> int:
        """Return the number of elements that the ranks must exchange if the node is split by this label."""
        traffic = _ALL_REDUCE_COST * element_count(node.outputs[0]) if label.reduction else 0
        if node.is_constant:  # A rank can hold a constant in several layouts.
            return traffic
        for index, dim in label.outputs.items():
            value = node.output(index)
            is_gathered = dim not in readable_dims.get(value, {dim}) or self._hints.get(value, dim) != dim
            if is_gathered:
                traffic += element_count(value)
        return traffic

    def _work_with_weight(self, node: Node, tables: set[Value]) -> tuple[str | None, int]:
        """Return the port of a node's weight and the multiply-adds done with it. A lookup counts as a product."""
        if node.traits.matmul and self._labels[node] and (port := self._weight_port(node)):
            return port, multiply_adds(node, self._labels[node], port)
        for port in node.traits.weight_ports:
            weights = node.input_list(port)
            if weights and all(weight.node in self._weight_nodes for weight in weights):
                return port, multiply_adds(node, self._labels[node], port)
        table = self._table_read_by(node)
        if table is not None and table in tables:
            return "x", element_count(table) * element_count(node.input("indices"))
        return None, 0

    def _weight_port(self, product: Node) -> str | None:
        """Return the port at which a product reads a weight. A right operand that is fed counts as one too."""
        for port in ("x2", "x1"):
            if product.input(port).node in self._weight_nodes:
                return port
        source = product.input("x2").node
        while source.op in (ops.Cast, ops.Transpose, ops.Identity):
            source = source.input("x").node
        return "x2" if source.is_input else None

    def _table_read_by(self, node: Node) -> Value | None:
        """Return the weight matrix in which a node looks up entries, if it does."""
        if not node.traits.lookup:
            return None
        table = node.input("x")
        is_weight_matrix = table.node in self._weight_nodes and len(shape(table)) == 2 and table.type.is_static
        return table if is_weight_matrix else None

    def _embedding_tables(self) -> set[Value]:
        """Return the tables that are worth an all-reduce: the vocabulary's, and any that is large.

        The vocabulary's table is the one that is tied to the output, or else the largest.
        """
        nodes = self._graph.nodes
        tables = [table for table in map(self._table_read_by, nodes) if table is not None]
        multiplied = {
            value for node in nodes if node.traits.matmul or node.op is ops.Transpose for value in node.operands
        }
        vocabulary = sorted(tables, key=lambda table: (table in multiplied, element_count(table)))[-1:]
        return {*vocabulary, *(table for table in tables if table.type.nbytes >= _LARGE_TABLE_BYTES)}


def _deciding_nodes(graph: Graph) -> list[Node]:
    """Return the nodes whose costs count. A backward pass mirrors its forward pass, so it is split as that is."""
    names = {node.name for node in graph.nodes if node.types}
    return [node for node in graph.nodes if node.provenance.gradient_of not in names]


def _turn_of_hint(node: Node) -> int:
    """Return when a hint is taken. Where two ask for different splits of one node, the earlier one decides.

    A constant is never worth gathering, so it comes first. An optimiser's state should not reshape the model's passes.
    """
    if node.is_constant:
        return 0
    return 2 if node.is_variable and node.provenance.update_of is not None else 1


def _width(node: Node, weight_port: str | None, work: int) -> int | None:
    """Return the shorter side of a product's weight matrix, or for another kind of product the terms in each sum."""
    if weight_port and node.traits.matmul and node.input(weight_port).type.is_static:
        return min(node.input(weight_port).type.sizes[-2:])
    return work // max(1, element_count(node.outputs[0])) if weight_port in node.traits.weight_ports else None
