"""Computing with weights in block formats. A weight is never unpacked whole, unless a Cast asks for that."""

import torch

from graphsdk.ir import Node
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.derived import row_ranges
from graphsdk.ops.linalg import transposes
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor
from graphsdk.runtime.engines.tensors import TORCH


def unpacked(packed: Tensor, dtype: DataType) -> Tensor:
    """Decode rows that are stored in a block format into floats."""
    return torch.from_numpy(blocks.decode(packed.numpy(), dtype))


def packed_product(node: Node) -> Kernel:
    """Return the kernel of a matrix product whose x2 is packed. It unpacks one range of rows at a time."""
    transpose_x1, transpose_x2 = transposes(node)
    weight = node.input("x2").node.attrs["value"]
    row_slices = [slice(*bounds) for bounds in row_ranges(weight)]
    compute_dtype = working_dtype(node.type.dtype)

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Tensor:
        if transpose_x1:
            x1 = x1.mT
        x1 = x1.to(compute_dtype)
        y = torch.zeros(node.type.sizes, dtype=compute_dtype)
        for rows in row_slices:
            part = unpacked(x2[rows], weight.dtype).to(compute_dtype)
            if transpose_x2:
                y[..., rows] = x1 @ part.T
            else:
                y += x1[..., rows] @ part
        if bias is not None:
            y.add_(bias)
        return y.to(TORCH[node.type.dtype])

    return run
