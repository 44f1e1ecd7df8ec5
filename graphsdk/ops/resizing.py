"""Resampling a tensor to other sizes."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dims import Shape
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.images import Attributes, size_tensor, sizes_of_part, with_rank
from graphsdk.ops.rules.labels import Label, NodePart, passing_through, shape
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, count_up_to, known_shape

Transformation = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _resize_type(x: TensorType, sizes: TensorType, scales: Sequence[float], mode: str) -> TensorType:
    if mode != "nearest":
        checks.check_dtype(dtypes.FLOATS, **{f"in the mode {mode!r}, x": x})
    require(all(scale > 0 for scale in scales), f"scales must be above 0; got {list(scales)}")
    new_shape = checks.static_shape("sizes", sizes)
    if new_shape is None:
        new_shape = checks.unknown_sizes(x.shape)
    if new_shape is None:
        return x
    old_shape = checks.shape_with_rank(f"for {len(new_shape)} sizes, x", x, len(new_shape))
    require(len(scales) in (0, len(new_shape)), "scales must be empty, or hold a number for each dimension")
    for dim, (old, new) in enumerate(zip(old_shape, new_shape, strict=True)):
        require(old != 0 or not dims.differ(new, 0), f"dimension {dim} is empty, so it cannot be resized to {new}")
        if scales and dims.is_static(old) and dims.is_static(new):
            is_near = math.isclose(int(old) * scales[dim], int(new), rel_tol=1e-6, abs_tol=1)
            require(is_near, f"the scale {scales[dim]} does not turn the size {old} of dimension {dim} into {new}")
    return x.with_shape(new_shape)


@operator(_resize_type, linear_ports=linear_in("x"))
def Resize(
    x: Operand,
    sizes: Static,
    *,
    scales: Sequence[float] = (),
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: NearestMode = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    fp32_positions: bool = False,
) -> Tensor:
    """Resamples x along each dimension whose size changes, as ONNX's Resize does without antialiasing.

    Args:
        sizes: The whole shape of the output.
        scales: A factor for each dimension, which the positions are computed from. It must give the new size to
            within 1. If the list is empty, each factor is the new size over the old.
        mode: "nearest" takes one element, of any dtype. "linear" weights two along each dimension, and "cubic" four.
        coordinate_transformation_mode: Where element i of the output lies in x. With "half_pixel" that is
            (i + 0.5) / scale - 0.5, and with "asymmetric" i / scale. "align_corners" maps the first element onto the
            first and the last onto the last. "pytorch_half_pixel" is "half_pixel", but a single element lies at 0.
            "half_pixel_symmetric" is "half_pixel" with the output centred on x.
        nearest_mode: How "nearest" rounds a position.
        cubic_coeff_a: The slope of the cubic weight at the distance 1.
        exclude_outside: Whether elements outside x are left out, and the other weights scaled up. If False, x's edge
            is repeated.
        fp32_positions: Whether to compute the positions in fp32, as torch does, and not in double. That is faster.
            At some sizes, "nearest" then picks a neighbour of the exact element.
    """
    return emit(Resize, locals())


def unchanged_dims(old_shape: Shape, new_shape: Shape, scales: Sequence[float]) -> list[int]:
    """Return the dimensions along which a Resize does nothing, whatever the feeds are."""
    pairs = enumerate(zip(old_shape, new_shape, strict=True))
    return [dim for dim, (old, new) in pairs if old == new != dims.UNKNOWN and (not scales or scales[dim] == 1)]


def _source_positions(old_size: Tensor, new_size: Tensor, scale: float | None, attrs: Attributes) -> Tensor:
    """Return where each element of the output lies in x, along one dimension."""
    transformation = attrs["coordinate_transformation_mode"]
    dtype = dtypes.FP32 if attrs["fp32_positions"] else dtypes.FP64
    indices, old, new = (as_dtype(number, dtype) for number in (count_up_to(old_size, new_size), old_size, new_size))

    def stretched(positions: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
        # Dividing last gives a position that is a whole or a half number exactly. torch divides first.
        if attrs["fp32_positions"]:
            return positions * (numerator / denominator)
        return positions * numerator / denominator

    def unscaled(positions: Tensor) -> Tensor:
        if scale is None:
            return stretched(positions, old, ops.Maximum(new, 1))
        return positions * (1 / scale) if attrs["fp32_positions"] else positions / scale

    if transformation == "align_corners":
        return stretched(indices, old - 1, ops.Maximum(new - 1, 1))
    if transformation == "asymmetric":
        return unscaled(indices)
    positions = unscaled(indices + 0.5) - 0.5
    if transformation == "pytorch_half_pixel":
        return ops.SelectV2(new_size > 1, positions, 0)
    if transformation == "half_pixel_symmetric" and scale is not None:
        return positions + (old - new / scale) / 2
    return positions


def _rounded(positions: Tensor, nearest_mode: NearestMode) -> Tensor:
    if nearest_mode == "round_prefer_floor":
        return ops.Ceil(positions - 0.5)
    if nearest_mode == "round_prefer_ceil":
        return ops.Floor(positions + 0.5)
    return ops.Floor(positions) if nearest_mode == "floor" else ops.Ceil(positions)


def _weights_by_offset(fraction: Tensor, attrs: Attributes) -> dict[int, Tensor]:
    """Return the weight of each neighbour, by its distance from the element at or before the position."""
    if attrs["mode"] == "linear":
        return {0: 1 - fraction, 1: fraction}
    a: float = attrs["cubic_coeff_a"]

    def near(distance: Tensor) -> Tensor:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return a * (distance - 1) * (distance - 2) * (distance - 2)

    return {-1: far(1 + fraction), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}


def _resized_along(x: Tensor, dim: int, new_size: Tensor, attrs: Attributes) -> Tensor:
    old_size = size_tensor(x, dim)
    positions = _source_positions(old_size, new_size, attrs["scales"][dim] if attrs["scales"] else None, attrs)

    def inside(indices: Tensor) -> Tensor:
        return ops.Minimum(ops.Maximum(indices, 0), old_size - 1)

    if attrs["mode"] == "nearest":
        return ops.GatherV2(x, inside(as_dtype(_rounded(positions, attrs["nearest_mode"]), dtypes.INT64)), dim)

    floors = ops.Floor(positions)
    weights = _weights_by_offset(positions - floors, attrs)
    neighbours = {offset: as_dtype(floors, dtypes.INT64) + offset for offset in weights}
    if attrs["exclude_outside"]:
        weights = {at: ops.SelectV2(ops.Equal(inside(own), own), weights[at], 0) for at, own in neighbours.items()}
        total = sum(weights.values())
        weights = {offset: weight / total for offset, weight in weights.items()}

    # A size that only the feeds tell may be the batch's, whose elements must not spoil each other as 0 * inf would.
    may_be_unchanged = type_of(new_size).ints is None or type_of(old_size).ints is None
    terms = []
    for offset, weight in weights.items():
        weight = ops.Reshape(as_dtype(weight, x.data_type), [-1] + [1] * (len(known_shape(x)) - 1 - dim))
        elements = ops.GatherV2(x, inside(neighbours[offset]), dim)
        terms.append((ops.SelectV2(ops.Equal(weight, 0), 0, elements) if may_be_unchanged else elements) * weight)
    return sum(terms[1:], terms[0])


@Resize.decomposition
def _resize_decomposition(x: Tensor, sizes: Tensor, scales: Sequence[float], mode: str, attrs: Attributes) -> Tensor:
    new_shape = checks.static_shape("sizes", type_of(sizes))
    if new_shape is None:
        new_shape = (dims.UNKNOWN,) * len(known_shape(x))
    x = with_rank(x if mode == "nearest" else at_least_fp32(x), len(new_shape))
    unchanged = unchanged_dims(known_shape(x), new_shape, scales)
    new_sizes = ops.Reshape(as_dtype(sizes, dtypes.INT64), [-1])
    # Picking along the last dimension is the slowest, so it comes first, while an enlarged tensor is still small.
    for dim in reversed(range(len(new_shape))):
        if dim not in unchanged:
            x = _resized_along(x, dim, new_sizes[dim], attrs)
    return x


@Resize.sharding
def _resize_sharding(node: Node, x: TensorType, y: TensorType, scales: Sequence[float]) -> Iterable[Label]:
    return passing_through(node, unchanged_dims(shape(x), shape(y), scales), ports=["x"])


@Resize.local_node
def _resize_part(part: NodePart, sizes: Tensor) -> list[Tensor]:
    return part.add(sizes=sizes_of_part(part, sizes))
