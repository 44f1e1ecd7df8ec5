"""Sums, means, maxima, minima and logical tests over dimensions, and running sums along one.

Each reduction takes x and a list of `axes`. With `keep_dims`, those dimensions stay, with size 1. An empty list reduces
nothing, or everything if `noop_with_empty_axes` is False.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from graphsdk import ops
from graphsdk.builder import with_provenance
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks, elements, labels
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, NodePart
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, element_count, known_ints, shape_of, sum_all

# How many fp32 terms a plain loop adds with an error of about 1e-5 at worst. Along the last dimensions it does
# better, because each vector lane keeps a total of its own.
_MAX_SHORT_SUM = 512
_MAX_SHORT_CONTIGUOUS_SUM = 8192


def is_long_sum(shape: dims.Shape, axes: Sequence[int], *, is_vectorized: bool = True) -> bool:
    """Whether a sum over these axes may have too many terms to add one after another in fp32."""
    summed = sorted(axis % len(shape) for axis in axes)
    count = dims.product(shape[axis] for axis in summed)
    is_contiguous = is_vectorized and summed == list(range(len(shape) - len(summed), len(shape)))
    return not dims.is_static(count) or int(count) > (_MAX_SHORT_CONTIGUOUS_SUM if is_contiguous else _MAX_SHORT_SUM)


def reduced_axes(rank: int, axes: Sequence[int], attrs: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the dimensions that a reduction removes, as numbers from 0 up."""
    reduces_all = not axes and not attrs.get("noop_with_empty_axes", True)
    return tuple(range(rank)) if reduces_all else checks.normalize_axes(axes, rank)


def reduction_type(allowed: frozenset[DataType], *, needs_elements: bool = False) -> Callable[..., TensorType]:
    """Return the type rule of a reduction whose input has one of these dtypes."""

    def infer(x: TensorType, axes: TensorType, keep_dims: bool, attrs: Mapping[str, Any]) -> TensorType:
        checks.check_dtype(allowed, x=x)
        listed = checks.static_ints("axes", axes)
        if listed is None or x.shape is None:
            return x.with_shape(checks.unknown_sizes(x.shape) if keep_dims else None)
        reduced = reduced_axes(len(x.shape), listed, attrs)
        if needs_elements:
            require(all(x.shape[dim] != 0 for dim in reduced), "a dimension to reduce is empty")
        if keep_dims:
            return x.with_shape(tuple(1 if dim in reduced else size for dim, size in enumerate(x.shape)))
        return x.with_shape(tuple(size for dim, size in enumerate(x.shape) if dim not in reduced))

    return infer


def reduction_sharding(across_ranks: Literal["sum", "max", "min"] | None) -> Callable[..., Iterator[Label]]:
    """Return the sharding rule of a reduction. Without a reduction `across_ranks`, the reduced axes stay whole."""

    def rule(x: TensorType, axes: TensorType, keep_dims: bool, attrs: Mapping[str, Any]) -> Iterator[Label]:
        if axes.ints is None:
            return
        reduced = reduced_axes(len(labels.shape(x)), axes.ints, attrs)
        for dim, size in enumerate(labels.shape(x)):
            if dim not in reduced:
                dropped_before = 0 if keep_dims else sum(other < dim for other in reduced)
                yield Label({"x": dim}, {0: dim - dropped_before}, size)
            elif across_ranks and x.dtype not in dtypes.UNSIGNED:  # HcomAllReduce takes no unsigned integers.
                yield Label({"x": dim}, {}, size, across_ranks)

    return rule


