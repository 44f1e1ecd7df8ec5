"""Gathering and scattering with indices into several dimensions at once. An index out of range is an error.

The last dimension of `indices` has some size n, and each of its rows holds an index into each of the first n dimensions
of x. So the rows pick parts of the shape x[n:], and all the parts together have the shape indices[:-1] + x[n:].
"""

from collections.abc import Iterator

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator
from graphsdk.ops.indexing import ScatterReduction
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, shape
from graphsdk.ops.rules.sorted_indices import are_distinct, are_not_negative
from graphsdk.ops.rules.tensors import NotYetKnown, filled_like, known_shape, shape_of, size_of


def _picked_type(x: TensorType, indices: TensorType) -> TensorType:
    checks.check_dtype(dtypes.INDICES, indices=indices)
    require(indices.shape != (), "indices cannot be a scalar")
    if x.shape is None or indices.shape is None or not dims.is_static(indices.shape[-1]):
        return x.with_shape(None)
    depth = int(indices.shape[-1])
    require(
        1 <= depth <= len(x.shape),
        f"the last dimension of indices must have a size from 1 to x's rank, which is {len(x.shape)}; it has {depth}",
    )
    return x.with_shape(indices.shape[:-1] + x.shape[depth:])


def _indexed_rank(indices: Tensor) -> int:
    depth = known_shape(indices)[-1]
    if not dims.is_static(depth):
        raise NotYetKnown(f"it needs the last dimension of {indices.name} to have a fixed size")
    return int(depth)


def _rows_and_their_indices(x: Tensor, indices: Tensor, allow_negative: bool) -> tuple[Tensor, Tensor]:
    """Return x with the indexed dimensions merged into one, and the indices into that."""
    depth = _indexed_rank(indices)
    sizes = [size_of(x, dim) for dim in range(depth)]
    return ops.Reshape(x, [-1], num_axes=depth), RavelIndices(indices, sizes, allow_negative=allow_negative)


@operator(_picked_type, same_in_fixed_point=True, linear_ports=linear_in("x"))
def GatherNd(x: Operand, indices: Auxiliary, *, negative_index_support: bool = False) -> Tensor:
    """Gives the parts of x that `indices` picks.

    With `negative_index_support`, a negative index counts from the end, rather than being an error.
    """
    return emit(GatherNd, locals())


@GatherNd.decomposition
def _gather_nd_decomposition(x: Tensor, indices: Tensor, negative_index_support: bool) -> Tensor:
    return ops.GatherV2(*_rows_and_their_indices(x, indices, negative_index_support), 0)


@GatherNd.gradient
def _gather_nd_gradient(dy: Tensor, x: Tensor, indices: Tensor) -> Gradients | None:
    if not _picks_sorted_rows(indices):
        return None
    return {"x": ops.UnsortedSegmentSum(dy, ops.Squeeze(indices, axis=[-1]), size_of(x, 0))}


def _picks_sorted_rows(indices: Tensor) -> bool:
    """The gradients for such indices take fewer steps than through a decomposition, and `shard` can follow them."""
    return indices.shape is not None and indices.shape[-1] == 1 and are_not_negative(indices)


@GatherNd.sharding
def _gather_nd_sharding(x: TensorType, indices: TensorType, y: TensorType) -> Iterator[Label]:
    for dim, size in enumerate(shape(y)):
        if dim < len(shape(indices)) - 1:
            yield Label({"indices": dim}, {0: dim}, size)
        else:
            yield Label({"x": dim + len(shape(x)) - len(shape(y))}, {0: dim}, size)


def _scatter_nd_type(
    x: TensorType, indices: TensorType, updates: TensorType, reduction: ScatterReduction
) -> TensorType:
    checks.check_dtype(dtypes.ANY if reduction == "none" else dtypes.NUMBERS, x=x)
    checks.check_same_dtype(x, updates=updates)
    checks.check_shape(_picked_type(x, indices).shape, updates=updates)
    return x


def _linear_ports_of_scatter(node: Node) -> list[tuple[str, ...]]:
    return [("x", "updates")] if node.attrs["reduction"] in ("none", "add") else []


@operator(_scatter_nd_type, linear_ports=_linear_ports_of_scatter)
def ScatterNdUpdate(
    x: Operand, indices: Auxiliary, updates: Operand, *, reduction: ScatterReduction = "none"
) -> Tensor:
    """Gives x with `updates` in place of the parts that `indices` picks. A negative index counts from the end.

    Of several updates to one place, the last counts. With the `reduction` "add", "mul", "max" or "min", they are all
    combined with x, and do not replace it.
    """
    return emit(ScatterNdUpdate, locals())


@ScatterNdUpdate.decomposition
def _scatter_nd_decomposition(x: Tensor, indices: Tensor, updates: Tensor, reduction: ScatterReduction) -> Tensor:
    rows, row_indices = _rows_and_their_indices(x, indices, allow_negative=True)
    new_rows = ops.Reshape(updates, [-1], num_axes=len(known_shape(row_indices)))
    column = ops.Reshape(row_indices, [-1] + [1] * (len(known_shape(rows)) - 1))
    updated = ops.ScatterElements(rows, ops.BroadcastTo(column, shape_of(new_rows)), new_rows, reduction=reduction)
    return ops.Reshape(updated, shape_of(x))


@ScatterNdUpdate.gradient
def _scatter_nd_gradient(dy: Tensor, indices: Tensor, updates: Tensor, reduction: ScatterReduction) -> Gradients | None:
    replaces_once = reduction == "none" and are_distinct(indices)
    if not _picks_sorted_rows(indices) or not (reduction == "add" or replaces_once):
        return None
    dx = ScatterNdUpdate(dy, indices, filled_like(updates, 0)) if replaces_once else dy
    return {"x": dx, "updates": GatherNd(dy, indices)}


@ScatterNdUpdate.sharding
def _scatter_nd_sharding(x: TensorType, indices: TensorType, updates: TensorType) -> Iterator[Label]:
    for dim in range(len(shape(indices)) - 1, len(shape(updates))):
        dim_of_x = dim + len(shape(x)) - len(shape(updates))
        yield Label({"x": dim_of_x, "updates": dim}, {0: dim_of_x}, shape(x)[dim_of_x])


def _ravel_type(indices: TensorType, sizes: TensorType) -> TensorType:
    checks.check_dtype(dtypes.INDICES, indices=indices)
    require(indices.shape != (), "indices cannot be a scalar")
    indexed = checks.static_shape("sizes", sizes)
    if indices.shape is not None and indexed is not None:
        dims.merge(indices.shape[-1], len(indexed), "the last dimension of indices and the number of sizes")
    return TensorType(dtypes.INT64, indices.shape and indices.shape[:-1])


@operator(_ravel_type, internal=True, stops_gradient=True)
def RavelIndices(indices: Auxiliary, sizes: Static, *, allow_negative: bool) -> Tensor:
    """Checks each row of indices, and gives its row-major position in a tensor of these sizes."""
    return emit(RavelIndices, locals())


@RavelIndices.sharding
def _ravel_sharding(y: TensorType) -> Iterator[Label]:
    for dim, size in enumerate(shape(y)):
        yield Label({"indices": dim}, {0: dim}, size)
