"""The kernel of Resize, for the settings that torch's interpolate has. The others run as the decomposition."""

import math

import torch.nn.functional as F

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.ops.resizing import unchanged_dims
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel, kernel_covers
from graphsdk.runtime.engines.tensors import TORCH

_NEAREST_MODES = {("asymmetric", "floor"): "nearest", ("half_pixel", "round_prefer_ceil"): "nearest-exact"}
_MODES_BY_RANK = {
    ("linear", 3): "linear",
    ("linear", 4): "bilinear",
    ("linear", 5): "trilinear",
    ("cubic", 4): "bicubic",
}
_TORCH_CUBIC_COEFF = -0.75


def _torch_mode(node: Node) -> str | None:
    """Return the mode in which interpolate has the node's formulas, if there is one."""
    attrs, rank = node.attrs, len(node.type.shape or ())
    transformation = attrs["coordinate_transformation_mode"]
    if attrs["mode"] == "nearest":
        return _NEAREST_MODES.get((transformation, attrs["nearest_mode"])) if 3 <= rank <= 5 else None
    has_other_weights = attrs["exclude_outside"] or attrs["cubic_coeff_a"] != _TORCH_CUBIC_COEFF
    if has_other_weights or transformation not in ("half_pixel", "align_corners"):
        return None
    return _MODES_BY_RANK.get((attrs["mode"], rank))


def _aligns_corners(node: Node) -> bool:
    return bool(node.attrs["coordinate_transformation_mode"] == "align_corners")


def _has_same_positions_in_torch(node: Node, dim: int) -> bool:
    old, new = node.input("x").type.sizes[dim], node.type.sizes[dim]
    scale = node.attrs["scales"][dim] if node.attrs["scales"] else new / old
    if node.attrs["scales"]:
        takes_shortcut = new in (old, 2 * old) and scale != new / old  # torch may then ignore the scale.
        if takes_shortcut or math.floor(old * scale) != new:
            return False
    if node.attrs["fp32_positions"]:
        return node.type.dtype is not dtypes.FP64
    is_exact_in_fp32 = math.log2(scale).is_integer() and max(old, new) < 2**20
    return is_exact_in_fp32 and not _aligns_corners(node)


@kernel_covers(ops.Resize)
def _suits_interpolate(node: Node) -> bool:
    x, y = node.input("x").type, node.type
    if x.shape is None or y.shape is None or y.dtype not in dtypes.FLOATS or _torch_mode(node) is None:
        return False
    if unchanged_dims(x.shape, y.shape, node.attrs["scales"])[:2] != [0, 1]:
        return False
    if not (x.is_static and y.is_static):  # This is asked again for the feeds' shapes.
        return True
    return 0 not in y.sizes and all(_has_same_positions_in_torch(node, dim) for dim in range(2, len(y.sizes)))


@kernel(ops.Resize)
def resize(node: Node) -> Kernel:
    mode = _torch_mode(node)
    assert mode is not None
    factors = list(node.attrs["scales"][2:]) or None
    sizes = None if factors else list(node.type.sizes[2:])
    align_corners = _aligns_corners(node) or None
    result_dtype = TORCH[node.type.dtype]
    dtype = result_dtype if node.attrs["mode"] == "nearest" else working_dtype(node.type.dtype)

    def run(x: Tensor) -> Tensor:
        y: Tensor = F.interpolate(x.to(dtype), sizes, factors, mode, align_corners)
        return y.to(result_dtype)

    return run
