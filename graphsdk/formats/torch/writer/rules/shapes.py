"""The rules of the operators that make, reshape, cut and join tensors."""

from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, dtype_text, number_text, tuple_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ops.creation import DivideSize, RequireSize
from graphsdk.ops.rules.checks import normalize_axes
from graphsdk.ops.slicing import Key, StridedSliceGrad, key_of, written_key

_LARGEST_PLAIN_STEP = 2**31  # torch overflows on a far larger one.


@rule(ops.Shape)
def shape_of(x: Argument, y: TensorType, code: Code) -> str:
    return call("torch.tensor", f"{x}.shape", dtype=dtype_text(y.dtype), device=code.device)


@rule(DivideSize)
def divide_size(size: Argument, parts: int, code: Code) -> str:
    if size.constants is None:
        code.require(f"{size.item} % {parts} == 0", f"a size of the inputs must divide by {parts}")
    return code.full("()", f"{size.item} // {parts}", dtypes.INT64)


@rule(RequireSize)
def require_size(size: Argument, minimum: int | None, maximum: int | None, message: str, code: Code) -> str:
    bounds = [str(bound) for bound in (minimum, size.item, maximum) if bound is not None]
    if size.constants is None and len(bounds) > 1:
        code.require(" <= ".join(bounds), message)
    return code.full("()", size.item, dtypes.INT64)


@rule(ops.Range)
def range_(start: Argument, limit: Argument, delta: Argument, is_closed: bool, y: TensorType, code: Code) -> str:
    stop = limit.item
    if is_closed:
        stop += f" + (1 if {delta.item} > 0 else -1)"
    if start.ints == [0] and delta.ints == [1]:
        is_never_negative = y.shape != (dims.UNKNOWN,) and min(limit.constants or [0]) >= 0
        return call("torch.arange", stop if is_never_negative else f"max({stop}, 0)", device=code.device)
    count = f"len(range({start.item}, {stop}, {delta.item}))"  # torch refuses a range that is empty.
    return f"{call('torch.arange', count, device=code.device)} * {delta.item} + {start.item}"


@rule(ops.Fill)
def fill(shape: Argument, value: Argument, /, code: Code) -> str:
    if value.is_scalar:
        return code.full(shape.sequence, value.scalar_or_tensor, value.dtype)
    return f"{value}.reshape(()).expand({shape.sizes})"


@rule(ops.BroadcastTo)
def broadcast_to(x: Argument, shape: Argument) -> str:
    return f"{x}.expand({shape.sizes})"


@rule(ops.Reshape)
def reshape(x: Argument, shape: Argument, axis: int, num_axes: int) -> str:
    if (axis, num_axes) == (0, -1):
        return f"{x}.reshape({shape.sizes})"
    start = axis if axis >= 0 else x.rank + axis + 1
    stop = x.rank if num_axes == -1 else start + num_axes
    flat = f"{x}.unsqueeze({start})" if stop == start else str(x)
    if stop > start + 1:
        flat = f"{x}.flatten({start}, {stop - 1})"
    if shape.ints == [-1]:
        return flat
    return f"{flat}.squeeze({start})" if shape.numbers == [] else f"{flat}.unflatten({start}, {shape.sequence})"


@rule(ops.Unsqueeze)
def unsqueeze(x: Argument, axes: Sequence[int]) -> str:
    has_both_signs = min(axes, default=0) < 0 <= max(axes, default=0)
    ordered = sorted(normalize_axes(axes, x.rank + len(axes)) if has_both_signs else axes, key=abs)
    return str(x) + "".join(f".unsqueeze({axis})" for axis in ordered)


@rule(ops.Squeeze)
def squeeze(x: Argument, axis: Sequence[int], code: Code) -> str:
    for dim in axis:
        if x.shape is None or x.shape[dim] != 1:  # torch would keep the dimension.
            code.require(f"{x}.shape[{dim}] == 1", f"dimension {dim} must have size 1 to be squeezed")
    return f"{x}.squeeze({', '.join(map(str, axis))})"


@rule(ops.Transpose)
def transpose(x: Argument, perm: Argument) -> str:
    order = perm.ints or []
    moved = [dim for dim, source in enumerate(order) if source % len(order) != dim]
    return f"{x}.transpose({moved[0]}, {moved[1]})" if len(moved) == 2 else f"{x}.permute({perm.sizes})"


@rule(ops.ConcatV2)
def concat(x: list[Argument], concat_dim: Argument) -> str:
    return f"torch.cat([{', '.join(map(str, x))}], {concat_dim.item})"


