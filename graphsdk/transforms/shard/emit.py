"""Writing one rank's graph from the plans of all axes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder, node_of, remove_dead_nodes, value_of, with_provenance
from graphsdk.ir import Node, Placement, SplitDimension, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.transforms.shard import local
from graphsdk.transforms.shard.labels import NodeLabel, has_sharding_rule, shape
from graphsdk.transforms.shard.planner import AxisPlan, Spans, Split

Layout = Mapping[int, Split]  # by axis; along the others the value is whole
Cut = tuple[int, NodeLabel, Spans]  # the axis, what is cut along it, and who has which part


class Axis(NamedTuple):
    group: str
    ranks: RankSets
    plan: AxisPlan


class RankWriter:
    def __init__(self, graph: Graph, axes: Sequence[Axis], rank: int) -> None:
        self.axes = axes
        self.position = [next(ranks.index(rank) for ranks in axis.ranks if rank in ranks) for axis in axes]
        self.replay = Replay(graph)
        self.layouts: dict[Value, Layout] = {}
        self.forms: dict[Value, list[tuple[Layout, TensorHolder]]] = {}
        self.reasons: dict[str, str] = {}  # for each collective that this adds
        for axis in axes:
            if axis.group != WORLD_GROUP:
                self.replay.draft.declare_group(axis.group, axis.ranks)
        for node in graph.nodes:
            with self.replay.at(node):
                self.add(node)
        for value in graph.outputs:
            with self.replay.at(value.node):
                self.replay.values[value] = value_of(self.fetch(value, {}, "it is an output"))
        self.graph = remove_dead_nodes(self.replay.finish())

    def add(self, node: Node) -> None:
        replay = self.replay
        cuts = [(at, *cut) for at, axis in enumerate(self.axes) for cut in axis.plan.cuts.get(node, ())]
        layouts: list[Layout] = [
            {at: (label.outputs[index], spans) for at, label, spans in cuts if index in label.outputs}
            for index in range(len(node.types))
        ]
        if node.is_constant or node.is_variable:
            layouts = [self.pinned(node.outputs[0], layouts[0]) if node.is_constant else layouts[0]]
            outputs = [self.weight(node, layouts[0], is_first=True)]
        elif node.is_input:
            outputs = [replay.tensor(replay.copy(node, attrs={**node.attrs, "replicated": True}).outputs[0])]
        elif (
            node.traits.reads_only_shape and self.layouts[node.operands[0]] and None not in (node.type.known or [None])
        ):
            outputs = [ops.Cast(replay.sizes(shape(node.inputs[0])), dst_type=node.type.dtype)]
        else:
            outputs = self.compute(node, cuts)
        for value, layout, tensor in zip(node.outputs, layouts, outputs, strict=True):
            self.layouts[value], self.forms[value] = layout, [(layout, tensor)]
            if not (node.is_variable or node.is_assign) and (wanted := self.pinned(value, layout)) != layout:
                self.forms[value].insert(0, (wanted, self.fetch(value, wanted, "a hint asks for it")))
                self.layouts[value] = wanted
        replay.replace(node, [value_of(tensor) for tensor in outputs])

    def compute(self, node: Node, cuts: Sequence[Cut]) -> list[TensorHolder]:
        """This rank's part of the node's outputs."""
        why = f"{node.op.name} {'needs it whole' if has_sharding_rule(node) else 'has no rule for splitting'}"
        inputs: list[Value | None] = []
        for index, value in enumerate(node.inputs):
            layout = {at: (label.inputs[index], spans) for at, label, spans in cuts if index in label.inputs}
            inputs.append(None if value is None else value_of(self.fetch(value, layout, why)))
        own_cuts = [(label, spans[self.position[at]]) for at, label, spans in cuts]
        reductions = [cut for cut in cuts if cut[1].reduction]
        if not reductions:
            return local.add_part(self.replay, self.replay.copy, node, inputs, own_cuts)

        addends = []  # They are added once, after the ranks' parts are joined.
        for index in (index for port in node.traits.addends.get(0, ()) for index in node.input_indexes(port)):
            addends.append(inputs[index])
            inputs[index] = None
        if inputs[0] is not None and _needs_fp32_parts(node):
            with with_provenance(only_moves=True):
                inputs[0] = value_of(as_dtype(self.replay.tensor(inputs[0]), dtypes.FP32))
        (result,) = local.add_part(self.replay, self.replay.copy, node, inputs, own_cuts)
        for at, label, spans in reductions:
            if label.reduction == "sum" and spans.index(spans[self.position[at]]) != self.position[at]:
                result = ops.ZerosLike(result)  # An earlier rank has the same part.
            result = ops.HcomAllReduce(result, label.reduction, self.axes[at].group)  # type: ignore[arg-type]
            self.reasons[node_of(result).name] = f"joins the parts of {node.name}"
        for addend in filter(None, addends):
            result = result + self.replay.tensor(addend)
        return [as_dtype(result, node.type.dtype)]

    def pinned(self, value: Value, layout: Layout) -> Layout:
        pins = {at: axis.plan.pins[value] for at, axis in enumerate(self.axes) if value in axis.plan.pins}
        return {at: placement for at, placement in {**layout, **pins}.items() if placement is not None}

    def weight(self, node: Node, layout: Layout, is_first: bool = False) -> TensorHolder:
        weight, splits = node.attrs["value"], []
        for at, (dim, spans) in layout.items():
            start, stop = spans[self.position[at]].bounds(weight.shape[dim])
            splits.append(SplitDimension(dim, weight.shape[dim], ((start, stop),)))
            weight = weight.part(dim, start, stop)
        attrs = {**node.attrs, "value": weight}
        if node.is_variable:
            attrs["replicated"] = not layout
        placement = Placement(tuple(splits)) if splits else None
        if not is_first:
            return self.replay.draft.constant(weight, name=self.replay.draft.fresh_name(node.name), placement=placement)
        return self.replay.tensor(self.replay.copy(node, attrs=attrs, placement=placement).outputs[0])

    def fetch(self, value: Value, wanted: Layout, why: str) -> TensorHolder:
        """The value in this layout, moved there if need be."""
        for layout, tensor in self.forms[value]:
            if layout == wanted:
                return tensor
        layout, tensor = self.forms[value][0]
        if value.node.is_constant:
            tensor = self.weight(value.node, wanted)
        elif surplus := [at for at in layout if layout[at] != wanted.get(at)]:
            kept = {at: placement for at, placement in layout.items() if at not in surplus}
            if kept != wanted:
                tensor = self.cut(self.fetch(value, kept, why), kept, wanted)
            for at in surplus if kept == wanted else ():
                dim, spans = layout[at]
                self.reasons[self.replay.draft.fresh_name("HcomAllGather")] = f"gathers {value.node.name}: {why}"
                with with_provenance(only_moves=True):
                    tensor = local.gather(tensor, dim, shape(value)[dim], spans, self.axes[at].group)
        else:
            tensor = self.cut(tensor, layout, wanted)
        self.forms[value].append((wanted, tensor))
        return tensor

    def cut(self, tensor: TensorHolder, layout: Layout, wanted: Layout) -> TensorHolder:
        for at, (dim, spans) in wanted.items():
            if at not in layout:
                with with_provenance(only_moves=True):
                    tensor = local.slice_of(tensor, dim, spans[self.position[at]])
        return tensor


def _needs_fp32_parts(node: Node) -> bool:
    """Whether the ranks' parts of a sum stay in fp32 until they are joined, as the terms do on one device.

    In fp16 a part can overflow where the whole does not. bf16 has the range of fp32, so its products, which make up
    most of a model's traffic, are sent as they are.
    """
    if node.traits.matmul:
        return node.type.dtype is dtypes.FP16
    return node.type.dtype in dtypes.HALVES and node.traits.sums_elements
