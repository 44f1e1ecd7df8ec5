"""ZeRO: the ranks that would hold the same weight each keep a slice of its optimiser's state, gradient or value.

Only the plan changes. The reduce-scatters and all-gathers follow from it, as they do wherever a value is wanted in
another layout than it has.
"""

from collections.abc import Collection, Iterable

from graphsdk.analysis.labels import shape
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.ir.plan import holds_weight
from graphsdk.transforms.shard.costs import element_count
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.propagation import Propagation
from graphsdk.transforms.shard.splits import ValueSplit, rank_intervals


def weights_to_split(graph: Graph, phases: Phases, stage: int) -> list[Node]:
    """Return the trained variables, and for stage 3 also the frozen ones and the constant matrices."""
    if stage < 3:
        return list(phases.trained)
    frozen = [node for node in graph.nodes if holds_weight(node) and node not in phases.assigns]
    for node in frozen:
        if node.type.dtype in dtypes.BLOCKS:
            raise GraphError(
                f"zero=3 gathers each weight before its use, but {node.label} is quantized and cannot be moved in a "
                "run; use tp or pp to split it"
            )
    floats = [node for node in frozen if node.type.dtype in dtypes.FLOATS]
    return [*phases.trained, *(node for node in floats if node.is_variable or len(node.type.sizes) > 1)]


def split_weights(
    propagation: Propagation,
    phases: Phases,
    weights: Iterable[Node],
    delayed: Collection[Value],
    *,
    stage: int,
    rank_count: int,
) -> None:
    """Extend the plan of the axis along which these weights have replicas.

    `delayed` are the values that are read as partial sums, so that the nodes which read them stay whole.
    """
    weights = list(weights)
    whole_weights = set(phases.trained)

    def may_split(node: Node) -> bool:
        if node.is_variable:
            return node in phases.assigns and node not in whole_weights
        is_delayed = any(value in delayed for value in node.operands)
        return not (is_delayed or node.is_constant or node.is_input or phases.applies_weight(node))

    def follows_weight(node: Node) -> bool:
        """A node that is split must not make more to be gathered, as a BroadcastTo would."""
        is_in_model = node in phases.from_feeds and node not in phases.update
        largest = max(map(element_count, node.operands))
        return may_split(node) and not is_in_model and all(element_count(own) <= largest for own in node.outputs)

    for weight in weights:
        split = _slices_of(propagation, weight.outputs[0], rank_count)
        if split is None:
            continue
        if stage == 3:
            propagation.split_to_give(weight.outputs[0], split)
            if weight.is_constant:
                propagation.plan.hinted[weight.outputs[0]] = split
        for assign in phases.assigns.get(weight, ()):
            ends = propagation.pull(assign.input("value"), split, may_split)
            # A gradient is scattered, so its other readers, such as its norm, get slices too.
            propagation.splits.update((value, own) for value, own in ends.items() if value.node in phases.from_feeds)
    propagation.forward(follows_weight)
    propagation.split_assigns(phases.assigns)
    if stage == 3:
        from_weights = (value for value in propagation.splits if value.node not in phases.from_feeds)
        propagation.plan.gathered_for_each_pass.update(from_weights)


def _slices_of(propagation: Propagation, weight: Value, rank_count: int) -> ValueSplit | None:
    """Choose a dimension that no other axis splits: the first that divides evenly, or else the longest."""
    taken = propagation.dims_split_by_others(weight)
    sizes = {dim: int(size) for dim, size in enumerate(shape(weight)) if dim not in taken and int(size) >= rank_count}
    if not sizes:
        return None
    even = [dim for dim, size in sizes.items() if size % rank_count == 0]
    dim = even[0] if even else max(sizes, key=sizes.__getitem__)
    return ValueSplit(dim, rank_intervals(sizes[dim], 1, rank_count))
