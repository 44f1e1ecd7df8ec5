"""The modes of `interpolate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.rules.call import TorchCall, is_number, rule
from graphsdk.formats.torch.sizes import Size
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32


def _resized(call: TorchCall, x: Tensor, factors: Sequence[float] | None, **settings: Any) -> Tensor:
    scales = [1.0, 1.0, *factors] if factors else []
    require(not any(isinstance(scale, Tensor) for scale in scales), "scale_factor must be fixed; pass size instead")
    return ops.Resize(x, call.vector(call.sizes()), scales=scales, **settings)


@rule("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def _nearest(call: TorchCall, x: Tensor, sizes: object, factors: Sequence[float] | None) -> Tensor:
    return _resized(
        call, x, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor", fp32_positions=True
    )


@rule("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec", "_upsample_nearest_exact3d.vec")
def _nearest_exact(call: TorchCall, x: Tensor, sizes: object, factors: Sequence[float] | None) -> Tensor:
    return _resized(
        call,
        x,
        factors,
        coordinate_transformation_mode="half_pixel",
        nearest_mode="round_prefer_ceil",
        fp32_positions=True,
    )


def _interpolated(
    mode: str, call: TorchCall, x: Tensor, sizes: object, align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    if align_corners:
        return _resized(call, x, None, mode=mode, coordinate_transformation_mode="align_corners")
    if factors and mode == "linear":  # There, torch copies a dimension that keeps its size, whatever its factor.
        sizes_before_and_after = zip(call.sizes_of(x)[2:], call.sizes()[2:], factors, strict=True)
        factors = [
            1.0 if isinstance(old, int) and is_number(new, old) else own for old, new, own in sizes_before_and_after
        ]
    return _resized(call, x, factors, mode=mode, coordinate_transformation_mode="half_pixel")


rule("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    functools.partial(_interpolated, "linear")
)
rule("upsample_bicubic2d.vec")(functools.partial(_interpolated, "cubic"))


def _triangle(distance: Tensor) -> Tensor:
    return ops.Maximum(1 - distance, 0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel, with the a = -0.5 that torch has with antialiasing."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * -0.5 + 2
    return ops.MaskedFill(ops.SelectV2(distance < 1, near, far), distance >= 2, 0)


def _antialiased(
    kernel: Callable[[Tensor], Tensor],
    call: TorchCall,
    x: Tensor,
    sizes: Sequence[Size],
    align_corners: bool,
    *factors: float | None,
) -> Tensor:
    """Resize the height and the width, each by a matrix of weights. To shrink, the kernel is widened by the scale."""
    require(call.dtype in dtypes.FLOATS, "it is implemented for floats; convert the image first")
    old_sizes = call.sizes_of(x)[2:]
    x = at_least_fp32(x)
    matrices = []
    for old_size, size, factor in zip(old_sizes, sizes, factors, strict=True):
        old, new = call.cast(old_size, x.data_type), call.cast(size, x.data_type)
        if align_corners:
            scale = ops.SelectV2(new > 1, (old - 1) / (new - 1), 0)
        else:
            scale = call.cast(1 / factor, x.data_type) if factor else old / new
        scale = ops.MaskedFill(scale, ops.Equal(old, new), 1)  # torch copies a dimension that keeps its size.
        sources, targets = (as_dtype(call.count_up_to(own), x.data_type) + 0.5 for own in (old_size, size))
        weights = kernel(ops.Abs(sources - targets[:, None] * scale) / ops.Maximum(scale, 1))
        matrices.append(weights / ops.ReduceSum(weights, [1], keep_dims=True))
    return ops.BatchMatMul(matrices[0], ops.BatchMatMul(x, matrices[1], adj_x2=True))


rule("_upsample_bilinear2d_aa")(functools.partial(_antialiased, _triangle))
rule("_upsample_bicubic2d_aa")(functools.partial(_antialiased, _cubic))
