"""Adding elements at the ends of dimensions, or taking them away."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Call, Gradients
from graphsdk.ops.rules.images import size_tensor, with_rank
from graphsdk.ops.rules.labels import Label, passing_through
from graphsdk.ops.rules.tensors import (
    NotYetKnown,
    as_dtype,
    count_up_to,
    scalar_like,
    shape_of,
    sum_all,
)

T = TypeVar("T")
PadMode = Literal["constant", "reflect", "edge", "circular"]


def pad_pairs(paddings: Sequence[T], paddings_contiguous: bool) -> list[tuple[T, T]]:
    """Return the padding before and after each dimension."""
    if paddings_contiguous:
        return list(zip(paddings[::2], paddings[1::2], strict=True))
    rank = len(paddings) // 2
    return list(zip(paddings[:rank], paddings[rank:], strict=True))


def _padded_size(dim: int, size: Dim, before: Dim | None, after: Dim | None, mode: PadMode) -> Dim:
    padded = dims.plus(dims.to_element(size), dims.plus(before, after))
    require(
        not isinstance(padded, int) or padded >= 0,
        f"the paddings {before} and {after} take more than dimension {dim} has, which is {size}",
    )
    if mode != "constant" and dims.is_static(size) and isinstance(before, int) and isinstance(after, int):
        kept = int(size) + min(before, 0) + min(after, 0)
        require(
            kept > 0 or max(before, after) <= 0, f"dimension {dim} has no element that the mode {mode!r} can repeat"
        )
    return dims.from_element(padded)


def _pad_type(
    x: TensorType, paddings: TensorType, constant_values: TensorType | None, mode: PadMode, paddings_contiguous: bool
) -> TensorType:
    if mode != "constant":
        checks.check_absent(f"has no meaning in the mode {mode!r}", constant_values=constant_values)
    if constant_values is not None:
        checks.check_same_dtype(x, constant_values=constant_values)
        checks.check_scalar(constant_values=constant_values)
    amounts = checks.static_elements("paddings", paddings)
    if amounts is None:
        return x.with_shape(checks.unknown_sizes(x.shape))
    require(len(amounts) % 2 == 0, "paddings must hold two numbers for each dimension")
    pairs = pad_pairs(amounts, paddings_contiguous)
    sizes = checks.shape_with_rank(f"for {len(amounts)} paddings, x", x, len(pairs))
    return x.with_shape(tuple(_padded_size(dim, size, *pairs[dim], mode) for dim, size in enumerate(sizes)))


@operator(_pad_type, same_in_fixed_point=True, fresh_output=True, linear_ports=linear_in(("x", "constant_values")))
def PadV3(
    x: Operand,
    paddings: Static,
    constant_values: Operand | None = None,
    *,
    mode: PadMode = "constant",
    paddings_contiguous: bool = True,
) -> Tensor:
    """Pads each dimension of x at both ends. A negative padding crops.

    Args:
        paddings: Two numbers or named sizes for each dimension.
        constant_values: The scalar that the mode "constant" pads with. By default it is 0.
        mode: From 1 2 3, two more at the end are 2 1 with "reflect", 3 3 with "edge" and 1 2 with "circular". A padding
            may be longer than x. "circular" repeats what is left after cropping.
        paddings_contiguous: Whether the order is [before0, after0, before1, after1, ...]. If False, it is ONNX's
            [before0, before1, ..., after0, after1, ...].
    """
    return emit(PadV3, locals())


def _remainder(x: Tensor, divisor: Tensor) -> Tensor:
    """Return Python's x % divisor for integers, with a divisor of at least 1."""
    divisor = ops.Maximum(divisor, 1)
    rest = x - x / divisor * divisor
    return ops.SelectV2(rest < 0, rest + divisor, rest)


def _padded_along(x: Tensor, dim: int, before: Tensor, after: Tensor, mode: PadMode, value: Tensor) -> Tensor:
    length = size_tensor(x, dim)
    positions = count_up_to(x, length + before + after) - before
    if mode == "constant":  # The value is put behind x, where every position outside x then points.
        one_slice = [1 if other == dim else size_tensor(x, other) for other in range(len(x.shape or ()))]
        x = ops.ConcatV2([x, ops.Fill(one_slice, value)], dim)
        sources = ops.SelectV2(positions < 0, length, ops.Minimum(positions, length))
    elif mode == "edge":
        sources = ops.Minimum(ops.Maximum(positions, 0), length - 1)
    elif mode == "reflect":
        period = 2 * (length - 1)
        phase = _remainder(positions, period)
        sources = ops.Minimum(phase, period - phase)
    else:
        first, stop = ops.Maximum(-before, 0), length + ops.Minimum(after, 0)
        sources = first + _remainder(positions - first, stop - first)
    return ops.GatherV2(x, sources, dim)


@PadV3.decomposition
def _pad_decomposition(
    x: Tensor, paddings: Tensor, constant_values: Tensor | None, mode: PadMode, paddings_contiguous: bool
) -> Tensor:
    amounts = checks.static_elements("paddings", type_of(paddings))
    if amounts is None and x.shape is None:
        raise NotYetKnown(f"it needs the rank of {x.name}; give the inputs shapes, with names for sizes that vary")
    amounts = amounts or (None,) * 2 * len(x.shape or ())
    x = with_rank(x, len(amounts) // 2)
    value = scalar_like(x, 0) if constant_values is None else constant_values
    for dim, pair in enumerate(pad_pairs(range(len(amounts)), paddings_contiguous)):
        if any(amounts[index] != 0 for index in pair):
            before, after = (as_dtype(paddings[index], dtypes.INT64) for index in pair)
            x = _padded_along(x, dim, before, after, mode, value)
    return x


@PadV3.gradient
def _pad_gradient(
    dy: Tensor, x: Tensor, paddings: Tensor, constant_values: Tensor | None, mode: PadMode, call: Call
) -> Gradients | None:
    if mode != "constant":
        return None
    (dx,) = call.again(x=dy, paddings=paddings * -1, constant_values=None)
    if constant_values is None:
        return {"x": dx}
    (is_padding,) = call.again(x=ops.Fill(shape_of(x), scalar_like(dy, 0)), constant_values=scalar_like(dy, 1))
    dvalue = sum_all(ops.SelectV2(is_padding > 0, dy, 0))
    return {"x": dx, "constant_values": ops.Reshape(dvalue, shape_of(constant_values))}


@PadV3.sharding
def _pad_sharding(node: Node, paddings: TensorType, paddings_contiguous: bool) -> Iterable[Label]:
    pairs = pad_pairs(paddings.known or (), paddings_contiguous)
    return passing_through(node, [dim for dim, pair in enumerate(pairs) if pair == (0, 0)], ports=["x"])
