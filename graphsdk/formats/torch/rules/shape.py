"""Views and other operators that only move elements: reshaping, transposing, slicing, joining and padding."""

from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.rules.call import (
    TorchCall,
    axis_of,
    fixed,
    inverse_of,
    is_number,
    rank,
    rule,
    transposed,
    write_back,
)
from graphsdk.formats.torch.sizes import Number, Size, dim_of
from graphsdk.ir import dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.padding import PadMode
from graphsdk.ops.rules.tensors import known_shape

_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int")
_SQUEEZES = ("squeeze", "squeeze.dim", "squeeze.dims")


@rule(*_RESHAPES, *_SQUEEZES)
def _reshape(call: TorchCall, x: Tensor, *how: Any) -> Tensor:
    return call.reshape(x, call.sizes())


@rule("unsqueeze")
def _unsqueeze(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return ops.Unsqueeze(x, axes=[dim])


@write_back(*_RESHAPES, *_SQUEEZES, "unsqueeze")
def _reshape_back(call: TorchCall, base: Tensor, view: Tensor, *how: Any) -> Tensor:
    return call.reshape(view, call.sizes())


@rule("expand")
def _expand(call: TorchCall, x: Tensor, sizes: Sequence[Size], implicit: bool) -> Tensor:
    return call.broadcast(x, call.sizes())


@rule("repeat")
def _repeat(call: TorchCall, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    padded = call.reshape(x, [*[1] * (len(repeats) - rank(x)), *call.sizes_of(x)])
    pairs = zip(known_shape(padded), repeats, strict=True)
    if all(size == 1 or is_number(count, 1) for size, count in pairs):
        return call.broadcast(padded, call.sizes())
    return ops.Tile(padded, call.vector(repeats))


@rule("permute")
def _permute(call: TorchCall, x: Tensor, order: Sequence[int]) -> Tensor:
    return transposed(x, [axis_of(x, dim) for dim in order])


@rule("transpose.int")
def _transpose(call: TorchCall, x: Tensor, dim0: int, dim1: int) -> Tensor:
    swapped = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return transposed(x, [swapped.get(dim, dim) for dim in range(rank(x))])


@write_back("transpose.int")
def _transpose_back(call: TorchCall, base: Tensor, view: Tensor, dim0: int, dim1: int) -> Tensor:
    return _transpose(call, view, dim0, dim1)


@write_back("permute")
def _permute_back(call: TorchCall, base: Tensor, view: Tensor, order: Sequence[int]) -> Tensor:
    return transposed(view, inverse_of([axis_of(view, dim) for dim in order]))


@rule("t")
def _transpose_matrix(call: TorchCall, x: Tensor) -> Tensor:
    return _transpose(call, x, 0, -1)


def along(x: Tensor, dim: int, index: int | slice) -> Tensor:
    """Return x indexed in one dimension."""
    return x[(slice(None),) * dim + (index,)]


def narrow(call: TorchCall, x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    """Return `length` entries of a dimension from `start` on. All of them must exist."""
    if is_number(start, 0) and dim_of(length) == known_shape(x)[dim] != dims.UNKNOWN:
        return x
    offsets: list[Size] = [0] * rank(x)
    lengths: list[Size] = [-1] * rank(x)
    offsets[dim], lengths[dim] = start, length
    return ops.Slice(x, call.vector(offsets), call.vector(lengths))


def _position(bound: Size | None, size: Size) -> Size:
    """Return where a slice with this first bound starts, from 0 to the size, as Python counts."""
    if bound is None or is_number(bound, 0):
        return 0
    if isinstance(bound, int) and isinstance(size, int):
        return min(max(bound + size if bound < 0 else bound, 0), size)
    if isinstance(bound, int):
        return ops.Maximum(size + bound, 0) if bound < 0 else ops.Minimum(size, bound)
    return ops.SelectV2(bound < 0, ops.Maximum(size + bound, 0), ops.Minimum(size, bound))


@rule("slice.Tensor")
def _slice(call: TorchCall, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    dim = axis_of(x, dim)
    (stride,) = fixed("the step", [step])
    if not call.symbols.can_compute_shape(call.fake_result):  # torch knows nothing of bounds that depend on data.
        return along(x, dim, slice(start, end, stride))
    size, length = call.sizes_of(x)[dim], call.sizes()[dim]
    if is_number(step, 1) and dim_of(length) == dim_of(size) != dims.UNKNOWN and isinstance(start, int | None):
        return x
    if is_number(step, 1) and not isinstance(size, int) and _is_safe_at_any_size(start, length):
        return narrow(call, x, dim, 0, length)
    if is_number(step, 1) and isinstance(size, int) and not isinstance(length, int):
        return narrow(call, x, dim, _position(start, size), length)
    return along(x, dim, slice(start, end, stride))


def _is_safe_at_any_size(start: Size | None, length: Size) -> bool:
    """Whether a slice from 0 has a named length that is never negative. Such a length is worth keeping in the type."""
    is_named = isinstance(dim_of(length), str) and not dims.may_be_negative(dim_of(length))
    return is_named and (start is None or is_number(start, 0))


@rule("select.int")
def _select(call: TorchCall, x: Tensor, dim: int, index: Size) -> Tensor:
    if isinstance(index, int):
        return along(x, axis_of(x, dim), index)
    return ops.GatherV2(x, index, axis_of(x, dim), negative_index_support=True)


@rule("slice_scatter")
@write_back("slice.Tensor")
def _slice_scatter(
    call: TorchCall, x: Tensor, source: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    dim = axis_of(x, dim)
    source = call.cast(source)
    size, length = call.sizes()[dim], call.sizes_of(source)[dim]
    if dim_of(length) == dim_of(size) != dims.UNKNOWN:
        return source
    first = _position(start, size)
    if not is_number(step, 1):
        positions = call.count_up_to(length) * step + first
        column = call.reshape(positions, [length, *[1] * (rank(x) - dim - 1)])
        return ops.ScatterElements(x, call.broadcast(column, call.sizes_of(source)), source, axis=dim)
    parts = [along(x, dim, slice(first)), source, along(x, dim, slice(first + length, None))]
    return ops.ConcatV2([part for part in parts if known_shape(part)[dim] != 0 or part is source], dim)


@rule("select_scatter")
@write_back("select.int")
def _select_scatter(call: TorchCall, x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    return _slice_scatter(call, x, ops.Unsqueeze(source, axes=[axis_of(x, dim)]), dim, index, None, 1)


@rule("split_with_sizes", "split.Tensor", "chunk")
def _split(call: TorchCall, x: Tensor, how: Any, dim: int) -> list[Tensor]:
    dim = axis_of(x, dim)
    lengths = [call.sizes(output)[dim] for output in range(len(call.fake_result))]
    return ops.SplitV(x, call.vector(lengths), dim, len(lengths), num_split=len(lengths))


@rule("unbind.int")
def _unbind(call: TorchCall, x: Tensor, dim: int) -> list[Tensor]:
    return [along(x, axis_of(x, dim), index) for index in range(len(call.fake_result))]


@rule("cat")
def _cat(call: TorchCall, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # torch lets an empty vector stand beside tensors of any shape.
    parts = [call.cast(x) for x in tensors if x.shape != (0,)] or [call.cast(tensors[0])]
    return parts[0] if len(parts) == 1 else ops.ConcatV2(parts, axis_of(parts[0], dim))


@rule("stack")
def _stack(call: TorchCall, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return _cat(call, [ops.Unsqueeze(x, axes=[dim]) for x in tensors], dim)


@rule("flip")
def _flip(call: TorchCall, x: Tensor, flipped: Sequence[int]) -> Tensor:
    axes = {axis_of(x, dim) for dim in flipped}
    return x[tuple(slice(None, None, -1 if dim in axes else 1) for dim in range(rank(x)))] if rank(x) else x


@rule("tril")
def _tril(call: TorchCall, x: Tensor, diagonal: Size) -> Tensor:
    if isinstance(diagonal, int):
        return ops.Tril(x, diagonal=diagonal)
    return ops.SelectV2(_diagonal_numbers(call) <= diagonal, x, call.cast(0))


@rule("triu")
def _triu(call: TorchCall, x: Tensor, diagonal: Size) -> Tensor:
    if isinstance(diagonal, int):
        return ops.Triu(x, diagonal=diagonal)
    return ops.SelectV2(_diagonal_numbers(call) >= diagonal, x, call.cast(0))


def _diagonal_numbers(call: TorchCall) -> Tensor:
    """Return column - row for each element of the result's matrices."""
    *_, rows, columns = call.sizes()
    return call.count_up_to(columns) - call.count_up_to(rows)[:, None]


def _paddings(call: TorchCall, x: Tensor, pad: Sequence[Size]) -> Any:
    """Return torch's pairs, which start with the last dimension, as PadV3 takes them."""
    pairs = [pad[position : position + 2] for position in range(0, len(pad), 2)]
    return call.vector([*[0, 0] * (rank(x) - len(pairs)), *(size for pair in reversed(pairs) for size in pair)])


@rule("constant_pad_nd")
def _constant_pad(call: TorchCall, x: Tensor, pad: Sequence[Size], value: Number) -> Tensor:
    return x if all(is_number(size, 0) for size in pad) else ops.PadV3(x, _paddings(call, x, pad), call.cast(value))


def _padding(mode: PadMode) -> Callable[..., Tensor]:
    return lambda call, x, pad: ops.PadV3(x, _paddings(call, x, pad), mode=mode)


rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(_padding("reflect"))
rule("replication_pad1d", "replication_pad2d", "replication_pad3d")(_padding("edge"))


@rule("pad")
def _pad(call: TorchCall, x: Tensor, pad: Sequence[Size], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return _constant_pad(call, x, pad, value or 0)
    modes: dict[str, PadMode] = {"reflect": "reflect", "replicate": "edge", "circular": "circular"}
    return _padding(modes[mode])(call, x, pad)
