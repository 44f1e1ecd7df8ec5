"""Reductions and searches along dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.opdef import TypeRule
from graphsdk.ops import rules
from graphsdk.ops.define import Operand, Static, Tensor, emit, emit_all, operator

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


def reduced_axes(rank: int, axes: Sequence[int], noop_with_empty_axes: bool) -> tuple[int, ...]:
    return rules.axes(axes, rank) if axes or noop_with_empty_axes else tuple(range(rank))


def _reduction(allowed: frozenset[DataType], needs_elements: bool = False) -> TypeRule:
    def infer(x: TensorType, axes: TensorType, *, keep_dims: bool, noop_with_empty_axes: bool) -> TensorType:
        rules.check_dtype(allowed, x=x)
        listed = rules.ints("axes", axes)
        if listed is None or x.shape is None:
            return x.with_shape(rules.unknown_dims(x.shape) if keep_dims else None)
        gone = reduced_axes(len(x.shape), listed, noop_with_empty_axes)
        require(not needs_elements or all(x.shape[at] != 0 for at in gone), "a dimension to reduce is empty")
        return x.with_shape(
            tuple(1 if at in gone else d for at, d in enumerate(x.shape) if keep_dims or at not in gone)
        )

    return infer


@operator(_reduction(dtypes.NUMBERS))
def ReduceSum(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """The sum over `axes`. Empty axes reduce nothing, or everything if noop_with_empty_axes is False."""
    return emit(ReduceSum, locals())


@operator(_reduction(dtypes.FLOATS))
def ReduceMean(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """The mean of floats, with axes as in ReduceSum."""
    return emit(ReduceMean, locals())


@operator(_reduction(dtypes.NUMBERS, needs_elements=True))
def ReduceMax(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """The largest element, or NaN if there is one, with axes as in ReduceSum."""
    return emit(ReduceMax, locals())


@operator(_reduction(dtypes.NUMBERS, needs_elements=True))
def ReduceMin(x: Operand, axes: Static, *, keep_dims: bool = False, noop_with_empty_axes: bool = True) -> Tensor:
    """The smallest element, or NaN if there is one, with axes as in ReduceSum."""
    return emit(ReduceMin, locals())


def _arg_max(x: TensorType, dimension: TensorType, *, dtype: DataType) -> TensorType:
    rules.check_dtype(dtypes.NUMBERS, x=x)
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    dim = rules.one_int("dimension", dimension)
    if dim is None or x.shape is None:
        return TensorType(dtype, None)
    at = rules.axis(dim, len(x.shape))
    require(x.shape[at] != 0, "the dimension to search is empty")
    return TensorType(dtype, rules.with_dim(x.shape, at))


@operator(_arg_max)
def ArgMaxV2(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """The index of the largest element along a dimension; the first, if there are several. NaN is the largest."""
    return emit(ArgMaxV2, locals())


@operator(_arg_max)
def ArgMax(x: Operand, dimension: Static, *, dtype: DataType = DataType.DT_INT64) -> Tensor:
    """The same as ArgMaxV2, which is GE's name for this signature."""
    return emit(ArgMax, locals())


class TopKOutput(NamedTuple):
    values: Tensor
    indices: Tensor


def _top_k(x: TensorType, k: TensorType, *, dim: int, indices_dtype: DataType, **_: Any) -> list[TensorType]:
    rules.check_dtype(dtypes.NUMBERS, x=x)
    rules.check_scalar(k=k)
    require(indices_dtype in dtypes.INDICES, f"indices_dtype must be int32 or int64, not {indices_dtype}")
    (count,) = rules.sizes("k", k) or (dims.UNKNOWN,)
    shape = None
    if x.shape is not None:
        at = rules.axis(dim, len(x.shape))
        if dims.is_static(count) and dims.is_static(x.shape[at]):
            require(int(count) <= int(x.shape[at]), f"k is {count}, but there are only {x.shape[at]} elements")
        shape = rules.with_dim(x.shape, at, count)
    return [x.with_shape(shape), TensorType(indices_dtype, shape)]


@operator(_top_k)
def TopKV2(
    x: Operand,
    k: Static,
    *,
    sorted: bool = True,
    dim: int = -1,
    largest: bool = True,
    indices_dtype: DataType = DataType.DT_INT32,
) -> TopKOutput:
    """The k largest or smallest elements, always in order. Of equal ones, the lower index comes first.

    NaN counts as larger than infinity.
    """
    return TopKOutput(*emit_all(TopKV2, locals()))
