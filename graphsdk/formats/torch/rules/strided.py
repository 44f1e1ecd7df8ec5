"""Views that pick elements at regular steps, such as diagonals and windows, and writing into them."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.rules.call import (
    TorchCall,
    axis_of,
    inverse_of,
    is_number,
    rank,
    rule,
    transposed,
    write_back,
)
from graphsdk.formats.torch.sizes import Size, element_count
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor


def _with_flat_matrices(call: TorchCall, x: Tensor, dim1: int, dim2: int) -> tuple[Tensor, list[int]]:
    """Move two dimensions to the end, and join them. Return the order of the dimensions too."""
    pair = [axis_of(x, dim1), axis_of(x, dim2)]
    order = [*(dim for dim in range(rank(x)) if dim not in pair), *pair]
    *others, rows, columns = (call.sizes_of(x)[dim] for dim in order)
    return call.reshape(transposed(x, order), [*others, rows * columns]), order


def _diagonal_positions(call: TorchCall, length: Size, offset: int, columns: Size) -> Tensor:
    return call.count_up_to(length) * (columns + 1) + (offset if offset >= 0 else columns * -offset)


@rule("diagonal")
def _diagonal(call: TorchCall, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    flat, _ = _with_flat_matrices(call, x, dim1, dim2)
    positions = _diagonal_positions(call, call.sizes()[-1], offset, call.sizes_of(x)[dim2])
    return ops.GatherV2(flat, positions, rank(flat) - 1)


@rule("diagonal_scatter")
@write_back("diagonal")
def _diagonal_scatter(call: TorchCall, x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    flat, order = _with_flat_matrices(call, x, dim1, dim2)
    sizes = call.sizes_of(source)
    positions = call.broadcast(_diagonal_positions(call, sizes[-1], offset, call.sizes()[dim2]), sizes)
    written = ops.ScatterElements(flat, positions, call.cast(source), axis=-1)
    return transposed(call.reshape(written, [call.sizes()[dim] for dim in order]), inverse_of(order))


@rule("unfold")
def _unfold(call: TorchCall, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not rank(x):
        return call.broadcast(x, call.sizes())
    axis = axis_of(x, dim)
    positions = call.count_up_to(call.sizes()[axis])[:, None] * step + call.count_up_to(size)
    windows = ops.GatherV2(x, positions, axis)
    return transposed(windows, [*(own for own in range(rank(windows)) if own != axis + 1), axis + 1])


def _order_in_memory(call: TorchCall) -> list[int]:
    """Return the first argument's dimensions from the longest stride to the shortest."""
    fake = call.arguments[0].fake
    order = internals.dense_order(fake)
    starts_at_zero = is_number(call.symbols.number(fake.storage_offset()), 0)
    require(order is not None and starts_at_zero, "it reads memory that is not the tensor's own; clone that first")
    return order or []


def _strided_positions(call: TorchCall, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Tensor:
    positions = call.cast(0 if offset is None else offset, dtypes.INT64)
    for size, stride in zip(sizes, strides, strict=True):
        positions = ops.Unsqueeze(positions, axes=[-1]) + call.count_up_to(size) * stride
    return positions


@rule("as_strided")
def _as_strided(
    call: TorchCall, x: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    memory = ops.Reshape(transposed(x, _order_in_memory(call)), [-1])
    return ops.GatherV2(memory, _strided_positions(call, sizes, strides, offset), 0)


@rule("as_strided_scatter")
def _as_strided_scatter(
    call: TorchCall, x: Tensor, source: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    order = _order_in_memory(call)
    operands = (transposed(x, order), _strided_positions(call, sizes, strides, offset), call.cast(source))
    memory = ops.ScatterElements(*(ops.Reshape(operand, [-1]) for operand in operands))
    return transposed(call.reshape(memory, [call.sizes()[dim] for dim in order]), inverse_of(order))


@rule("resize")
def _resize(call: TorchCall, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Give the first elements of the memory. torch leaves those beyond its end undefined, and here they are 0."""
    require(call.arguments[0].owner() is call.arguments[0], "it resizes a view; clone that first")
    require(call.fake_result.is_contiguous(), "its memory_format is not implemented")
    memory = ops.Reshape(transposed(x, _order_in_memory(call)), [-1])
    extra = element_count(sizes) - element_count(call.sizes_of(x))
    return call.reshape(ops.PadV3(memory, call.vector([0, extra])), sizes)
