"""Choosing what to cut along one axis of the mesh.

Labels that meet on an edge form a strand, such as one layer's heads, from the rows of its Q, K and V weights to
the columns of its output projection. Cutting a whole strand needs no communication inside it. Strands that
share a node exclude each other, and the planner picks a set that saves the most work for the least traffic.
"""

import dataclasses
import math
import statistics
from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction

from graphsdk import ops
from graphsdk.errors import GraphError
from graphsdk.ir import Node, Value, dims
from graphsdk.ir.graph import Graph
from graphsdk.ops.rules.labels import Interval
from graphsdk.transforms.shard.labels import NodeLabel, shape

Spans = tuple[Interval, ...]  # by position along the axis; several ranks can have the same
Split = tuple[int, Spans]  # a dimension, and who has which part of it

_NOMINAL_SIZE = 16  # stands for a named dimension in costs
_LARGE_TABLE_BYTES = 64 << 20


@dataclasses.dataclass
class AxisPlan:
    cuts: dict[Node, list[tuple[NodeLabel, Spans]]]
    pins: dict[Value, Split | None]  # None is replicated


@dataclasses.dataclass(eq=False)
class _Strand:
    labels: list[tuple[Node, int]] = dataclasses.field(default_factory=list)
    pins: list[tuple[Value, int]] = dataclasses.field(default_factory=list)
    gain: float = 0
    traffic: float = 0


class _Sets:
    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parent.get(item, item)) != item:
            self._parent[item] = self._parent.get(parent, parent)
            item = parent
        return item

    def join(self, a: Hashable, b: Hashable) -> None:
        self._parent[self.find(a)] = self.find(b)


def elements(value: Value) -> int:
    return math.prod(int(size) if dims.is_static(size) else _NOMINAL_SIZE for size in shape(value))


