"""Finding the exact, unrounded form of a value, so that a sum rounds only once however it is split over ranks.

The functions here look back from a value at the nodes that made it, and repeat those nodes on accumulators. The rounded
forms of those nodes are dropped later if nothing else reads them.
"""

from collections.abc import Callable, Sequence

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.ir import Node, OpTable, Value, dtypes
from graphsdk.ops import fixed, linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.reduce import SumToShape
from graphsdk.ops.rules.tensors import as_dtype, element_count, shape_of
from graphsdk.transforms.fixed_point.converter import Accumulator, Converter, Tensor, is_float

_LIMB_COUNT = 2


def axis_with_limbs(axis: int) -> int:
    """Return the same axis of an accumulator. One that counts from the end has the limbs behind it too."""
    return axis - 1 if axis < 0 else axis


# Products.


def factors(converter: Converter, node: Node) -> tuple[Tensor, Tensor]:
    """Return the two fixed values that a Mul, a square or a matrix product multiplies."""
    first = converter.to_fixed(node.input("x1"))
    if is_square(node) and not _is_mul(node):
        return first, first
    return first, converter.to_fixed(node.input("x2"))


def _is_mul(node: Node) -> bool:
    return node.op is ops.Mul


def matrix_product(converter: Converter, node: Node, addends: Sequence[Value | None]) -> Tensor:
    """Return the limbs of the node's exact matrix product, plus those of the addends that are present."""
    x1_is_transposed, x2_is_transposed = linalg.transposes(node)
    limbs = fixed.WideMatMul(*factors(converter, node), adj_x1=x1_is_transposed, adj_x2=x2_is_transposed)
    for addend in addends:
        if addend is not None:
            limbs = limbs + converter.widen(addend)
    return limbs


def _is_product(value: Value) -> bool:
    """Whether the value is an element-wise product of floats, which `shard` may have moved to another layout."""
    node = value.node
    if not is_float(value):
        return False
    if _is_move(node):
        return any(map(_is_product, node.operands))
    return _is_mul(node) or is_square(node)


def exact_terms(converter: Converter, value: Value) -> Tensor:
    """Return the limbs of what a sum of this value adds up. For a product, that is the product before its rounding."""
    node = value.node
    if not _is_product(value):
        return converter.widen(value)
    if _is_move(node):
        return _MOVES[node.op](converter, value)
    return fixed.WideMul(*factors(converter, node))


# Moves: the nodes with which `shard` takes a value to another layout, or to a wider float type.

_MOVES: OpTable[Callable[[Converter, Value], Tensor]] = OpTable("rule for moving an accumulator")


def can_be_move(node: Node) -> bool:
    """Whether it makes sense for the node to have the provenance `only_moves`."""
    return node.op in _MOVES


def _is_move(node: Node) -> bool:
    return node.provenance.only_moves and can_be_move(node)


@_MOVES.register(ops.Cast)
def _skip_cast(converter: Converter, value: Value) -> Tensor:
    return exact_terms(converter, value.node.input("x"))


@_MOVES.register(ops.StridedSlice, ops.Reshape, ops.Split, ops.ConcatV2, ops.HcomAllGather)
def _repeat_on_limbs(converter: Converter, value: Value) -> Tensor:
    node = value.node
    if value not in converter.accumulators:  # A node with several outputs is repeated only once.
        inputs = [exact_terms(converter, x) if is_float(x) else converter.tensor(x) for x in node.operands]
        results = converter.draft.add(node.op, node.op.by_port(inputs), node.attrs)
        converter.accumulators.update(zip(node.outputs, map(Accumulator, results), strict=True))
    return converter.accumulators[value].limbs


# Sums of elements. Each rule returns the exact result of a node.

SUMS: OpTable[Callable[[Converter, Node], Accumulator]] = OpTable("rule for an exact sum")


@SUMS.register(ops.UnsortedSegmentSum)
def _segment_sum(converter: Converter, node: Node) -> Accumulator:
    terms = exact_terms(converter, node.input("x"))
    segment_ids = converter.tensor(node.input("segment_ids"))
    return Accumulator(ops.UnsortedSegmentSum(terms, segment_ids, converter.tensor(node.input("num_segments"))))


@SUMS.register(SumToShape)
def _sum_to_shape(converter: Converter, node: Node) -> Accumulator:
    terms = exact_terms(converter, node.input("x"))
    shape = as_dtype(converter.tensor(node.input("shape")), dtypes.INT64)
    return Accumulator(SumToShape(terms, ops.ConcatV2([shape, [_LIMB_COUNT]], 0)))


@SUMS.register(ops.ReduceSum)
def _reduce_sum(converter: Converter, node: Node) -> Accumulator:
    return Accumulator(_sum_over_axes(converter, node, exact_terms(converter, node.input("x"))))


@SUMS.register(ops.ReduceMean)
def _reduce_mean(converter: Converter, node: Node) -> Accumulator:
    terms = exact_terms(converter, node.input("x"))
    limbs = _sum_over_axes(converter, node, terms)
    return Accumulator(limbs, divisor=element_count(terms) / ops.Maximum(element_count(limbs), 1))


