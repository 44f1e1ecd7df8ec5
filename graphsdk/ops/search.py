"""Finding the largest elements along a dimension. NaN counts as larger than infinity."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Operand, Static, Tensor, emit, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, dims_except, passing_through, shape
from graphsdk.ops.rules.tensors import filled_like


def _arg_max_type(x: TensorType, dimension: TensorType, dtype: DataType) -> TensorType:
    checks.check_dtype(dtypes.NUMBERS, x=x)
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    axis = checks.static_int("dimension", dimension)
    if axis is None or x.shape is None:
        return TensorType(dtype, None)
    axis = checks.normalize_axis(axis, len(x.shape))
    require(x.shape[axis] != 0, "the dimension to search is empty")
    return TensorType(dtype, checks.replace_dim(x.shape, axis))


@operator(_arg_max_type, stops_gradient=True, same_in_fixed_point=True)
def ArgMaxV2(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the index of the largest element of x along a `dimension`, in `dtype`. Of several, it gives the first."""
    return emit(ArgMaxV2, locals())


@operator(_arg_max_type, stops_gradient=True, same_in_fixed_point=True)
def ArgMax(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """Gives the same as ArgMaxV2, which is GE's name for the signature (x, dimension, dtype)."""
    return emit(ArgMax, locals())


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


@operator(_top_k_type, same_in_fixed_point=True)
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
