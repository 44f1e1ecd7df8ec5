"""Writing one rank's graph from the plans of all axes.

This is right for any plan: wherever a node needs a value in another layout than it has, the value is gathered or
sliced. A poor plan therefore costs only time.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from graphsdk import ops
from graphsdk.analysis.labels import has_sharding_rule, shape
from graphsdk.analysis.linearity import is_addition
from graphsdk.builder import Replay, TensorHolder, node_of, remove_dead_nodes, value_of, with_provenance
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.placement import WHOLE, Placement
from graphsdk.ir.plan import Cause, Reason, holds_weight
from graphsdk.ops.hcom import Reduction
from graphsdk.ops.loss import cross_entropy_of_part
from graphsdk.ops.rules.tensors import as_dtype, known_shape
from graphsdk.transforms.shard import local
from graphsdk.transforms.shard.late_sums import Axes
from graphsdk.transforms.shard.mesh import (
    Layout,
    MeshAxis,
    NodeSplit,
    input_layout,
    output_layout,
    reads_known_shape,
    split_that_all_want,
    splits_of,
    with_hints,
)
from graphsdk.transforms.shard.splits import Intervals, ValueSplit
from graphsdk.transforms.shard.vocabulary import splits_classes

_REPLICATED: Layout = {}


class _Sum(NamedTuple):
    """A value whose ranks' parts are not joined yet."""

    parts: Mapping[Axes, TensorHolder]  # its terms, by the axes along which each is partial
    addends: Sequence[TensorHolder]  # its terms that are whole, such as a bias; they are added once, after the join
    product: Node  # the node that the plan names as the reason for the collective
    reduction: Reduction = "sum"


