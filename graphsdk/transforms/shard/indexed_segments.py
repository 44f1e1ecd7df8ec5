"""Writing a fused variable's segments as a Split of the fused dimension, where the graph takes them in another way.

It may index, as in `qkv[..., :width]`, or first make heads, as in `qkv.view(batch, tokens, 3, heads, -1).unbind(2)`.
With the Split, `fused.py` can split the variable by its segments. The gradient of such slices is a sum of padded
tensors, which becomes the ConcatV2 that a Split would have given.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.analysis.labels import shape
from graphsdk.analysis.linearity import before_copies, first_input, is_addition, is_product
from graphsdk.analysis.slices import slices_of
from graphsdk.builder import Replay, TensorHolder, rewrite
from graphsdk.ir import Graph, Node, Value
from graphsdk.ops.rules.labels import Interval
from graphsdk.transforms.shard.rearranging import (
    Rearrangement,
    element_readers,
    rearranged,
    rearrangements_after,
    rearrangements_before,
)


class _Tiling(NamedTuple):
    """Slices that together take each element of a value once."""

    whole: Value
    dim: int
    slices: Sequence[Value]  # in the order of their places
    segments: Sequence[Interval]
    steps: Sequence[Rearrangement] = ()  # from the fused dimension to `whole`, if heads are made before the slices

    @property
    def is_split(self) -> bool:
        """Whether one node gives all the slices. Its gradient is then a ConcatV2 already."""
        return len(self.slices[0].node.types) > 1

    def drops_dim(self, piece: Value) -> bool:
        return len(shape(piece)) < len(shape(self.whole))


class _Join(NamedTuple):
    """The gradients of a tiling's slices, and the steps that lead their whole back to the fused dimension."""

    tiling: _Tiling
    gradients: Sequence[Value]
    steps: Sequence[Rearrangement]


def with_indexed_segments_as_splits(graph: Graph, kept: Collection[Value]) -> Graph:
    """Return the graph with a SplitV for each tiling of a product with a variable, unless that loses one of `kept`."""
    tilings = [own for own in _tilings_of_projections(graph) if not _loses_any(own.slices, own.steps, kept)]
    tiling_of = {piece.node: tiling for tiling in tilings for piece in tiling.slices}
    joins = _joins(graph, tilings, kept)
    pieces: dict[Value, TensorHolder] = {}

    def replace(replay: Replay, node: Node) -> None:
        if node in joins:
            replay.replace(node, [_add_concatenation(replay, joins[node])])
            return
        tiling = tiling_of[node]
        if node.outputs[0] not in pieces:
            pieces.update(zip(tiling.slices, _add_split(replay, tiling), strict=True))
        replay.replace(node, [pieces[value] for value in node.outputs])

    return rewrite(graph, {*tiling_of, *joins}, replace)


def _loses_any(slices: Sequence[Value], steps: Sequence[Rearrangement], kept: Collection[Value]) -> bool:
    return any(value in kept for value in (*slices, *(step.result for step in steps)))


def _add_split(replay: Replay, tiling: _Tiling) -> Iterator[TensorHolder]:
    """Yield what stands for each slice."""
    steps = tiling.steps
    fused, dim = (steps[0].source, steps[0].source_dim) if steps else (tiling.whole, tiling.dim)
    sizes = [segment.size(shape(fused)[dim]) for segment in tiling.segments]
    parts = ops.SplitV(replay.tensor_for(fused), sizes, dim, len(sizes), num_split=len(sizes))
    for part, segment, old in zip(parts, tiling.segments, tiling.slices, strict=True):
        piece = rearranged(replay, part, segment, steps)
        yield ops.Squeeze(piece, axis=[tiling.dim]) if tiling.drops_dim(old) else piece


def _add_concatenation(replay: Replay, join: _Join) -> TensorHolder:
    tiling, gradients, steps = join
    parts = []
    for gradient, segment in zip(gradients, tiling.segments, strict=True):
        piece = replay.tensor_for(gradient)
        if tiling.drops_dim(gradient):
            piece = ops.Unsqueeze(piece, axes=[tiling.dim])
        parts.append(rearranged(replay, piece, segment, steps))
    return ops.ConcatV2(parts, steps[-1].result_dim if steps else tiling.dim)


