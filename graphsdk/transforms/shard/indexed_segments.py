"""Writing a fused variable's segments as a Split, where the graph takes them by indexing, as in `qkv[..., :width]`.

`fused.py` can then split the variable by its segments. The gradient of such slices is a sum of padded tensors, which
becomes the ConcatV2 that a Split would have given.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.analysis.labels import shape
from graphsdk.analysis.linearity import before_copies, first_input, is_addition, is_product
from graphsdk.analysis.slices import slices_of
from graphsdk.builder import Replay, TensorHolder, rewrite
from graphsdk.ir import Graph, Node, Value


class _Tiling(NamedTuple):
    """Slices that together take each element of a value once."""

    whole: Value
    dim: int
    slices: Sequence[Node]  # in the order of their places


def with_indexed_segments_as_splits(graph: Graph, kept: Collection[Value]) -> Graph:
    """Return the graph with a SplitV for each tiling of a product with a variable, unless a slice is in `kept`."""
    found = (_tiling_of(graph, node.outputs[0]) for node in graph.nodes if _is_projection_by_variable(node))
    tilings = [own for own in found if own and not any(node.outputs[0] in kept for node in own.slices)]
    tiling_of = {node: tiling for tiling in tilings for node in tiling.slices}
    joins = _sums_of_padded_gradients(graph, tilings)
    pieces: dict[Value, list[TensorHolder]] = {}

    def replace(replay: Replay, node: Node) -> None:
        if node in joins:
            dim, gradients = joins[node]
            replay.replace(node, [ops.ConcatV2([replay.tensor_for(value) for value in gradients], dim)])
            return
        whole, dim, slices = tiling_of[node]
        if whole not in pieces:
            sizes = [shape(own.outputs[0])[dim] for own in slices]
            pieces[whole] = ops.SplitV(replay.tensor_for(whole), sizes, dim, len(sizes), num_split=len(sizes))
        replay.replace(node, [pieces[whole][slices.index(node)]])

    return rewrite(graph, {*tiling_of, *joins}, replace)


def _is_projection_by_variable(node: Node) -> bool:
    if is_addition(node) or (node.traits.reshapes and node.inputs):  # It may add the bias, or give back a batch.
        node = before_copies(first_input(node)).node
    return is_product(node) and any(before_copies(value).node.is_variable for value in node.operands)


def _tiling_of(graph: Graph, whole: Value) -> _Tiling | None:
    readers = [node for node in graph.users[whole] if node is None or not node.traits.reads_only_shape]
    taken = {node: own for node in readers if node and len(node.types) == 1 and (own := slices_of(node, whole))}
    if len(taken) < max(len(readers), 2) or len({own.dim for own in taken.values()}) > 1:
        return None
    slices = sorted(taken, key=lambda node: taken[node].intervals)
    intervals = [taken[node].intervals[0] for node in slices]
    has_no_gap = all(earlier.stop == later.start for earlier, later in itertools.pairwise(intervals))
    keep_rank = all(len(shape(node.outputs[0])) == len(shape(whole)) for node in slices)
    if not has_no_gap or not keep_rank or intervals[0].start > 0 or intervals[-1].stop < 1:
        return None
    return _Tiling(whole, taken[slices[0]].dim, slices)


def _sums_of_padded_gradients(graph: Graph, tilings: Sequence[_Tiling]) -> dict[Node, tuple[int, list[Value]]]:
    """Return each Add that completes the gradient of a tiled value, with the dimension and the slices' gradients."""
    tiling_by_slice = {node.name: tiling for tiling in tilings for node in tiling.slices}
    terms: dict[Node, list[Node]] = {}  # the nodes that pad a gradient, for each such node and each sum of them
    found = {}
    for node in graph.nodes:
        tiling = tiling_by_slice.get(node.provenance.gradient_of or "")
        if tiling is None or node.types != (tiling.whole.type,):
            continue
        if not is_addition(node):
            terms[node] = [node]
        elif all(value.node in terms for value in node.operands):
            terms[node] = [term for value in node.operands for term in terms[value.node]]
            by_slice = {term.provenance.gradient_of: first_input(term) for term in terms[node]}
            gradients = [by_slice.get(own.name) for own in tiling.slices]
            has_each_slice = [own and own.type for own in gradients] == [own.type for own in tiling.slices]
            if has_each_slice and len(terms[node]) == len(gradients):
                found[node] = tiling.dim, list(filter(None, gradients))
    return found
