"""Small compositions of operators that decompositions, gradients and transforms share.

This module names operators only inside its functions, so every family of operators can import it.
"""

import math
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import draft_of, type_of
from graphsdk.errors import RuleError
from graphsdk.ir import dims, dtypes
from graphsdk.ir.dims import Shape
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Static, Tensor


class NotYetKnown(RuleError):
    """A rule needs a rank or some elements that only the feeds will tell."""


def known_shape(x: Tensor) -> Shape:
    """Return the shape of a tensor whose rank the rule must know."""
    if x.shape is None:
        raise NotYetKnown(f"it needs the rank of {x.name}; give the inputs shapes, with names for sizes that vary")
    return x.shape


def known_ints(x: Tensor) -> tuple[int, ...]:
    """Return the elements of a static input that the rule must know."""
    ints = type_of(x).ints
    if ints is None:
        raise NotYetKnown(f"it needs {x.name} to be constant")
    return ints


def as_dtype(x: Tensor, dtype: DataType) -> Tensor:
    """Return x in this dtype, with a Cast only if one is needed."""
    return x if x.data_type is dtype else ops.Cast(x, dst_type=dtype)


def at_least_fp32(x: Tensor) -> Tensor:
    """Return fp16 and bf16 as fp32, so that a formula of several steps is rounded to the half type only once."""
    return as_dtype(x, dtypes.FP32) if x.data_type in dtypes.HALVES else x


def scalar_like(x: Tensor, value: float) -> Tensor:
    """Return a scalar constant of x's dtype."""
    return draft_of(x).constant(value, x.data_type)


def filled_like(x: Tensor, value: float) -> Tensor:
    """Return a tensor of x's type that is full of one value. Unlike ZerosLike, it does not keep x alive."""
    scalar = scalar_like(x, value)
    return scalar if x.shape == () else ops.Fill(shape_of(x), scalar)


def shape_of(x: Tensor) -> Static:
    """Return x's shape in the form that a static input takes: as numbers if they are known, and else as a tensor."""
    return list(x.shape or ()) if type_of(x).is_static else ops.Shape(x, dtype=dtypes.INT64)


def size_of(x: Tensor, dim: int) -> int | Tensor:
    """Return the size of one dimension: as a number if it is known, and else as an int64 scalar."""
    if x.shape and dims.is_static(x.shape[dim]):
        return int(x.shape[dim])
    return ops.Shape(x, dtype=dtypes.INT64)[dim]


def element_count(x: Tensor) -> Tensor:
    """Return the number of elements, as an int64 scalar that does not keep x alive."""
    if type_of(x).is_static:
        return draft_of(x).constant(math.prod(type_of(x).sizes))
    sizes = ops.Shape(x if x.shape is not None else ops.Reshape(x, [-1]), dtype=dtypes.INT64)
    return math.prod((sizes[dim] for dim in range(1, len(x.shape or ()))), start=sizes[0])


def count_up_to(beside: Tensor, size: int | Tensor) -> Tensor:
    """Return 0, 1, ... below `size`, in the graph of the tensor `beside`."""
    return ops.Range(draft_of(beside).constant(0), size, 1)


def flat_positions(x: Tensor) -> Tensor:
    """Return 0, 1, ... in x's shape."""
    return ops.Reshape(count_up_to(x, element_count(x)), shape_of(x))


def sum_all(x: Tensor) -> Tensor:
    """Return the sum of all elements, as a scalar."""
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


def mean_along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the mean over these axes, which stay with size 1."""
    return ops.ReduceMean(x, axes, keep_dims=True)


def sum_along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the sum over these axes, which stay with size 1."""
    return ops.ReduceSum(x, axes, keep_dims=True)
