"""Repeating a tensor, keeping a triangle of it, and one-hot codes."""

from collections.abc import Iterable, Iterator

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, Elements
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.labels import Label, dims_except, passing_through, shape
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, known_shape, scalar_like, size_of


def _tile_type(x: TensorType, multiples: TensorType) -> TensorType:
    checks.check_dtype(dtypes.ANY, x=x)
    counts = checks.static_shape("multiples", multiples)
    if counts is None:
        return x.with_shape(checks.unknown_sizes(x.shape))
    sizes = checks.shape_with_rank(f"for {len(counts)} multiples, x", x, len(counts))
    return x.with_shape(tuple(map(dims.product, zip(sizes, counts, strict=True))))


@operator(_tile_type, copies_input=True, same_in_fixed_point=True)
def Tile(x: Operand, multiples: Static) -> Tensor:
    """Repeats the whole of x, multiples[i] times along dimension i. There is one multiple for each dimension."""
    return emit(Tile, locals())


@Tile.known_values
def _tile_values(x: TensorType, multiples: TensorType) -> Elements | None:
    if x.known is None or not multiples.ints or multiples.ints[0] > MAX_KNOWN_ELEMENTS:
        return None
    return x.known * multiples.ints[0]


@Tile.decomposition
def _tile_decomposition(x: Tensor, multiples: Tensor) -> Tensor:
    """It takes one dimension at a time, since all at once would need twice the rank."""
    rank = len(known_shape(x))
    for dim, count in enumerate(type_of(multiples).known or (None,) * rank):
        if count != 1:
            sizes = [size_of(x, own) for own in range(rank)]
            sizes.insert(dim, count if isinstance(count, int) else ops.Reshape(multiples, [-1])[dim])
            copies = ops.BroadcastTo(ops.Unsqueeze(x, axes=[dim]), sizes)
            x = ops.Reshape(copies, [-1], axis=dim, num_axes=2)
    return x


@Tile.sharding
def _tile_sharding(x: TensorType, multiples: TensorType) -> Iterator[Label]:
    for dim, count in enumerate(multiples.known or ()):
        if count == 1:
            yield Label({"x": dim}, {0: dim}, shape(x)[dim])


def _triangle_type(x: TensorType) -> TensorType:
    checks.check_dtype(dtypes.ANY, x=x)
    require(x.shape is None or len(x.shape) >= 2, "x must have at least 2 dimensions")
    return x


def _diagonal_of_each_element(x: Tensor) -> Tensor:
    """Return the column less the row, for the matrices in the last two dimensions."""
    return count_up_to(x, size_of(x, -1)) - count_up_to(x, size_of(x, -2))[:, None]


@operator(_triangle_type, linear=True, same_in_fixed_point=True)
def Tril(x: Operand, *, diagonal: int = 0) -> Tensor:
    """Gives the matrices in the last two dimensions of x with zeros above a `diagonal`.

    The main diagonal is 0, and those above it count up from 1.
    """
    return emit(Tril, locals())


@Tril.decomposition
def _tril_decomposition(x: Tensor, diagonal: int) -> Tensor:
    return ops.SelectV2(_diagonal_of_each_element(x) > diagonal, scalar_like(x, 0), x)


@operator(_triangle_type, linear=True, same_in_fixed_point=True)
def Triu(x: Operand, *, diagonal: int = 0) -> Tensor:
    """Gives the matrices in the last two dimensions of x with zeros below a `diagonal`, which counts as in Tril."""
    return emit(Triu, locals())


@Triu.decomposition
def _triu_decomposition(x: Tensor, diagonal: int) -> Tensor:
    return ops.SelectV2(_diagonal_of_each_element(x) < diagonal, scalar_like(x, 0), x)


@Tril.sharding
@Triu.sharding
def _triangle_sharding(node: Node, y: TensorType) -> Iterable[Label]:
    return passing_through(node, dims_except(y, -2, -1))


def _one_hot_type(
    x: TensorType, depth: TensorType, on_value: TensorType, off_value: TensorType, axis: int
) -> TensorType:
    checks.check_dtype(dtypes.INTEGERS - {dtypes.UINT64}, x=x)
    checks.check_scalar(on_value=on_value, off_value=off_value)
    size = checks.static_size("depth", depth)
    dtype = dtypes.promote(on_value.dtype, off_value.dtype)
    if x.shape is None:
        return TensorType(dtype, None)
    axis = checks.normalize_axis(axis, len(x.shape) + 1)
    return TensorType(dtype, (*x.shape[:axis], size, *x.shape[axis:]))


@operator(_one_hot_type, same_in_fixed_point=True)
def OneHot(x: Auxiliary, depth: Static, on_value: Operand, off_value: Operand, *, axis: int = -1) -> Tensor:
    """Gives a new dimension of size `depth` at `axis`, with `on_value` at the index x and `off_value` elsewhere.

    An index that is negative, or not below `depth`, gives only `off_value`.
    """
    return emit(OneHot, locals())


@OneHot.decomposition
def _one_hot_decomposition(x: Tensor, depth: Tensor, on_value: Tensor, off_value: Tensor, axis: int) -> Tensor:
    trailing_dims = -1 - axis if axis < 0 else len(known_shape(x)) - axis
    positions = ops.Unsqueeze(count_up_to(x, depth), axes=range(1, trailing_dims + 1))
    is_on = ops.Equal(ops.Unsqueeze(as_dtype(x, dtypes.INT64), axes=[axis]), positions)
    return ops.SelectV2(is_on, ops.Reshape(on_value, []), ops.Reshape(off_value, []))
