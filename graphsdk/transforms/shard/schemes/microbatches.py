"""The template of a graph that runs in micro-batches.

A micro-batch is a part of the batch, as a data-parallel rank's is. So the template is written as the graph of the first
of those ranks, with a marker in place of each slice and each collective. It is a single-device graph, which the other
schemes then split, and `pipeline.py` repeats its nodes for each micro-batch.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from graphsdk import ops
from graphsdk.analysis.linearity import first_input, is_addition
from graphsdk.builder import TensorHolder, node_of
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.plan import Reason
from graphsdk.ops.hcom import Reduction
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32
from graphsdk.transforms.shard.emit import RankWriter
from graphsdk.transforms.shard.mesh import Layout, MeshAxis, NodeSplit, splits_of
from graphsdk.transforms.shard.splits import AxisPlan, ValueSplit


@dataclasses.dataclass
class Markers:
    """The nodes of a template that stand for a step between the batch and its micro-batches, by name.

    Attributes:
        slices: Each Split whose first output stands for the current micro-batch, with the dimension that it cuts.
        totals: Each Identity that stands for a reduction over the micro-batches.
        joins: Each ConcatV2 that stands for the micro-batches' values, laid end to end.
    """

    slices: dict[str, int] = dataclasses.field(default_factory=dict)
    totals: dict[str, Reduction] = dataclasses.field(default_factory=dict)
    joins: set[str] = dataclasses.field(default_factory=set)

    def combines(self, node: Node) -> bool:
        """Return whether a node's result is complete only after the last micro-batch."""
        return node.name in self.totals or node.name in self.joins

    def repeated_nodes(self, graph: Graph) -> set[Node]:
        """Return the nodes that give another value for each micro-batch."""
        found: set[Node] = set()
        for node in graph.nodes:
            if node.name in self.slices or (not self.combines(node) and _reads_any(node, found)):
                found.add(node)
        return found


class TemplateWriter(RankWriter):
    """Writes the template, from the plan of an axis that splits the batch into `count` parts."""

    def __init__(self, graph: Graph, plan: AxisPlan, count: int) -> None:
        self.markers = Markers()
        self._count = count
        self._unrounded: dict[Value, TensorHolder] = {}  # the fp32 tensors of totals that are in half precision
        super().__init__(graph, [MeshAxis(WORLD_GROUP, (tuple(range(count)),), plan)], rank=0, delayed=())
        self._refuse_reads_of_whole_batch()
        _make_shares_plain(self.graph)

    def _refuse_reads_of_whole_batch(self) -> None:
        """A micro-batch is finished before the next has run, so none can wait for a result of them all."""
        repeated = self.markers.repeated_nodes(self.graph)
        causes: dict[Node, Node] = {}  # for each node that needs all micro-batches, the first such node before it
        for node in self.graph.nodes:
            cause = next((causes[value.node] for value in node.operands if value.node in causes), None)
            if cause is not None and node in repeated:
                raise GraphError(
                    f"microbatches={self._count} cannot be used: {self._label(cause)} needs the whole batch, and "
                    f"{self._label(node)} needs its result for each micro-batch. Use microbatches=1"
                )
            if cause is not None or self.markers.combines(node) or node.is_assign:
                causes[node] = cause or node

    def _label(self, node: Node) -> str:
        return self._single_device_graph.values_by_name[self.origins[node.name]].node.label

    def _is_untouched(self, node: Node) -> bool:
        return super()._is_untouched(node) and not self._continues_totals(node)

    def _add_computation(self, node: Node, splits: Sequence[NodeSplit]) -> list[TensorHolder]:
        outputs = super()._add_computation(node, splits)
        if self._continues_totals(node):
            self._unrounded[node.outputs[0]] = outputs[0]
            return [as_dtype(outputs[0], node.type.dtype)]
        reduces_batch = any(split.label.reduction for split in splits)
        if reduces_batch and (total := self._total_before_rounding(outputs[0])) is not None:
            self._unrounded[node.outputs[0]] = total
        return outputs

    def _total_before_rounding(self, tensor: TensorHolder) -> TensorHolder | None:
        """Return the total over the micro-batches that a tensor holds in half precision, if there is one."""
        rounding = node_of(tensor)
        if tensor.data_type not in dtypes.HALVES or not rounding.traits.copies_input:
            return None
        source = first_input(rounding)
        return self._replay.tensor(source) if source.node.name in self.markers.totals else None

    def _continues_totals(self, node: Node) -> bool:
        """Return whether a node adds or reshapes totals, as for the gradient of a tied weight, and so stays in fp32.

        Ranks join their parts of a total before it is rounded, so rounding each term would cost a collective for each.
        """
        if splits_of(node, self._axes):
            return False
        if is_addition(node):
            return all(value in self._unrounded for value in node.operands)
        return node.traits.reshapes and first_input(node) in self._unrounded

    def _as_input_of(self, node: Node, value: Value, tensor: TensorHolder) -> TensorHolder:
        return self._unrounded.get(value, tensor) if self._continues_totals(node) else tensor

    def _only_part_needed(self, value: Value, axis: int) -> None:
        return None

    def _stores_part_of(self, constant: Value, wanted: Layout) -> bool:
        return False

    def _all_reduce(self, node: Node, axis: int, part: TensorHolder, reduction: Reduction) -> TensorHolder:
        total = ops.Identity(at_least_fp32(part))
        self.markers.totals[node_of(total).name] = reduction
        return total

    def _gather(self, value: Value, part: TensorHolder, axis: int, split: ValueSplit, reason: Reason) -> TensorHolder:
        joined = ops.ConcatV2([part] * self._count, split.dim)
        self.markers.joins.add(node_of(joined).name)
        return joined

    def _slice(self, tensor: TensorHolder, layout: Layout, wanted: Layout) -> TensorHolder:
        (split,) = wanted.values()
        first = ops.Split(split.dim, tensor, self._count, num_split=self._count)[0]
        self.markers.slices[node_of(first).name] = split.dim
        return first


def batch_seeds(template: Graph, markers: Markers) -> Mapping[Value, int]:
    """Return the values through which a micro-batch enters the template, each with its batch dimension."""
    return {node.outputs[0]: markers.slices[node.name] for node in template.nodes if node.name in markers.slices}


def _make_shares_plain(template: Graph) -> None:
    """The weight of a micro-batch's mean is an ordinary factor, since other schemes may put an all-reduce before it."""
    for node in template.nodes:
        if node.provenance.mean_share is not None:  # No other graph has this node yet, so it can still change.
            node.provenance = node.provenance.handed_on()


def _reads_any(node: Node, sources: set[Node]) -> bool:
    return any(value.node in sources for value in node.operands)
