"""Sequence parallelism: what tensor parallelism leaves whole, such as norms and residuals, is split by the sequence.

It starts where the ranks' parts of a sum are joined, which then takes a reduce-scatter. It ends at the next node that
tensor parallelism splits, whose input then takes an all-gather.
"""

from collections.abc import Collection, Sequence

from graphsdk.analysis.labels import shape
from graphsdk.analysis.linearity import first_input, is_addition, is_product
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.transforms.shard.rearranging import element_readers
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.propagation import Labels, Propagation
from graphsdk.transforms.shard.splits import AxisPlan, ValueSplit, rank_intervals


def split_sequence(
    graph: Graph,
    phases: Phases,
    labels: Labels,
    plan: AxisPlan,
    other_plans: Sequence[AxisPlan],
    delayed: Collection[Value],
    tp: int,
) -> None:
    """Extend the plan of the tensor-parallel axis. `delayed` are the values that are read as partial sums."""
    propagation = Propagation(graph, labels, plan, other_plans)
    sums = {node: _where_joined(graph, plan, node.outputs[0], delayed) for node in _partial_sums(phases, plan)}
    # A loss can have sums with a number for each token, which are no part of the residual stream.
    least_rank = 3 if any(len(shape(value)) > 2 for value in sums.values()) else 2
    for node, value in sums.items():
        is_residual = len(shape(value)) >= (2 if is_product(node) else least_rank)
        if is_residual and (split := _by_sequence(propagation, value, tp)):
            propagation.splits[value] = split
    if not propagation.splits:
        raise GraphError(
            f"sequence_parallel finds nothing to split: it needs sums over the tp={tp} ranks that are [batch, length, "
            f"width], with a length of at least {tp}; leave it out"
        )

    seeds = {value.node for value in propagation.splits}
    by_tensor = set(plan.node_splits)

    def may_split(node: Node) -> bool:
        is_hinted = any(value in plan.hinted for value in node.outputs)
        return not (node in seeds or node in phases.update or is_hinted or any(own in delayed for own in node.operands))

    propagation.forward(may_split)
    for node in reversed(graph.nodes):
        is_split_copy = node in plan.node_splits and node not in by_tensor and node.traits.copies_input
        if is_split_copy and _is_gathered_twice(propagation, node):
            propagation.unsplit(node)
    # The nodes before the first sum, such as the first norm, are split only if that takes no further collective.
    split_by_sequence = plan.node_splits.keys() - by_tensor
    propagation.backward(lambda node: may_split(node) and _is_read_by(graph, node, split_by_sequence))


def _partial_sums(phases: Phases, plan: AxisPlan) -> list[Node]:
    reduced = (node for node, splits in plan.node_splits.items() if any(own.label.reduction for own in splits))
    return [node for node in reduced if node in phases.activations and node not in phases.update]


def _where_joined(graph: Graph, plan: AxisPlan, value: Value, delayed: Collection[Value]) -> Value:
    """Follow a partial sum to its join, and on to where its tokens, if they were flattened, are a batch again."""
    while True:
        readers = element_readers(graph, value)
        reader = readers[0] if len(readers) == 1 else None
        if reader is None or reader in plan.node_splits:
            return value
        is_flat = len(shape(value)) == 2 and (reader.traits.reshapes or is_addition(reader))
        if value not in delayed and not (is_flat and _unflattens(graph, reader)):
            return value
        value = reader.outputs[0]


def _unflattens(graph: Graph, node: Node) -> bool:
    """Return whether a node, or the only reader after some additions, gives a matrix more dimensions."""
    while is_addition(node) and len(shape(node.outputs[0])) == 2:
        readers = graph.users[node.outputs[0]]
        if len(readers) != 1 or readers[0] is None:
            return False
        node = readers[0]
    return node.traits.reshapes and len(shape(node.outputs[0])) > 2


def _by_sequence(propagation: Propagation, value: Value, tp: int) -> ValueSplit | None:
    """Return the split of the last dimension before the width that no other axis splits, if it is long enough."""
    free_dims = set(range(len(shape(value)) - 1)) - propagation.dims_split_by_others(value)
    if not free_dims:
        return None
    size = shape(value)[max(free_dims)]
    count = int(size) if dims.is_static(size) else tp
    return ValueSplit(max(free_dims), rank_intervals(count, 1, tp)) if count >= tp else None


def _is_gathered_twice(propagation: Propagation, copy: Node) -> bool:
    """Return whether all readers need a copy whole, and some other reader needs its original whole too."""
    is_read_in_parts = any(propagation.wanted_by_readers(copy.outputs[0]))
    return not is_read_in_parts and None in propagation.wanted_by_readers(first_input(copy))


def _is_read_by(graph: Graph, node: Node, readers: Collection[Node]) -> bool:
    return any(reader in readers for reader in graph.users[node.outputs[0]])
