"""The kernels of matrix products in which each run of rows has a weight of its own."""

import math
from collections.abc import Callable

import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone.experts import rows_of_each_group
from graphsdk.ir import Node
from graphsdk.ops.grouped_matmul import GroupedOuterProduct
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.processor import prefers_onednn, slow_matmul_dtypes
from graphsdk.runtime.engines.tensors import TORCH

# With a smaller weight or fewer rows, oneDNN's call and the copy of its result cost more than it saves.
_MIN_ONEDNN_WEIGHT_ELEMENTS = 1 << 20
_MIN_ONEDNN_ROWS = 8


def _listed_groups(node: Node, group_list: Tensor, row_count: int) -> list[slice]:
    return rows_of_each_group(group_list, row_count, are_counts=bool(node.attrs["group_list_type"]))


def _product_dtype(node: Node, *, has_bias: bool = False) -> torch.dtype:
    """Return the dtype to multiply in. In a half type, a product would be rounded before its bias and again after."""
    dtype = node.type.dtype
    return working_dtype(dtype) if has_bias or dtype in slow_matmul_dtypes() else TORCH[dtype]


def _product_into(compute_dtype: torch.dtype, weight_elements: int) -> Callable[[Tensor, Tensor, Tensor], object]:
    """Return the fastest function that writes the product of some rows and a matrix into its third argument."""
    is_large_fp32 = compute_dtype is torch.float32 and weight_elements >= _MIN_ONEDNN_WEIGHT_ELEMENTS
    linear = torch_internals.onednn_linear() if is_large_fp32 and prefers_onednn() else None

    def multiply(rows: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
        if linear and len(rows) >= _MIN_ONEDNN_ROWS and (matrix.is_contiguous() or matrix.mT.is_contiguous()):
            return out.copy_(linear(rows, matrix.mT, None))
        return torch.mm(rows, matrix, out=out)

    return multiply


@kernel(ops.GroupedMatmul)
def grouped_matmul(node: Node) -> Kernel:
    sizes = node.type.sizes
    transpose_x, transpose_weight = node.attrs["transpose_x"], node.attrs["transpose_weight"]
    compute_dtype = _product_dtype(node, has_bias=bool(node.input_list("bias")))
    (weight_value,) = node.input_list("weight")
    multiply = _product_into(compute_dtype, math.prod(weight_value.type.sizes[1:]))

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor) -> Tensor:
        *_, group_list, _ = others
        groups = _listed_groups(node, group_list, sizes[0])
        all_rows = (x.mT if transpose_x else x).to(compute_dtype)
        matrices = weight.mT if transpose_weight else weight
        y = torch.empty(sizes, dtype=compute_dtype)
        for group, rows in enumerate(groups):
            if rows.start < rows.stop:  # The weight of an empty group is never read.
                multiply(all_rows[rows], matrices[group].to(compute_dtype), y[rows])
                if bias is not None:
                    y[rows].add_(bias[group])
        y[groups[-1].stop if groups else 0 :].zero_()
        return y.to(TORCH[node.type.dtype])

    return run


@kernel(GroupedOuterProduct)
def grouped_outer_product(node: Node) -> Kernel:
    sizes = node.type.sizes
    compute_dtype = _product_dtype(node)

    def run(x1: Tensor, x2: Tensor, group_list: Tensor) -> Tensor:
        y = torch.empty(sizes, dtype=x1.dtype)
        for group, rows in enumerate(_listed_groups(node, group_list, len(x1))):
            if compute_dtype is y.dtype:
                torch.mm(x1[rows].mT, x2[rows], out=y[group])
            else:
                y[group] = x1[rows].mT.to(compute_dtype) @ x2[rows].to(compute_dtype)
        return y

    return run
