"""Padding and resizing."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import import_rule
from graphsdk.formats.onnx.importing.rules.common import (
    Size,
    as_scalar,
    constant,
    elements_of,
    from_front,
    is_empty,
    rank,
    scattered_over_dims,
    size_tensor,
    sizes_of,
    vector_of,
)
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, known_shape

Transformation = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def _pads_of_all_dims(x: Tensor, pads: Tensor, axes: Tensor) -> Tensor:
    amounts = elements_of(pads)
    half = len(amounts) // 2
    listed = type_of(axes).ints
    if listed is None:
        return ops.ConcatV2([scattered_over_dims(x, side, axes, 0) for side in (pads[:half], pads[half:])], 0)
    require(len(amounts) == 2 * len(listed), "pads must have two elements for each axis")
    result: list[Size] = [0] * (2 * rank(x))
    for position, axis in enumerate(listed):
        result[from_front(axis, x)] = amounts[position]
        result[from_front(axis, x) + rank(x)] = amounts[position + half]
    return vector_of(x, result)


@import_rule("Pad")
def _pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    if axes is not None:
        pads = _pads_of_all_dims(x, pads, axes)
    fill = as_scalar(value) if value is not None and not is_empty(value) and mode == "constant" else None
    return ops.PadV3(x, pads, fill, mode="circular" if mode == "wrap" else mode, paddings_contiguous=False)


@import_rule("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Transformation,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: Literal[0] = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    """`roi` and `extrapolation_value` act only under the transformation "tf_crop_and_resize", which is refused."""
    resized = list(range(rank(x))) if axes is None else [from_front(axis, x) for axis in axes]
    require(is_empty(scales) != is_empty(sizes), "it needs either scales or sizes")
    old_sizes = sizes_of(x)
    factors: list[float] = []
    if sizes is None or is_empty(sizes):
        assert scales is not None
        factors = constant(scales, "scales").reshape(-1).tolist()
        require(len(factors) == len(resized) and min(factors) > 0, f"it needs {len(resized)} positive scales")
        new_sizes = [_scaled(x, old_sizes[dim], factor) for dim, factor in zip(resized, factors, strict=True)]
    elif keep_aspect_ratio_policy == "stretch":
        new_sizes = elements_of(sizes, len(resized))
    else:
        wanted, old = type_of(sizes).ints, [known_shape(x)[dim] for dim in resized]
        require(wanted and all(map(dims.is_static, old)), "keep_aspect_ratio_policy needs constant sizes")
        ratios = [new / int(size) for new, size in zip(wanted or (), old, strict=True)]
        factors = [min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)] * len(resized)
        new_sizes = [math.floor(int(size) * factors[0] + 0.5) for size in old]
    require(len(new_sizes) == len(resized), f"it needs {len(resized)} sizes")
    size_by_dim, factor_by_dim = dict(zip(resized, new_sizes, strict=True)), dict(zip(resized, factors, strict=False))
    return ops.Resize(
        x,
        vector_of(x, [size_by_dim.get(dim, old) for dim, old in enumerate(old_sizes)]),
        scales=[factor_by_dim.get(dim, 1.0) for dim in range(rank(x))] if factors else (),
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        fp32_positions=mode != "nearest",  # as in onnxruntime
    )


def _scaled(beside: Tensor, size: Size, factor: float) -> Size:
    """Return the size times the factor, rounded down. The product is in fp32, as in onnxruntime."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    if factor.is_integer():
        return size if factor == 1 else size_tensor(beside, size) * int(factor)
    return as_dtype(as_dtype(size_tensor(beside, size), dtypes.FP32) * factor, dtypes.INT64)