class RankWriter:
    """Writes the graph of one rank.

    Attributes:
        graph: The rank's graph.
        layouts: The layout of each value of the single-device graph.
        reasons: Why each collective was added, by the name of its node.
        weight_sources: For each weight that was added, the name of the single-device graph's weight.
        origins: For each node by name, the name of the single-device graph's node for which it was added.
    """

    def __init__(self, graph: Graph, axes: Sequence[MeshAxis], rank: int, delayed: Collection[Value]) -> None:
        """`delayed` are the values that their readers get as partial sums."""
        self.layouts: dict[Value, Layout] = {}
        self.reasons: dict[str, Reason] = {}
        self.weight_sources: dict[str, str] = {}
        self.origins: dict[str, str] = {}
        self._single_device_graph = graph
        self._axes = axes
        self._delayed = delayed
        self._sums: dict[Value, _Sum] = {}  # those of the delayed values
        # The splits that values have from a reduce-scatter, beside those of their nodes.
        self._scattered: dict[Value, dict[int, ValueSplit]] = {}
        # The rank's position along each axis.
        self._positions = [next(ranks.index(rank) for ranks in axis.ranks if rank in ranks) for axis in axes]
        # The tensors that hold each value, in each layout so far. The first is the one that others are made from.
        self._tensors: dict[Value, list[tuple[Layout, TensorHolder]]] = {}
        self._split_nodes = {node for axis in axes for node in axis.plan.node_splits}
        self._hinted_nodes = {value.node for axis in axes for value in axis.plan.hinted}
        self._replay = replay = Replay(graph)
        for axis in axes:
            if axis.group != WORLD_GROUP:
                replay.draft.declare_group(axis.group, axis.ranks)
        first_of_backward = next((node for node in graph.nodes if node.provenance.gradient_of is not None), None)
        for node in graph.nodes:
            if node is first_of_backward:
                self._forget_gathered_weights()
            node_count = len(replay.draft.nodes)
            if self._is_untouched(node):
                self._add_untouched(node)
            else:
                with replay.at(node):
                    self._add_node(node)
            self._record_origin(node, node_count)
        for value in graph.outputs:
            node_count = len(replay.draft.nodes)
            with replay.at(value.node):
                replay.values[value] = value_of(self._in_layout(value, {}, Cause.OUTPUT))
            self._record_origin(value.node, node_count)
        self.graph = remove_dead_nodes(replay.finish())

    def values_equal_along(self, axis: int) -> set[Value]:
        """Return the values of the rank's graph that are known to be the same on all ranks along an axis."""
        finished = (tensors for value, tensors in self._tensors.items() if value not in self._sums)
        return {value_of(tensor) for tensors in finished for layout, tensor in tensors if axis not in layout}

    def _record_origin(self, node: Node, earlier_count: int) -> None:
        for added in self._replay.draft.nodes[earlier_count:]:
            self.origins[added.name] = node.name

    def _is_untouched(self, node: Node) -> bool:
        """Return whether a node is the same on every rank as on a single device, as most constants are."""
        if node in self._split_nodes or node in self._hinted_nodes or node.is_input or node.is_variable:
            return False
        if not node.types or node.type.dtype in dtypes.BLOCKS:
            return False
        return not any(self.layouts[value] or value in self._sums for value in node.operands)

    def _add_untouched(self, node: Node) -> None:
        inputs = [value and value_of(self._tensors[value][0][1]) for value in node.inputs]
        copy = self._replay.copy(node, inputs=inputs)
        for value in node.outputs:
            self.layouts[value] = _REPLICATED
            self._tensors[value] = [(_REPLICATED, TensorHolder(self._replay.draft, copy, value.index))]
        if node.is_constant:
            self.weight_sources[node.name] = node.name

    def _forget_gathered_weights(self) -> None:
        for axis in self._axes:
            for value in axis.plan.gathered_for_each_pass & self._tensors.keys():
                del self._tensors[value][1:]

    def _add_node(self, node: Node) -> None:
        replay = self._replay
        splits = splits_of(node, self._axes)
        layouts = [output_layout(splits, index) for index in range(len(node.types))]
        if node.is_constant:
            layouts = [with_hints(node.outputs[0], layouts[0], self._axes)]
        if node.is_constant or node.is_variable:
            outputs = [self._add_weight(node, layouts[0], keeps_name=True)]
        elif node.is_input:
            outputs = [replay.tensor(replay.copy(node, attrs={**node.attrs, "replicated": True}).outputs[0])]
        elif reads_known_shape(node) and self.layouts[node.input("x")]:
            outputs = [ops.Cast(replay.sizes(shape(node.input("x"))), dst_type=node.type.dtype)]
        else:
            outputs = self._add_computation(node, splits)

        for value, own_layout, tensor in zip(node.outputs, layouts, outputs, strict=True):
            layout = {**own_layout, **self._scattered.get(value, {})}
            self.layouts[value] = layout
            self._tensors[value] = [(layout, tensor)]
            if node in self._hinted_nodes and (hinted := with_hints(value, layout, self._axes)) != layout:
                self._tensors[value].insert(0, (hinted, self._in_layout(value, hinted, Cause.HINT)))
                self.layouts[value] = hinted
        replay.replace(node, outputs)

    def _add_computation(self, node: Node, splits: Sequence[NodeSplit]) -> list[TensorHolder]:
        """Add this rank's part of a node that computes, and return its outputs."""
        cause = Cause.NEEDED_WHOLE if has_sharding_rule(node) else Cause.NO_RULE
        inputs: list[Value | None] = []
        for index, value in enumerate(node.inputs):
            if value is None or (value in self._sums and not node.traits.reads_only_shape):
                inputs.append(None)
            else:
                tensor = self._in_layout(value, input_layout(splits, index), cause, node.op.name)
                inputs.append(value_of(self._as_input_of(node, value, tensor)))
        for split in splits:
            if splits_classes(node, split.label):
                return self._add_cross_entropy(node, inputs, split)
        for axis, planned in splits:
            if planned.fusion is not None and planned.fusion.cuts:
                sizes = planned.of_input(*node.input_indexes("x")).own_sizes(self._positions[axis])
                return local.add_uneven_split(self._replay, node, inputs, sizes)
        if any(split.label.reduction for split in splits):
            total = self._add_partial_result(node, inputs, splits)
        elif node.traits.reads_only_shape or self._sums.keys().isdisjoint(node.operands):
            return self._add_part(node, inputs, splits, self._replay.copy)
        elif is_addition(node):
            total = self._add_addition_of_sums(node, inputs)
        else:
            total = self._add_linear_step(node, inputs, splits)
        if node.outputs[0] not in self._delayed:
            return [self._join(node.outputs[0], total)]
        self._sums[node.outputs[0]] = total
        return list(total.parts.values())[:1]  # Only its shape is read.

    def _as_input_of(self, node: Node, value: Value, tensor: TensorHolder) -> TensorHolder:
        """Return what a node reads of a value, given the tensor that holds it in the right layout."""
        return tensor

    def _row_count(self, node: Node) -> TensorHolder | None:
        """Return the size of the first dimension of the rank's part of a node, if only the run can tell it."""
        return None

    def _add_part(
        self, node: Node, inputs: Sequence[Value | None], splits: Sequence[NodeSplit], add_like: Callable[..., Node]
    ) -> list[TensorHolder]:
        own_parts = [(split.label, split.intervals[self._positions[split.axis]]) for split in splits]
        return local.add_part(self._replay, add_like, node, inputs, own_parts, self._row_count(node))

    def _add_partial_result(self, node: Node, inputs: list[Value | None], splits: Sequence[NodeSplit]) -> _Sum:
        """Add this rank's part of a node that is split along a dimension that it reduces."""
        addends = []
        for port in node.traits.addends.get(0, ()):
            for index in node.input_indexes(port):
                addends.append(self._replay.tensor(cast(Value, inputs[index])))
                inputs[index] = None
        if _needs_fp32_parts(node, [self._axes[split.axis] for split in splits if split.label.reduction]):
            self._widen_summed_input(node, inputs)
        (part,) = self._add_part(node, inputs, splits, self._replay.copy)
        reductions = [split for split in splits if split.label.reduction]
        reduction = cast(Reduction, reductions[0].label.reduction)
        for split in reductions:
            part = self._counted_once(split, part, reduction)
        return _Sum({frozenset(split.axis for split in reductions): part}, addends, node, reduction)

    def _take_sum(self, node: Node, value: Value) -> _Sum:
        """Return a delayed value as its only reader needs it."""
        total = self._sums[value]
        return total._replace(
            parts={axes: self._as_input_of(node, value, part) for axes, part in total.parts.items()},
            addends=[self._as_input_of(node, value, addend) for addend in total.addends],
        )

    def _add_addition_of_sums(self, node: Node, inputs: Sequence[Value | None]) -> _Sum:
        sums = [self._take_sum(node, value) for value in node.operands if value in self._sums]
        parts: dict[Axes, TensorHolder] = {}
        for total in sums:
            for axes, part in total.parts.items():
                with with_provenance(adds_parts=True):
                    parts[axes] = parts[axes] + part if axes in parts else part
        addends = [addend for total in sums for addend in total.addends]
        addends += [self._replay.tensor(value) for value in inputs if value is not None]
        return _Sum(parts, addends, sums[0].product if len(sums) == 1 else node)

    def _add_linear_step(self, node: Node, inputs: Sequence[Value | None], splits: Sequence[NodeSplit]) -> _Sum:
        """Apply a node to each term of its delayed input."""
        value = next(value for value in node.operands if value in self._sums)
        total = self._take_sum(node, value)
        # The first copy keeps the node's name.
        ways_to_add = itertools.chain([self._replay.copy], itertools.repeat(self._replay.add_like))

        def step(term: TensorHolder) -> TensorHolder:
            own_inputs = [value_of(term) if old == value else new for old, new in zip(node.inputs, inputs, strict=True)]
            return self._add_part(node, own_inputs, splits, next(ways_to_add))[0]

        parts = {axes: step(part) for axes, part in total.parts.items()}
        # Only a reshape that keeps the last dimension comes after a bias, which therefore stays as it is.
        is_bias = [len(known_shape(addend)) <= 1 < len(shape(value)) for addend in total.addends]
        addends = [addend if stays else step(addend) for addend, stays in zip(total.addends, is_bias, strict=True)]
        return total._replace(parts=parts, addends=addends)

    def _add_cross_entropy(self, node: Node, inputs: Sequence[Value | None], split: NodeSplit) -> list[TensorHolder]:
        features, labels = (self._replay.tensor(value) for value in inputs if value)
        class_count = int(split.label.units)
        classes = range(*split.intervals[self._positions[split.axis]].bounds(class_count))

        def all_reduce(part: TensorHolder, reduction: Reduction) -> TensorHolder:
            return self._all_reduce(node, split.axis, self._counted_once(split, part, reduction), reduction)

        return list(cross_entropy_of_part(features, labels, classes, class_count, all_reduce))

    def _widen_summed_input(self, node: Node, inputs: list[Value | None]) -> None:
        """Cast the input that a sum adds up, or the left operand of a product, to fp32. The result follows it."""
        (index,) = node.input_indexes("x1" if node.traits.matmul else "x")
        if (value := inputs[index]) is not None:
            with with_provenance(only_moves=True):
                inputs[index] = value_of(as_dtype(self._replay.tensor(value), dtypes.FP32))

    def _join(self, value: Value, total: _Sum) -> TensorHolder:
        """Join the ranks' parts of a value. If each needs only its own slice, it gets no more than that."""
        for axis in sorted({axis for axes in total.parts for axis in axes}):
            if (needed := self._only_part_needed(value, axis)) is not None:
                self._scattered.setdefault(value, {})[axis] = needed
        scattered = self._scattered.get(value, {})
        terms = []
        for axes, part in total.parts.items():
            part = self._part_to_add(part, value, scattered.keys() - axes)
            for axis in sorted(axes & scattered.keys()):
                part = self._reduce_scatter(value, part, axis, total)
            for axis in sorted(axes - scattered.keys()):
                part = self._all_reduce(total.product, axis, part, total.reduction)
            terms.append(part)
        terms += [self._part_to_add(addend, value, scattered) for addend in total.addends]
        return as_dtype(functools.reduce(operator.add, terms), value.type.dtype)

    def _reduce_scatter(self, value: Value, part: TensorHolder, axis: int, total: _Sum) -> TensorHolder:
        dim, intervals, _ = self._scattered[value][axis]
        with with_provenance(only_moves=True):
            blocks = local.blocks_to_scatter(part, dim, intervals)
        block = ops.HcomReduceScatter(blocks, total.reduction, self._axes[axis].group, len(intervals))
        self.reasons[node_of(block).name] = Reason(Cause.OWN_PARTS, total.product.name)
        with with_provenance(only_moves=True):
            return local.without_padding(block, dim, intervals[self._positions[axis]].size(shape(value)[dim]))

    def _all_reduce(self, node: Node, axis: int, part: TensorHolder, reduction: Reduction) -> TensorHolder:
        result = ops.HcomAllReduce(part, reduction, self._axes[axis].group)
        self.reasons[node_of(result).name] = Reason(Cause.PARTIAL_RESULTS, node.name)
        return result

    def _counted_once(self, split: NodeSplit, partial: TensorHolder, reduction: Reduction) -> TensorHolder:
        """A rank that repeats an earlier one's work brings zeros to a sum."""
        position = self._positions[split.axis]
        repeats_earlier_rank = split.intervals.index(split.intervals[position]) != position
        return ops.ZerosLike(partial) if reduction == "sum" and repeats_earlier_rank else partial

    def _only_part_needed(self, value: Value, axis: int) -> ValueSplit | None:
        """Return the split that a reduce-scatter along an axis should give a value, or None for an all-reduce."""
        needed = split_that_all_want(self._single_device_graph, value, self._axes, axis)
        if needed is None or needed.segments:
            return None
        layout = {**output_layout(splits_of(value.node, self._axes), 0), **self._scattered.get(value, {})}
        is_split_already = any(own.dim == needed.dim for own in layout.values())
        return None if is_split_already else needed

    def _part_to_add(self, addend: TensorHolder, value: Value, axes: Iterable[int]) -> TensorHolder:
        """Return what a rank adds of a term to a value that is scattered along these axes. A term may broadcast."""
        for axis in sorted(axes):
            dim, intervals, _ = self._scattered[value][axis]
            sizes = known_shape(addend)
            own_dim = dim - len(shape(value)) + len(sizes)
            if own_dim >= 0 and sizes[own_dim] != 1:
                with with_provenance(only_moves=True):
                    addend = local.slice_of(addend, own_dim, intervals[self._positions[axis]])
        return addend

    def _add_weight(self, node: Node, layout: Layout, *, keeps_name: bool) -> TensorHolder:
        """Add this rank's part of a constant or a variable. A second layout of a constant needs a new name."""
        replay = self._replay
        weight = node.attrs["value"]
        own = Placement(tuple(split.held_at(self._positions[axis], weight.shape) for axis, split in layout.items()))
        placement = (node.placement or WHOLE).then(own) if layout else node.placement
        weight = own.part_of(weight)
        if keeps_name:
            attrs = {**node.attrs, "value": weight}
            if node.is_variable:
                attrs["replicated"] = not layout
            tensor = replay.tensor(replay.copy(node, attrs=attrs, placement=placement).outputs[0])
        else:
            tensor = replay.draft.constant(weight, name=replay.draft.fresh_name(node.name), placement=placement)
        self.weight_sources[node_of(tensor).name] = node.name
        return tensor

    def _in_layout(self, value: Value, wanted: Layout, cause: Cause, reader: str = "") -> TensorHolder:
        """Return the value in a layout. If it must be gathered for that, `cause` and `reader` say why."""
        for layout, tensor in self._tensors[value]:
            if layout == wanted:
                return tensor
        layout, tensor = self._tensors[value][0]
        kept = {axis: split for axis, split in layout.items() if split == wanted.get(axis)}
        if value.node.is_constant and self._stores_part_of(value, wanted):
            tensor = self._add_weight(value.node, wanted, keeps_name=False)
        elif value.node.is_constant and value.node.attrs["value"].dtype in dtypes.BLOCKS:
            raise GraphError(
                f"the hint for {value.node.name!r} cannot be followed: {reader or 'an output'} needs it split in "
                "another way, and a quantized weight cannot be moved in a run; change that hint, or those around it"
            )
        elif kept == wanted:
            for axis, split in layout.items():
                if axis not in kept:
                    tensor = self._gather(value, tensor, axis, split, Reason(cause, value.node.name, reader))
        elif kept == layout:
            tensor = self._slice(tensor, layout, wanted)
        else:
            tensor = self._slice(self._in_layout(value, kept, cause, reader), kept, wanted)
        self._tensors[value].append((wanted, tensor))
        return tensor

    def _stores_part_of(self, constant: Value, wanted: Layout) -> bool:
        """Return whether a rank may store this layout of a constant too. A weight is held only as its hint says."""
        return not holds_weight(constant.node) or with_hints(constant, wanted, self._axes) == wanted

    def _gather(self, value: Value, part: TensorHolder, axis: int, split: ValueSplit, reason: Reason) -> TensorHolder:
        def gathered(own: TensorHolder, size: Dim, intervals: Intervals) -> TensorHolder:
            self.reasons[self._replay.draft.fresh_name(ops.HcomAllGather.name)] = reason  # the name that it will get
            return local.gather(own, split.dim, size, intervals, self._axes[axis].group)

        with with_provenance(only_moves=True):
            if not split.segments:
                return gathered(part, shape(value)[split.dim], split.intervals)
            pieces = local.cut(part, split.dim, split.own_sizes(self._positions[axis]))
            segments = [gathered(own, *segment) for own, segment in zip(pieces, split.segments, strict=True)]
            return ops.ConcatV2(segments, split.dim)

    def _slice(self, tensor: TensorHolder, layout: Layout, wanted: Layout) -> TensorHolder:
        """Take this rank's part along each axis that `wanted` splits and `layout` does not."""
        for axis, split in wanted.items():
            if axis not in layout:
                with with_provenance(only_moves=True):
                    tensor = local.part_of(tensor, split, self._positions[axis])
        return tensor


def _needs_fp32_parts(node: Node, axes: Sequence[MeshAxis]) -> bool:
    """Return whether the ranks' parts of a sum stay in fp32 until they are joined, as the terms do on one device.

    In fp16 a part can overflow where the whole does not. bf16 has the range of fp32, so its products, which make up
    most of a model's traffic, are sent as they are.
    """
    if node.traits.matmul or (node.traits.grouped and node.traits.weight_ports):
        return node.type.dtype is dtypes.FP16 and not all(axis.plan.sums_in_fp16 for axis in axes)
    return node.type.dtype in dtypes.HALVES and node.traits.sums_elements
