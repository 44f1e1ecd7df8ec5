"""Sorting, and finding elements. In an order, NaN counts as larger than infinity."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Operand, Static, Tensor, emit, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, dims_except, never_split, passing_through, shape
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, element_count, filled_like, size_of


def _arg_max_type(x: TensorType, dimension: TensorType, dtype: DataType) -> TensorType:
    checks.check_dtype(dtypes.NUMBERS, x=x)
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    axis = checks.static_int("dimension", dimension)
    if axis is None or x.shape is None:
        return TensorType(dtype, None)
    axis = checks.normalize_axis(axis, len(x.shape))
    require(x.shape[axis] != 0, "the dimension to search is empty")
    return TensorType(dtype, checks.replace_dim(x.shape, axis))


@operator(_arg_max_type, stops_gradient=True, same_in_fixed_point=True, whole_ports=("x",))
def ArgMaxV2(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the index of the largest element of x along a `dimension`, in `dtype`. Of several, it gives the first."""
    return emit(ArgMaxV2, locals())


@operator(_arg_max_type, stops_gradient=True, same_in_fixed_point=True, whole_ports=("x",))
def ArgMax(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the same as ArgMaxV2, which is GE's name for the signature (x, dimension, dtype)."""
    return emit(ArgMax, locals())


@operator(_arg_max_type, stops_gradient=True, same_in_fixed_point=True, whole_ports=("x",))
def ArgMin(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the index of the smallest element of x along a `dimension`, in `dtype`. Of several, it gives the first.

    If there is a NaN, it gives the index of that, as torch and numpy do.
    """
    return emit(ArgMin, locals())


@ArgMin.sharding
@ArgMaxV2.sharding
@ArgMax.sharding
def _arg_max_sharding(x: TensorType, dimension: TensorType) -> Iterator[Label]:
    if dimension.ints is not None:
        for output_dim, dim in enumerate(dims_except(x, *dimension.ints)):
            yield Label({"x": dim}, {0: output_dim}, shape(x)[dim])


class TopKOutput(NamedTuple):
    values: Tensor
    indices: Tensor


def _top_k_type(x: TensorType, k: TensorType, dim: int, indices_dtype: DataType) -> list[TensorType]:
    checks.check_dtype(dtypes.NUMBERS, x=x)
    count = checks.static_size("k", k)
    require(indices_dtype in dtypes.INDICES, f"indices_dtype must be int32 or int64, not {indices_dtype}")
    sizes = None
    if x.shape is not None:
        dim = checks.normalize_axis(dim, len(x.shape))
        if dims.is_static(count) and dims.is_static(x.shape[dim]):
            require(int(count) <= int(x.shape[dim]), f"k is {count}, but there are only {x.shape[dim]} elements")
        sizes = checks.replace_dim(x.shape, dim, count)
    return [x.with_shape(sizes), TensorType(indices_dtype, sizes)]


@operator(_top_k_type, same_in_fixed_point=True, whole_ports=("x",))
def TopKV2(
    x: Operand,
    k: Static,
    *,
    sorted: bool = True,
    dim: int = -1,
    largest: bool = True,
    indices_dtype: DataType = DataType.DT_INT32,
) -> TopKOutput:
    """Gives the k largest elements of x along `dim`, and their indices. Of equal ones, the lower index comes first.

    Args:
        sorted: It changes nothing, because the results are always in order.
        largest: With False, it gives the smallest elements.
        indices_dtype: int32 or int64.
    """
    return TopKOutput(*emit_all(TopKV2, locals()))


@TopKV2.gradient
def _top_k_gradient(dy: Tensor, ys: list[Tensor], x: Tensor, dim: int) -> Gradients:
    indices = TopKOutput(*ys).indices
    return {"x": ops.ScatterElements(filled_like(x, 0), indices, dy, axis=dim, reduction="add")}


@TopKV2.sharding
def _top_k_sharding(node: Node, y: TensorType, dim: int) -> Iterable[Label]:
    return passing_through(node, dims_except(y, dim), ports=["x"])


class SortOutput(NamedTuple):
    y1: Tensor
    y2: Tensor


def _sort_type(x: TensorType, axis: int) -> list[TensorType]:
    checks.check_dtype(dtypes.NUMBERS, x=x)
    if x.shape is not None:
        checks.normalize_axis(axis, len(x.shape))
    return [x, x.with_dtype(dtypes.INT32)]


@operator(_sort_type, same_in_fixed_point=True, whole_ports=("x",))
def Sort(x: Operand, *, axis: int = -1, descending: bool = False, stable: bool = False) -> SortOutput:
    """Gives the elements of x in order along `axis` as y1, and their indices in int32 as y2.

    Args:
        descending: Whether the largest element comes first.
        stable: It changes nothing, because equal elements always keep their order.
    """
    return SortOutput(*emit_all(Sort, locals()))


@Sort.decomposition
def _sort_decomposition(x: Tensor, axis: int, descending: bool) -> TopKOutput:
    return TopKV2(x, size_of(x, axis), dim=axis, largest=descending)


@Sort.gradient
def _sort_gradient(dy: Tensor, ys: list[Tensor], x: Tensor, axis: int) -> Gradients:
    return _top_k_gradient(dy, ys, x, axis)


@Sort.sharding
def _sort_sharding(node: Node, y: TensorType, axis: int) -> Iterable[Label]:
    return passing_through(node, dims_except(y, axis))


def _non_zero_type(x: TensorType, transpose: bool, dtype: DataType) -> TensorType:
    checks.check_dtype(dtypes.ANY, x=x)
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    rank = dims.UNKNOWN if x.shape is None else len(x.shape)
    return TensorType(dtype, (rank, dims.UNKNOWN) if transpose else (dims.UNKNOWN, rank))


@operator(_non_zero_type, stops_gradient=True, same_in_fixed_point=True)
def NonZero(x: Operand, *, transpose: bool = False, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the indices of the elements of x that are not zero, in `dtype`: a row for each, in row-major order.

    With `transpose` it gives a column for each. Their number depends on the data, so it is known only in the run.
    """
    return emit(NonZero, locals())


NonZero.sharding(never_split)


@NonZero.decomposition
def _non_zero_decomposition(x: Tensor, transpose: bool) -> Tensor:
    is_found = ops.Reshape(as_dtype(x, dtypes.BOOL), [-1])
    counts = as_dtype(is_found, dtypes.INT64)
    # Each position that is found goes to its number among those. All the others go to one spare place at the end.
    places = ops.SelectV2(is_found, ops.Cumsum(counts, 0, exclusive=True), -1)
    size = element_count(x)
    packed = ops.ScatterElements(count_up_to(x, size + 1), places, count_up_to(x, size))
    positions = ops.Slice(packed, [0], ops.ReduceSum(counts, [0], keep_dims=True))
    sizes = ops.Maximum(ops.Shape(x, dtype=dtypes.INT64), 1)  # An empty x must not lead to a division by zero.
    strides = ops.Cumprod(sizes, 0, exclusive=True, reverse=True)
    indices = ops.FloorMod(ops.FloorDiv(positions[:, None], strides), sizes)
    return ops.Transpose(indices, [1, 0]) if transpose else indices