def _tilings_of_projections(graph: Graph) -> Iterator[_Tiling]:
    """Yield the tilings of products with variables, but for those that already are a Split of the fused dimension."""
    sliced = dict.fromkeys(node.input("x") for node in graph.nodes if node.op.rules.slicing)
    for tiling in filter(None, (_tiling_of(graph, value) for value in sliced)):
        before = rearrangements_before(graph, tiling.whole, tiling.dim, tiling.segments)
        steps = list(itertools.dropwhile(_keeps_size, before))
        if steps and any(_is_projection_by_variable(step.source.node) for step in before):
            yield tiling._replace(steps=steps)
        elif not tiling.is_split and _is_projection_by_variable(tiling.whole.node):
            keeps_rank = not any(map(tiling.drops_dim, tiling.slices))
            if keeps_rank:
                yield tiling


def _keeps_size(step: Rearrangement) -> bool:
    """Such a step leaves a fused dimension as it is, so a rank's segments pass through it."""
    return shape(step.source)[step.source_dim] == shape(step.result)[step.result_dim]


def _is_projection_by_variable(node: Node) -> bool:
    if is_addition(node) or (node.traits.reshapes and node.inputs):  # It may add the bias, or give back a batch.
        node = before_copies(first_input(node)).node
    return is_product(node) and any(before_copies(value).node.is_variable for value in node.operands)


def _tiling_of(graph: Graph, whole: Value) -> _Tiling | None:
    readers = element_readers(graph, whole)
    taken = {node: own for node in readers if node and (own := slices_of(node, whole))}
    sliced_dims = {own.dim for own in taken.values()}
    has_split_among_others = len(taken) > 1 and any(len(node.types) > 1 for node in taken)
    if len(taken) < len(readers) or len(sliced_dims) != 1 or has_split_among_others:
        return None
    places = {piece: place for node in taken for piece, place in zip(node.outputs, taken[node].intervals, strict=True)}
    slices = sorted(places, key=places.__getitem__)
    segments = [places[piece] for piece in slices]
    has_no_gap = all(earlier.stop == later.start for earlier, later in itertools.pairwise(segments))
    if len(slices) < 2 or not has_no_gap or segments[0].start > 0 or segments[-1].stop < 1:
        return None
    return _Tiling(whole, sliced_dims.pop(), slices, segments)


def _joins(graph: Graph, tilings: Sequence[_Tiling], kept: Collection[Value]) -> dict[Node, _Join]:
    """Return the nodes that give the gradients of the fused values."""
    found = {}
    for node, tiling, gradients in _gradients_of_tiled_values(graph, tilings):
        steps = rearrangements_after(graph, node.outputs[0], tiling.dim, tiling.segments)[: len(tiling.steps)]
        if any(step.source in kept for step in steps):
            steps = []
        found[steps[-1].node if steps else node] = _Join(tiling, gradients, steps)
    return found


def _gradients_of_tiled_values(graph: Graph, tilings: Sequence[_Tiling]) -> Iterator[tuple[Node, _Tiling, list[Value]]]:
    """Yield each node that completes the gradient of a tiled value, with the tiling and the slices' gradients."""
    tiling_by_slice = {piece.node.name: tiling for tiling in tilings for piece in tiling.slices}
    terms: dict[Node, list[Node]] = {}  # the nodes that pad a gradient, for each such node and each sum of them
    for node in graph.nodes:
        tiling = tiling_by_slice.get(node.provenance.gradient_of or "")
        if tiling is None or node.types != (tiling.whole.type,):
            continue
        gradients: list[Value] = []
        if node.traits.joins_along and tiling.is_split:
            gradients = list(node.input_list("x"))
        elif not is_addition(node):
            terms[node] = [node]
        elif all(value.node in terms for value in node.operands):
            terms[node] = [term for value in node.operands for term in terms[value.node]]
            by_slice = {term.provenance.gradient_of: first_input(term) for term in terms[node]}
            if len(terms[node]) == len(tiling.slices):
                gradients = [by_slice[piece.node.name] for piece in tiling.slices if piece.node.name in by_slice]
        if [own.type for own in gradients] == [piece.type for piece in tiling.slices]:
            yield node, tiling, gradients