class Planner:
    def __init__(
        self,
        graph: Graph,
        labels: Mapping[Node, list[NodeLabel]],
        constant: set[Node],
        size: int,
        hints: Mapping[Value, int | None],
    ) -> None:
        self.graph, self.labels, self.constant, self.size, self.hints = graph, labels, constant, size, hints
        self.sides, self.whole = _Sets(), _Sets()  # Query and KV heads are two sides of one strand.
        carried = {(value, dim) for value, dim in hints.items() if dim is not None}
        for node in graph.nodes:
            for at, label in enumerate(labels[node]):
                ends = [(node.outputs[index], dim) for index, dim in label.outputs.items()]
                ends = [(value, dim) for value, dim in ends if hints.get(value, dim) == dim or not node.inputs]
                carried.update(ends)
                ends += [end for index, dim in label.inputs.items() if (end := (node.inputs[index], dim)) in carried]
                for end in ends:
                    self.sides.join(end, (node, at))
                    self.whole.join(end, (node, at))
                if label.follows is not None:
                    self.whole.join((node, at), (node, label.follows))
        self.strands: dict[Hashable, _Strand] = {}
        for node in graph.nodes:
            for at in range(len(labels[node])):
                self.strand((node, at)).labels.append((node, at))
        for value, pinned in hints.items():
            if pinned is not None:
                self.strand((value, pinned)).pins.append((value, pinned))

    def strand(self, member: Hashable) -> _Strand:
        return self.strands.setdefault(self.whole.find(member), _Strand())

    def plan(self, others: Iterable[AxisPlan]) -> AxisPlan:
        """`others` are the axes that are already planned. No dimension is cut along two."""
        taken = {(node, id(label)) for other in others for node, cuts in other.cuts.items() for label, _ in cuts}
        plan = AxisPlan({}, {value: None for value, dim in self.hints.items() if dim is None})
        forced = [strand for strand in self.strands.values() if strand.pins]
        for strand in forced:
            value, dim = strand.pins[0]
            if any((node, id(self.labels[node][at])) in taken for node, at in strand.labels):
                raise GraphError(
                    f"the hint for {value.node.name!r} splits dimension {dim} along two axes of the mesh; use one"
                )
            if self.spans(strand) is None:
                raise GraphError(
                    f"the hint for {value.node.name!r} cannot be followed: dimension {dim} does not split "
                    f"over {self.size} ranks without cutting a head or a block; choose another dimension"
                )
        busy = {node for strand in forced for node, _ in strand.labels if not node.is_constant}
        self.weigh()
        free = [
            s
            for s in self.strands.values()
            if s.gain > 0 and not s.pins and self.is_free(s, busy, taken) and self.spans(s)
        ]
        for strand in forced + _best_set(free):
            spans = self.spans(strand) or {}
            plan.pins |= {value: (dim, spans[self.sides.find((value, dim))]) for value, dim in strand.pins}
            for node, at in strand.labels:
                label, cuts = self.labels[node][at], plan.cuts.setdefault(node, [])
                # Hints can ask for two cuts of one node. The first wins, and values are moved to suit it.
                if not cuts if label.follows is None else cuts and cuts[0][0] is self.labels[node][label.follows]:
                    cuts.append((label, spans[self.sides.find((node, at))]))
        return plan

    def is_free(self, strand: _Strand, busy: set[Node], taken: set[tuple[Node, int]]) -> bool:
        leading = [node for node, at in strand.labels if self.labels[node][at].follows is None]
        return len(set(leading)) == len(leading) and not any(
            node in busy
            or (node, id(self.labels[node][at])) in taken
            or not dims.is_static(self.labels[node][at].units)
            or (not node.inputs and node.outputs[0] in self.hints)
            for node, at in strand.labels
        )

    def spans(self, strand: _Strand) -> dict[Hashable, Spans] | None:
        """Who gets what, for each side of the strand; None if it cannot be cut."""
        sizes: dict[Hashable, list[dims.Dim]] = {}
        for node, at in strand.labels:
            sizes.setdefault(self.sides.find((node, at)), []).append(self.labels[node][at].units)
        for value, dim in strand.pins:
            sizes.setdefault(self.sides.find((value, dim)), []).append(shape(value)[dim])
        units = {side: math.gcd(*(int(n) for n in own if dims.is_static(n))) for side, own in sizes.items()}
        coarse = math.gcd(*units.values())
        if not all(dims.is_static(size) for own in sizes.values() for size in own):
            return dict.fromkeys(sizes, _shares(self.size, 1, self.size)) if coarse % self.size == 0 else None
        if any(0 in own for own in sizes.values()):
            return None
        followers = {
            self.sides.find((node, at)) for node, at in strand.labels if self.labels[node][at].follows is not None
        }
        fine = math.gcd(*(count for side, count in units.items() if side not in followers)) or coarse
        is_one_to_many = all(count == coarse for side, count in units.items() if side in followers) and followers
        leaders = {
            self.sides.find((node, 0)) for node, at in strand.labels if self.labels[node][at].follows is not None
        }
        inner = fine // coarse if is_one_to_many and leaders.isdisjoint(followers) else 1
        if coarse * inner < 2:
            return None
        return {side: _shares(coarse, 1 if side in followers else inner, self.size) for side in sizes}

    def weigh(self) -> None:
        """Gain is the multiply-adds with weights that a strand spreads, less a price for the elements that it moves."""
        widths, tables = [], self.embedding_tables()
        needs_whole: dict[Value, set[int]] = {value: set() for value in self.graph.outputs}
        for node in self.graph.nodes:
            for index, value in enumerate(node.inputs):
                if value is not None and not node.traits.reads_only_shape:
                    cut_along = {label.inputs[index] for label in self.labels[node] if index in label.inputs}
                    needs_whole[value] = needs_whole.get(value, cut_along) & cut_along
        for node in self.graph.nodes:
            weight, work = None, 0
            if node.traits.matmul and self.labels[node] and (weight := self.weight_operand(node)) is not None:
                depth = shape(node.inputs[1])[self.labels[node][-1].inputs[1]]
                work = elements(node.outputs[0]) * (int(depth) if dims.is_static(depth) else _NOMINAL_SIZE)
                widths += (
                    [min(int(n) for n in shape(node.inputs[weight])[-2:])]
                    if node.operands[weight].type.is_static
                    else []
                )
            elif node.op.name == "GatherV2" and node.inputs[0] in tables:
                weight, work = 0, elements(node.operands[0]) * elements(node.operands[1])
            for at, label in enumerate(self.labels[node]):
                strand = self.strand((node, at))
                strand.gain += work * (weight in label.inputs)
                strand.traffic += 2 * elements(node.outputs[0]) if label.reduction else 0  # twice a gather's
                for index, dim in label.outputs.items() if not node.is_constant else ():
                    value = node.outputs[index]
                    if dim not in needs_whole.get(value, {dim}) or self.hints.get(value, dim) != dim:
                        strand.traffic += elements(value)
        # In proportion to the model's width, so that a toy is split as its full-size version would be.
        price = statistics.median_low(widths) / 4 if widths else 1
        for strand in self.strands.values():
            strand.gain -= price * strand.traffic

    def weight_operand(self, node: Node) -> int | None:
        for index in (1, 0):
            if node.operands[index].node in self.constant:
                return index
        source = node.operands[1].node
        while source.op.name in ("Cast", "Transpose", "Identity"):
            source = source.operands[0].node
        return 1 if source.is_input else None

    def embedding_tables(self) -> set[Value]:
        """Those worth an all-reduce: the vocabulary's, which is tied or else the largest, and any that is large."""
        nodes = self.graph.nodes
        tables = [n.operands[0] for n in nodes if n.op.name == "GatherV2" and n.operands[0].node in self.constant]
        tables = [table for table in tables if len(shape(table)) == 2 and table.type.is_static]
        multiplied = {
            value for node in nodes if node.traits.matmul or node.op is ops.Transpose for value in node.operands
        }
        vocabulary = sorted(tables, key=lambda table: (table in multiplied, elements(table)))[-1:]
        return {*vocabulary, *(table for table in tables if table.type.nbytes >= _LARGE_TABLE_BYTES)}


