"""Choosing where the ranks' parts of a sum are joined, so that the fewest elements have to be sent.

Each rank can take a linear step on its own part. That pays in three cases:

- Several partial sums are added up, as the gradients from Q, K and V are. They then share one collective.
- A later value is smaller. A layer of experts gives a row for each token and each of its experts, and then adds up
  each token's rows.
- A gradient is summed over micro-batches, and joined once after the last.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.labels import shape
from graphsdk.analysis.linearity import is_addition, is_product, is_zeros, linear_inputs
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.transforms.fixed_point.accumulators import passes_accumulator
from graphsdk.transforms.shard.costs import element_count
from graphsdk.transforms.shard.mesh import MeshAxis, input_layout, output_layout, split_that_all_want, splits_of
from graphsdk.transforms.shard.rearranging import element_readers

Axes = frozenset[int]


class _Partial(NamedTuple):
    """What a value would consist of, if no sum before it were joined yet."""

    terms: frozenset[Axes]  # For each of these sets of axes, it has a term that is partial along them.
    broadcast_rank: int | None  # the most dimensions of a term that broadcasts, such as a bias, if it has one
    may_be_fixed: bool  # `fixed_point` could convert it, and then rounds each sum once, wherever it is joined.


def delayed_values(graph: Graph, axes: Sequence[MeshAxis], accumulations: Mapping[str, int]) -> set[Value]:
    """Return the values that their only reader gets as partial sums.

    `accumulations` has, by name, the nodes that add up micro-batches, each with the number of those.
    """
    partials: dict[Value, _Partial] = {}
    sources: dict[Value, list[Value]] = {}
    least_traffic: dict[Value, float] = {}
    worth_a_delay: set[Value] = set()
    planned = (item for axis in axes for item in axis.plan.node_splits.items())
    reducing = {node for node, splits in planned for split in splits if split.label.reduction}
    for node in graph.nodes:
        if len(node.types) != 1 or node.type.dtype not in dtypes.FLOATS or node.type.shape is None:
            continue
        value = node.outputs[0]
        if node in reducing:
            if (partial := _partial_result(node, axes)) is not None:
                partials[value] = partial
                least_traffic[value] = _traffic(graph, value, partial, axes)
            continue
        passed = [own for own in node.operands if own in partials and _can_take(graph, node, own, partials[own], axes)]
        if not passed:
            continue
        if not is_addition(node):  # The product of two parts would be wrong, so only one factor stays partial.
            passed = [max(passed, key=element_count)]
        sources[value] = passed
        partials[value] = _combined(node, {own: partials[own] for own in passed})
        here = _traffic(graph, value, partials[value], axes)
        earlier = sum(least_traffic[own] for own in passed) * accumulations.get(node.name, 1)
        least_traffic[value] = min(here, earlier)
        if here < earlier:
            worth_a_delay.add(value)

    delayed: set[Value] = set()
    for value in reversed(sources):
        if value in delayed or value in worth_a_delay:
            delayed.update(sources[value])
    return delayed


def _partial_result(node: Node, axes: Sequence[MeshAxis]) -> _Partial | None:
    """Describe the result of a node that is split along a dimension that it reduces, if that reduction is a sum."""
    reductions = [split for split in splits_of(node, axes) if split.label.reduction]
    if any(split.label.reduction != "sum" for split in reductions):
        return None
    biases = [value for port in node.traits.addends.get(0, ()) for value in node.input_list(port)]
    return _Partial(
        terms=frozenset({frozenset(split.axis for split in reductions)}),
        broadcast_rank=max((len(shape(bias)) for bias in biases), default=None),
        may_be_fixed=not node.traits.weight_ports or bool(node.traits.addends),
    )


def _combined(node: Node, passed: Mapping[Value, _Partial]) -> _Partial:
    whole_terms = [value for value in node.operands if value not in passed] if is_addition(node) else []
    ranks = [len(shape(value)) for value in whole_terms if shape(value) != node.type.shape]
    ranks += [partial.broadcast_rank for partial in passed.values() if partial.broadcast_rank is not None]
    return _Partial(
        terms=frozenset(term for partial in passed.values() for term in partial.terms),
        broadcast_rank=max(ranks, default=None),
        may_be_fixed=all(partial.may_be_fixed for partial in passed.values()),
    )


def _traffic(graph: Graph, value: Value, partial: _Partial, axes: Sequence[MeshAxis]) -> float:
    """Return what joining a value sends. A reduce-scatter sends half as much as an all-reduce."""
    shares = (0.5 if split_that_all_want(graph, value, axes, axis) else 1 for term in partial.terms for axis in term)
    return element_count(value) * sum(shares)


def _can_take(graph: Graph, node: Node, value: Value, partial: _Partial, axes: Sequence[MeshAxis]) -> bool:
    """Return whether a node can work on the ranks' parts of one of its inputs."""
    readers = element_readers(graph, value)
    if readers != [node] or any(value in axis.plan.hinted for axis in axes):
        return False
    splits = splits_of(node, axes)
    if any(split.axis in term for split in splits for term in partial.terms):
        return False
    if input_layout(splits, node.inputs.index(value)) != output_layout(splits_of(value.node, axes), 0):
        return False
    if node.type.dtype.itemsize < value.type.dtype.itemsize:  # A part can overflow where the whole does not.
        return False
    if is_addition(node):
        return shape(value) == node.type.shape
    if partial.broadcast_rank is not None and not _only_regroups_rows(node, value, partial.broadcast_rank):
        return False
    has_fp32_parts = value.type.dtype is dtypes.FP16 and not all(axis.plan.sums_in_fp16 for axis in axes)
    if partial.may_be_fixed or has_fp32_parts:
        return passes_accumulator(node) and node.traits.copies_input
    return _is_linear_in(node, value)


def _only_regroups_rows(node: Node, value: Value, bias_rank: int) -> bool:
    """Return whether a node is a reshape after which a bias can be added just as well as before it."""
    old, new = shape(value), shape(node.outputs[0])
    return node.traits.reshapes and bias_rank <= 1 < min(len(old), len(new)) and old[-1] == new[-1]


def _is_linear_in(node: Node, value: Value) -> bool:
    """Return whether a node is linear in a value, given that each of its other operands is whole."""
    if is_product(node):  # In fixed point, that would change where a product is rounded.
        return False
    for indexes in linear_inputs(node.outputs[0]):
        others = [other for index in indexes if (other := node.inputs[index]) and other != value]
        if len(others) == len(indexes) - 1 and all(map(is_zeros, others)):
            return True
    return False