def with_kept_dims(reduced: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    """Return a reduction's result, or its gradient, in a shape that broadcasts to its input's."""
    return reduced if keep_dims or reduced.shape == () else ops.Unsqueeze(reduced, axes=known_ints(axes))


@operator(reduction_type(dtypes.NUMBERS), sums_elements=True)
def ReduceSum(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """Computes the sum of x over `axes`, which stay with size 1 under `keep_dims`.

    Empty axes reduce nothing, or everything if `noop_with_empty_axes` is False.
    """
    return emit(ReduceSum, locals())


ReduceSum.sharding(reduction_sharding("sum"))


@ReduceSum.known_values
def _sum_values(x: TensorType, y: TensorType) -> Elements | None:
    return elements.reduced(dims.plus, x, y)


@ReduceSum.gradient
def _sum_gradient(dy: Tensor, x: Tensor, axes: Tensor, keep_dims: bool) -> Gradients:
    return {"x": ops.BroadcastTo(with_kept_dims(dy, axes, keep_dims), shape_of(x))}


@operator(reduction_type(dtypes.FLOATS), sums_elements=True, averages=True)
def ReduceMean(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """Computes the mean of the floats x. `axes`, `keep_dims` and `noop_with_empty_axes` are as in ReduceSum."""
    return emit(ReduceMean, locals())


ReduceMean.sharding(reduction_sharding("sum"))


@ReduceMean.gradient
def _mean_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor, keep_dims: bool) -> Gradients:
    count = element_count(x) / ops.Maximum(element_count(y), 1)
    return _sum_gradient(as_dtype(at_least_fp32(dy) / count, x.data_type), x, axes, keep_dims)


@ReduceMean.local_node
def _mean_part(part: NodePart) -> list[Tensor]:
    """Each rank's mean is weighted by its share of the elements, so that their sum is the whole mean."""
    (mean,) = part.add()
    for _, interval in part.reduced_cuts:
        with with_provenance(mean_share=interval.share.as_integer_ratio()):
            mean = mean * float(interval.share)
    return [mean]


@operator(reduction_type(dtypes.NUMBERS, needs_elements=True), same_in_fixed_point=True)
def ReduceMax(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """Gives the largest element of x, or NaN if there is one.

    `axes`, `keep_dims` and `noop_with_empty_axes` are as in ReduceSum.
    """
    return emit(ReduceMax, locals())


@operator(reduction_type(dtypes.NUMBERS, needs_elements=True), same_in_fixed_point=True)
def ReduceMin(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """Gives the smallest element of x, or NaN if there is one.

    `axes`, `keep_dims` and `noop_with_empty_axes` are as in ReduceSum.
    """
    return emit(ReduceMin, locals())


ReduceMax.sharding(reduction_sharding("max"))
ReduceMin.sharding(reduction_sharding("min"))


@ReduceMax.known_values
def _max_values(x: TensorType, y: TensorType) -> Elements | None:
    return elements.reduced(elements.larger, x, y)


@ReduceMin.known_values
def _min_values(x: TensorType, y: TensorType) -> Elements | None:
    return elements.reduced(elements.smaller, x, y)


@ReduceMax.gradient
@ReduceMin.gradient
def _extreme_gradient(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor, attrs: Mapping[str, Any]) -> Gradients:
    """Elements that tie for the extreme share the gradient equally."""
    is_extreme = ops.Equal(x, with_kept_dims(y, axes, attrs["keep_dims"]))
    tie_count = ReduceSum(as_dtype(is_extreme, dtypes.INT32), axes, **{**attrs, "keep_dims": True})
    return {"x": ops.SelectV2(is_extreme, with_kept_dims(dy, axes, attrs["keep_dims"]) / tie_count, 0)}


@operator(reduction_type(checks.ONLY_BOOL), stops_gradient=True)
def ReduceAny(x: Operand, axes: Static, *, keep_dims: bool = False) -> Tensor:
    """Gives true if one of the bools x is true. `axes` and `keep_dims` are as in ReduceSum."""
    return emit(ReduceAny, locals())


@ReduceAny.decomposition
def _any_decomposition(x: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    return ReduceSum(as_dtype(x, dtypes.INT64), axes, keep_dims=keep_dims) > 0


@operator(reduction_type(checks.ONLY_BOOL), stops_gradient=True)
def ReduceAll(x: Operand, axes: Static, *, keep_dims: bool = False) -> Tensor:
    """Gives true unless one of the bools x is false. `axes` and `keep_dims` are as in ReduceSum."""
    return emit(ReduceAll, locals())


@ReduceAll.decomposition
def _all_decomposition(x: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    return ops.LogicalNot(ReduceAny(ops.LogicalNot(x), axes, keep_dims=keep_dims))


def running_type(x: TensorType, axis: TensorType) -> TensorType:
    """The type rule of a running sum or product."""
    checks.check_dtype(dtypes.NUMBERS, x=x)
    known_axis = checks.static_int("axis", axis)
    if known_axis is not None and x.shape is not None:
        checks.normalize_axis(known_axis, len(x.shape))
    return x.with_shape(x.shape)


@operator(running_type, linear_ports=linear_in("x"))
def Cumsum(x: Operand, axis: Static, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Computes the running sum of x along `axis`, in x's dtype. Integers wrap around.

    With `exclusive`, each sum leaves out its own element. With `reverse`, the sums run from the end.
    """
    return emit(Cumsum, locals())


@Cumsum.gradient
def _cumsum_gradient(dy: Tensor, axis: Tensor, exclusive: bool, reverse: bool) -> Gradients:
    """An element counts in all the sums that follow it, so its gradient is a running sum in the other direction."""
    return {"x": Cumsum(dy, axis, exclusive=exclusive, reverse=not reverse)}


@Cumsum.sharding
def running_sharding(node: Node, y: TensorType, axis: TensorType) -> Iterator[Label]:
    """The sharding rule of a running sum or product."""
    if axis.ints is None:
        return
    yield from labels.passing_through(node, labels.dims_except(y, *axis.ints), ports=["x"])


def _sum_to_shape_type(x: TensorType, shape: TensorType) -> TensorType:
    checks.check_dtype(dtypes.FLOATS | {dtypes.INT64}, x=x)
    result = x.with_shape(checks.static_shape("shape", shape))
    checks.check_broadcasts_to(x.shape, shape=result)
    return result


@operator(_sum_to_shape_type, internal=True, sums_elements=True)
def SumToShape(x: Operand, shape: Static) -> Tensor:
    """Sums x over what broadcasting from `shape` repeated. It serves where only the feeds tell what that is."""
    return emit(SumToShape, locals())


@SumToShape.gradient
def _sum_to_shape_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": ops.BroadcastTo(dy, shape_of(x))}


@operator(
    lambda x: x.with_shape(()), internal=True, fresh_output=True, no_gradient="use the graph from before compilation"
)
def SumOfSquares(x: Operand) -> Tensor:
    """Computes the sum of x * x, with no tensor of squares. Only a pass adds it."""
    return emit(SumOfSquares, locals())


@SumOfSquares.decomposition
def _sum_of_squares_decomposition(x: Tensor) -> Tensor:
    return sum_all(x * x)
