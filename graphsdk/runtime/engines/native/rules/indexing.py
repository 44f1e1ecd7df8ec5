"""Gathers, and writes into a cache. Indices are checked by an instruction of their own before they are used."""

import functools
import math

from graphsdk import ops
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ops.linalg import transposes
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.encoding import FORMATS
from graphsdk.runtime.engines.native.expressions import FLOAT_TYPES
from graphsdk.runtime.engines.native.rules.registry import rule
from graphsdk.runtime.engines.native.views import View
from graphsdk.runtime.engines.native.weights import stored_form
from graphsdk.runtime.engines.nodes import NEGATIVE_INDEX_REMEDY, check_fits, check_index_range

_LOOKED_UP_ELEMENT_NANOSECONDS = 1


def _indices_into(asm: Assembler, node: Node, port: str, size: int, *, allow_negative: bool, remedy: str = "") -> View:
    check = functools.partial(check_index_range, size=size, port=port, allow_negative=allow_negative, remedy=remedy)
    lowest = -size if allow_negative else 0
    return asm.checked_indices(node.input(port), lowest=lowest, highest=size - 1, wrap=size, check=check)


def _gather_axes(node: Node) -> tuple[int, int]:
    """Return the number of batch dimensions, and the axis."""
    batch_dims = node.attrs["batch_dims"]
    if batch_dims < 0:
        batch_dims += len(node.input("indices").type.sizes)
    return batch_dims, node.static_ints("axis")[0] % len(node.input("x").type.sizes)


def _is_held_as_panels(asm: Assembler, table: Value) -> bool:
    """Whether a table is smaller as panels than in its own dtype, or a product needs it as panels anyway."""
    if not table.node.is_constant or len(table.type.sizes) != 2:
        return False
    if dtypes.unpacked(table.type.dtype) not in FLOAT_TYPES:
        return False
    stored = stored_form(table.node.attrs["value"])
    products = [user for user in asm.graph.users[table] if user and user.traits.transpose_flags]
    is_tied = any(user.input("x2") == table and transposes(user)[1] for user in products)
    return is_tied or stored.is_in_blocks or stored.source.dtype is not table.type.dtype


def _look_up(asm: Assembler, node: Node, indices: View) -> View:
    panels = asm.weights.panels(node.input("x").node.attrs["value"])
    result = asm.allocate(node.type.sizes)
    asm.emit(
        "LookUp",
        nanoseconds=result.size * _LOOKED_UP_ELEMENT_NANOSECONDS,
        format=FORMATS[panels.format],
        count=indices.size,
        depth=panels.depth,
        first=panels.first,
        width=result.shape[-1],
        panels=panels.view,
        indices=indices,
        result=result,
    )
    return result


def _can_gather(node: Node) -> bool:
    table = node.input("x").type
    return table.dtype not in dtypes.BLOCKS or (len(table.sizes) == 2 and _gather_axes(node) == (0, 0))


@rule(ops.GatherV2, when=_can_gather)
def gather(asm: Assembler, node: Node) -> View:
    batch_dims, axis = _gather_axes(node)
    sizes = node.input("x").type.sizes
    allow_negative = node.attrs["negative_index_support"]
    indices = _indices_into(
        asm, node, "indices", sizes[axis], allow_negative=allow_negative, remedy=NEGATIVE_INDEX_REMEDY
    )
    if axis == 0 and _is_held_as_panels(asm, node.input("x")):
        return _look_up(asm, node, indices)
    batch, before, after = (
        math.prod(sizes[:batch_dims]),
        math.prod(sizes[batch_dims:axis]),
        math.prod(sizes[axis + 1 :]),
    )
    x = asm.reshaped(asm.view(node.input("x")), (batch, before, sizes[axis], after))
    result = asm.allocate((batch, before, indices.size // batch, after), x.dtype)
    first_entries = x.narrowed(2, 0, 1).broadcast_to(result.shape)
    asm.copy(
        first_entries, result, indices=asm.reshaped(indices, (batch, 1, result.shape[2], 1)), source_step=x.strides[2]
    )
    return asm.reshaped(result, node.type.sizes)


@rule(ops.GatherElements)
def gather_elements(asm: Assembler, node: Node) -> View:
    x = asm.view(node.input("x"))
    dim = node.attrs["dim"] % len(x.shape)
    indices = _indices_into(asm, node, "index", x.shape[dim], allow_negative=True)
    first_entries = x.with_dims(indices.shape, [0 if own == dim else stride for own, stride in enumerate(x.strides)])
    return asm.copy(first_entries, asm.allocate(indices.shape, x.dtype), indices=indices, source_step=x.strides[dim])


def _may_fit(node: Node) -> bool:
    axis: int = node.attrs["axis"]
    return node.input("updates").type.sizes[axis] <= node.type.sizes[axis]


@rule(ops.Scatter, when=_may_fit)
def scatter(asm: Assembler, node: Node) -> View:
    cache, starts, updates = node.operands
    axis = node.attrs["axis"]
    capacity, count = cache.type.sizes[axis], updates.type.sizes[axis]

    def check(smallest: int, largest: int) -> None:
        check_fits(smallest, count, capacity)
        check_fits(largest, count, capacity)

    indices = asm.checked_indices(starts, lowest=0, highest=capacity - count, check=check)
    source, result = asm.view(updates), asm.view(cache)
    if node not in asm.in_place:
        result = asm.copy(result, asm.allocate(result.shape, result.dtype))
    by_batch = asm.reshaped(indices, (indices.size,) + (1,) * (len(result.shape) - 1))
    asm.copy(source, result.narrowed(axis, 0, count), indices=by_batch, target_step=result.strides[axis])
    return result