def _shares(groups: int, inner: int, ranks: int) -> Spans:
    """Whole groups for each rank. With more ranks than groups, those that share one divide its inner units."""

    def deal(count: int, hands: int) -> list[range]:
        size, extra = divmod(count, hands)
        return [range(at * size + min(at, extra), (at + 1) * size + min(at + 1, extra)) for at in range(hands)]

    if groups >= ranks:
        return tuple(Interval(Fraction(own.start, groups), Fraction(own.stop, groups)) for own in deal(groups, ranks))
    return tuple(
        Interval((group + part.start) / groups, (group + part.stop) / groups)
        for group, team in enumerate(deal(ranks, groups))
        for part in (_shares(inner, 1, len(team)) if inner > 1 else [Interval(Fraction(0), Fraction(1))] * len(team))
    )


def _best_set(strands: list[_Strand]) -> list[_Strand]:
    """Greedily by traffic for each gain, and then swapping strands in while that pays."""
    at_node: dict[Node, list[_Strand]] = {}
    for strand in strands:
        for node, _ in strand.labels:
            at_node.setdefault(node, []).append(strand)
    rivals = {s: {other for node, _ in s.labels for other in at_node[node]} - {s} for s in strands}
    order = {s: at for at, s in enumerate(sorted(strands, key=lambda s: s.traffic / s.gain))}

    def filled(chosen: set[_Strand], candidates: Iterable[_Strand]) -> set[_Strand]:
        for strand in sorted(candidates, key=order.__getitem__):
            if rivals[strand].isdisjoint(chosen):
                chosen.add(strand)
        return chosen

    chosen, is_better = filled(set(), strands), True
    while is_better:
        is_better = False
        for strand in (strand for strand in order if strand not in chosen):
            dropped = chosen & rivals[strand]
            trial = filled(chosen - dropped | {strand}, {other for loser in dropped for other in rivals[loser]})
            if sum(s.gain for s in trial - chosen) > sum(s.gain for s in dropped):
                chosen, is_better = trial, True
    return [strand for strand in strands if strand in chosen]
