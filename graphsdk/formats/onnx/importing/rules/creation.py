"""Operators that read a shape, or make a tensor from nothing but numbers."""

from collections.abc import Sequence

import numpy as np

from graphsdk import ops
from graphsdk.builder import draft_of, type_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing import elements
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import as_scalar, constant_or_none, rank, shape_tensor, size_tensor
from graphsdk.formats.onnx.importing.tensors import to_dtype
from graphsdk.formats.onnx.importing.values import Imported
from graphsdk.ir import ArrayWeight, Weight, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, element_count, size_of


@import_rule("Constant")
def _constant(
    *,
    value: Weight | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    call: OnnxCall,
) -> Imported:
    weights = [] if value is None else [value]
    weights += [ArrayWeight(np.array(own, np.float32)) for own in (value_float, value_floats) if own is not None]
    weights += [ArrayWeight(np.array(own, np.int64)) for own in (value_int, value_ints) if own is not None]
    require(len(weights) == 1, "it must have one value")
    return call.target.constant(weights[0])


@import_rule("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_tensor(x)[start:end]


@import_rule("Size")
def _size(x: Tensor) -> Tensor:
    return element_count(x)


@import_rule("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: Weight | None = None) -> Tensor:
    element = np.float32(0) if value is None else value.read().reshape(())
    return ops.Fill(shape, draft_of(shape).constant(element))


@import_rule("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, call: OnnxCall) -> Tensor:
    dtype = start.data_type
    if (cast := call.origin(limit, "Cast")) and type_of(cast.inputs[0]).known and _counts_from_zero(start, delta):
        return as_dtype(count_up_to(start, as_scalar(cast.inputs[0])), dtype)  # A named size keeps its name.
    start, limit, delta = as_scalar(start), as_scalar(limit), as_scalar(delta)
    if dtype in dtypes.FLOATS:
        working = to_dtype(stash_type) if dtype in dtypes.HALVES else dtype
        start, limit, delta = as_dtype(start, working), as_dtype(limit, working), as_dtype(delta, working)
        count = ops.Maximum(as_dtype(ops.Ceil((limit - start) / delta), dtypes.INT64), 0)
        return as_dtype(start + as_dtype(count_up_to(start, count), working) * delta, dtype)

    start, limit, delta = as_dtype(start, dtypes.INT64), as_dtype(limit, dtypes.INT64), as_dtype(delta, dtypes.INT64)
    (first,), (stop,) = type_of(start).known or (None,), type_of(limit).known or (None,)
    if first and stop is not None and type_of(delta).ints == (1,):
        # Positions from "past" to "past+seq" keep the size "seq" if they are counted from 0.
        length = elements.minus(stop, first)
        if length is not None:
            return as_dtype(count_up_to(start, size_tensor(start, length)) + start, dtype)
    return as_dtype(ops.Range(start, limit, delta), dtype)


def _counts_from_zero(start: Tensor, delta: Tensor) -> bool:
    is_precise = start.data_type in (dtypes.FP32, dtypes.FP64)
    return is_precise and bool(constant_or_none(start) == 0) and bool(constant_or_none(delta) == 1)


@import_rule("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    require(rank(x) == 2, "its input must be a matrix")
    return as_dtype(ops.Equal(_diagonal_numbers(x), k), x.data_type if dtype is None else to_dtype(dtype))


@import_rule("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    known = (0,) if k is None else type_of(k).ints
    if known is not None:
        return ops.Triu(x, diagonal=known[0]) if upper else ops.Tril(x, diagonal=known[0])
    assert k is not None
    is_kept = _diagonal_numbers(x) >= as_scalar(k) if upper else _diagonal_numbers(x) <= as_scalar(k)
    return ops.SelectV2(is_kept, x, False)


def _diagonal_numbers(x: Tensor) -> Tensor:
    """Return the column less the row, for each element of a matrix of x."""
    return count_up_to(x, size_of(x, -1)) - count_up_to(x, size_of(x, -2))[:, None]
