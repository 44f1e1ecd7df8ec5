"""Giving the heads their own dimension again, where a model computes attention on [batch * heads, ...].

A rank's heads are no single block of such a dimension, so `shard` could not split it.
"""

from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.linalg import MATMULS, bias_of, transposes
from graphsdk.transforms.recognize.matching import Lookup, Replacement, argument_of, has_one_reader, producer

_MERGED_RANK = 3
_MAX_DEPTH = 16  # of the operators between the reshapes


def find_merged_heads(graph: Graph, value: Value) -> Replacement | None:
    """Match a product, and any steps after it, that is reshaped from [batch * heads, m, n] to [batch, heads, m, n].

    Heads that were merged only to be moved before the tokens match too.
    """
    merged = argument_of(value, ops.Reshape)
    shape = value.type.shape or ()
    if merged is None or len(shape) != _MERGED_RANK + 1 or dims.UNKNOWN in shape or not dims.is_static(shape[1]):
        return None
    if shape[1] in (0, 1) or merged.type.shape != (dims.product(shape[:2]), *shape[2:]):
        return None
    region = _Region(graph, batch=shape[0], heads=int(shape[1]))
    region.extend(merged, _MAX_DEPTH)
    is_worthwhile = region.has_product or region.tokens_first_source(merged) is not None
    return (lambda new: region.rebuilt(merged, new)) if is_worthwhile else None


def find_merged_heads_after_tokens(graph: Graph, value: Value) -> Replacement | None:
    """Match a product [batch * heads, m, n] that becomes [m * batch, heads * n], as in torch's MultiheadAttention."""
    tokens_first = argument_of(value, ops.Reshape)
    merged = tokens_first and _before_swap(tokens_first)
    shape = value.type.shape or ()
    if merged is None or len(shape) != 2 or dims.UNKNOWN in shape:
        return None
    count, _, head_size = merged.type.shape or (dims.UNKNOWN,) * _MERGED_RANK
    heads = dims.over(shape[1], head_size) if dims.is_static(shape[1]) and dims.is_static(head_size) else None
    if not isinstance(heads, int) or heads < 2:
        return None
    batch = dims.over(count, heads)
    if batch is None or "/" in str(batch):  # The rows of the result would mix several tokens.
        return None
    region = _Region(graph, batch, heads)
    region.extend(merged, _MAX_DEPTH)

    def replacement(new: Lookup) -> Tensor:
        return ops.Reshape(ops.Transpose(region.rebuilt(merged, new), [2, 0, 1, 3]), [-1, shape[1]])

    return replacement if region.has_product else None


def _before_swap(value: Value) -> Value | None:
    """Return the value of rank 3 whose first two dimensions are swapped in this one."""
    source = argument_of(value, ops.Transpose)
    return source if source and value.node.input("perm").type.ints == (1, 0, 2) else None


class _Region:
    """The nodes that treat each entry of the merged dimension alike, and can thus work on two dimensions instead."""

    def __init__(self, graph: Graph, batch: dims.Dim, heads: int) -> None:
        self._graph = graph
        self._batch = batch
        self._heads = heads
        self.nodes: set[Node] = set()

    @property
    def has_product(self) -> bool:
        return any(node.traits.matmul for node in self.nodes)

    def tokens_first_source(self, merged: Value) -> Value | None:
        """Return the [m, batch, heads * n] of which a merged value is made, as in torch's MultiheadAttention."""
        tokens_first = _before_swap(merged)
        source = tokens_first and argument_of(tokens_first, ops.Reshape)
        _, tokens, head_size = merged.type.shape or ()
        if source is None or tokens == dims.UNKNOWN or not dims.is_static(head_size):
            return None
        return source if source.type.shape == (tokens, self._batch, self._heads * int(head_size)) else None

    def _is_merged(self, value: Value) -> bool:
        shape = value.type.shape or ()
        return len(shape) == _MERGED_RANK and shape[0] == dims.product((self._batch, self._heads))

    def _is_shared(self, value: Value) -> bool:
        """Whether the value broadcasts over the merged dimension."""
        shape = value.type.shape
        return shape is not None and (len(shape) < _MERGED_RANK or shape[0] == 1)

    def extend(self, value: Value, depth: int) -> None:
        node = value.node
        if not depth or not self._is_merged(value) or not has_one_reader(self._graph, value) or not _is_batched(value):
            return
        if all(self._is_merged(operand) or self._is_shared(operand) for operand in node.operands):
            self.nodes.add(node)
            for operand in node.operands:
                self.extend(operand, depth - 1)

    def rebuilt(self, value: Value, new: Lookup) -> Tensor:
        """Add the nodes that compute the value with a batch and heads."""
        node = value.node
        if not self._is_merged(value):
            return new(value)
        if node not in self.nodes:
            source = argument_of(value, ops.Reshape)
            if source and source.type.shape == (self._batch, self._heads, *(value.type.shape or ())[1:]):
                return new(source)
            if source := self.tokens_first_source(value):
                with_heads = ops.Reshape(new(source), [self._heads, -1], axis=2, num_axes=1)
                return ops.Transpose(with_heads, [1, 2, 0, 3])
            return ops.Reshape(new(value), [-1, self._heads], num_axes=1)
        if producer(value, ops.Transpose):
            return ops.Transpose(self.rebuilt(node.input("x"), new), [0, 1, 3, 2])
        if producer(value, ops.SoftmaxV2):
            x = self.rebuilt(node.input("x"), new)
            return ops.SoftmaxV2(x, half_to_float=node.attrs["half_to_float"])
        operands = [self.rebuilt(operand, new) for operand in node.operands]
        if node.traits.matmul:
            adj_x1, adj_x2 = transposes(node)
            return ops.BatchMatMul(*operands, adj_x1=adj_x1, adj_x2=adj_x2)
        return draft_of(operands[0]).add(node.op, operands, node.attrs)[0]


def _is_batched(value: Value) -> bool:
    """Whether the value's node works on each entry of the first dimension by itself."""
    node = value.node
    if producer(value, ops.Transpose):
        return node.input("perm").type.ints == (0, 2, 1)
    if producer(value, ops.SoftmaxV2):
        return node.attrs["axes"] in ((-1,), (2,))
    if producer(value, *MATMULS):
        return bias_of(node) is None
    is_plain = len(node.types) == 1 and len(node.operands) == len(node.op.ports) and not node.controls
    return node.traits.elementwise and is_plain