def _sum_over_axes(converter: Converter, node: Node, terms: Tensor) -> Tensor:
    """Sum the terms over the axes of a ReduceSum or a ReduceMean, but never over the limbs."""
    axes = converter.tensor(node.input("axes"))
    known_axes = type_of(axes).ints
    keep_dims = node.attrs["keep_dims"]
    sums_everything = known_axes == () and not node.attrs["noop_with_empty_axes"]
    if sums_everything:
        limbs = ops.ReduceSum(ops.Reshape(terms, [-1, _LIMB_COUNT]), [0])
        if not keep_dims:
            return limbs
        ones = ops.Shape(converter.tensor(node.input("x"))) * 0 + 1
        return ops.Reshape(limbs, ops.ConcatV2([ones, ops.Shape(limbs)], 0))
    if known_axes is None:
        return ops.ReduceSum(terms, ops.SelectV2(axes < 0, axes - 1, axes), keep_dims=keep_dims)
    return ops.ReduceSum(terms, [axis_with_limbs(axis) for axis in known_axes], keep_dims=keep_dims)


# Sums over ranks.

_ARRANGING_BLOCKS = (ops.Split, ops.ConcatV2, ops.StridedSlice)


def contribution(converter: Converter, value: Value) -> Accumulator:
    """Return what this rank brings to a sum over ranks. It is unrounded wherever the value has such a form."""
    node = value.node
    if value in converter.accumulators:
        return converter.accumulators[value]
    if node.traits.matmul and is_float(value):
        return Accumulator(matrix_product(converter, node, [linalg.bias_of(node)]))
    if is_weighted_mean(node):
        return _share_of_mean(converter, node)
    if node.op in SUMS and not _is_mean(node):  # In a graph that was split by hand, the ranks' divisors may differ.
        return SUMS[node.op](converter, node)
    if _is_move(node) and node.op in _ARRANGING_BLOCKS:
        return _arranged_contribution(converter, value)
    if node.op in _PASS_THROUGHS and is_float(node.input("x")):
        source = contribution(converter, node.input("x"))
        return source._replace(limbs=_PASS_THROUGHS[node.op](converter, value, source.limbs))
    return Accumulator(exact_terms(converter, value))


def _arranged_contribution(converter: Converter, value: Value) -> Accumulator:
    """Repeat a node that arranges a partial result for a reduce-scatter, on that result's unrounded form."""
    node = value.node
    sources = {x: contribution(converter, x) for x in node.operands if is_float(x)}
    converter.accumulators.update(sources)  # Each of several slices would otherwise compute them again.
    inputs = [sources[x].limbs if is_float(x) else converter.tensor(x) for x in node.operands]
    divisor = next(iter(sources.values())).divisor
    results = converter.draft.add(node.op, node.op.by_port(inputs), node.attrs)
    converter.accumulators.update(zip(node.outputs, (Accumulator(own, divisor) for own in results), strict=True))
    return converter.accumulators[value]


def _is_mean(node: Node) -> bool:
    return node.op is ops.ReduceMean


def is_weighted_mean(node: Node) -> bool:
    """Whether the node is a Mul with which `shard` weights a rank's mean by that rank's share of the elements.

    On a mesh, one such Mul can follow another.
    """
    if node.provenance.mean_share is None or not _is_mul(node):
        return False
    source = node.input("x1").node
    return _is_mean(source) or is_weighted_mean(source)


def _share_of_mean(converter: Converter, node: Node) -> Accumulator:
    """Return a weighted mean as the sum of this rank's elements, with the number of all ranks' elements as divisor."""
    source = node.input("x1").node
    limbs, count = _reduce_mean(converter, source) if _is_mean(source) else _share_of_mean(converter, source)
    assert count is not None and node.provenance.mean_share is not None
    numerator, denominator = node.provenance.mean_share
    return Accumulator(limbs, count * denominator / numerator)


# The operators that can stand between an accumulator and a sum over ranks. Each rule gets the node's output and the
# limbs of its input, and returns the limbs of that output.
_PASS_THROUGHS: OpTable[Callable[[Converter, Value, Tensor], Tensor]] = OpTable("rule for passing an accumulator on")


def passes_accumulator(node: Node) -> bool:
    """Whether a sum over ranks is still rounded only once if this node works on the ranks' parts."""
    return node.op in _PASS_THROUGHS


@_PASS_THROUGHS.register(ops.Identity, ops.Cast)
def _same_limbs(converter: Converter, output: Value, limbs: Tensor) -> Tensor:
    return limbs


@_PASS_THROUGHS.register(ops.ZerosLike)
def _zero_limbs(converter: Converter, output: Value, limbs: Tensor) -> Tensor:
    return ops.ZerosLike(limbs)


@_PASS_THROUGHS.register(ops.Reshape)
def _reshaped_limbs(converter: Converter, output: Value, limbs: Tensor) -> Tensor:
    return ops.Reshape(limbs, shape_of(converter.widen(output)))