@rule(ops.Split)
def split(split_dim: Argument, x: Argument, num_split: int, y: TensorType) -> str:
    dim = split_dim.item
    if num_split == 1:
        return str(x)
    if split_dim.ints and y.shape and dims.is_static(y.shape[split_dim.ints[0]]):
        return f"{x}.chunk({num_split}, {dim})"
    return f"{x}.split([{x}.shape[{dim}] // {num_split}] * {num_split}, {dim})"  # chunk would take a remainder.


@rule(ops.SplitV)
def split_v(x: Argument, size_splits: Argument, split_dim: Argument, num_split: int) -> str:
    if size_splits.ints and -1 not in size_splits.ints:
        parts = f"{x}.split({size_splits.sequence}, {split_dim.item})"
    else:
        parts = f"operators.split({x}, {size_splits.sequence}, {split_dim.item})"
    return f"{parts}[0]" if num_split == 1 else parts


@rule(ops.Slice)
def slice_(x: Argument, offsets: Argument, size: Argument, y: TensorType) -> str:
    may_become_minus_one = size.ints is None and dims.UNKNOWN in (y.shape or ())
    if offsets.ints is None or size.numbers is None or x.shape is None or y.shape is None or may_become_minus_one:
        return f"operators.block({x}, {offsets.sequence}, {size.sequence})"
    result = str(x)
    for dim, (offset, length) in enumerate(zip(offsets.ints, size.numbers, strict=True)):
        reaches_the_end = length == number_text(-1)
        if offset or not (reaches_the_end or x.shape[dim] == y.shape[dim] != dims.UNKNOWN):
            result += f".narrow({dim}, {offset}, {f'{x}.shape[{dim}] - {offset}' if reaches_the_end else length})"
    return result


def _key(begin: Argument, end: Argument, strides: Argument, masks: Mapping[str, int]) -> list[Any]:
    """Return a StridedSlice's index, in which each bound is an expression."""
    return written_key(begin.items, end.items, strides.items, masks)


def _as_subscript(item: str | slice | EllipsisType | None) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    return f"{item.start or ''}:{item.stop or ''}" + ("" if item.step == "1" else f":{item.step}")


def _as_tuple(key: Sequence[Any]) -> str:
    return tuple_text(
        call("slice", item.start, item.stop, item.step) if isinstance(item, slice) else _as_subscript(item)
        for item in key
    )


@rule(ops.StridedSlice)
def strided_slice(x: Argument, begin: Argument, end: Argument, strides: Argument, node: Node) -> str:
    key = _key(begin, end, strides, node.attrs)
    if strides.ints is None or not all(0 < step < _LARGEST_PLAIN_STEP for step in strides.ints):
        return f"operators.index({x}, {_as_tuple(key)})"
    calls = _as_calls(key_of(node, x.rank), x.shape) if x.shape is not None else None
    if calls is not None:
        return f"{x}{calls}"
    return f"{x}[{', '.join(map(_as_subscript, key))}]" if key else str(x)


def _as_calls(key: Key | None, shape: dims.Shape) -> str | None:
    """Return an index as calls of methods, if its sizes are known. Unlike a subscript, those run on a fake GPU."""
    if key is None:
        return None
    calls = []
    sizes = iter(shape)
    dim = 0
    for item in key:
        size = 1 if item is None else next(sizes)
        if isinstance(item, int):
            calls.append(f".select({dim}, {item})")
            continue
        if item is None:
            calls.append(f".unsqueeze({dim})")
        elif item != slice(None, None, 1):
            if item.step != 1 or not dims.is_static(size):
                return None
            picked = range(int(size))[item]
            calls.append(f".narrow({dim}, {picked.start}, {len(picked)})")
        dim += 1
    return "".join(calls)


@rule(StridedSliceGrad)
def strided_slice_grad(
    output_grad: Argument, begin: Argument, end: Argument, strides: Argument, shape: Argument, attrs: Mapping[str, int]
) -> str:
    return f"operators.placed_in_zeros({output_grad}, {shape.sequence}, {_as_tuple(_key(begin, end, strides, attrs))})"


@rule(ops.Tril, ops.Triu)
def triangle(x: Argument, diagonal: int, node: Node) -> str:
    diagonal = min(max(diagonal, -_LARGEST_PLAIN_STEP), _LARGEST_PLAIN_STEP)
    return f"torch.{node.op.name.lower()}({x}, {diagonal})"
