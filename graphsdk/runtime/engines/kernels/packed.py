"""Operators on weights in block formats. A weight is never unpacked whole, unless a Cast asks for it."""

import torch

from graphsdk.ir import Node
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.derived import row_ranges
from graphsdk.ops.linalg import transposes
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, working_dtype
from graphsdk.runtime.engines.tensors import TORCH


def unpacked(packed: Tensor, dtype: DataType) -> Tensor:
    return torch.from_numpy(blocks.decode(packed.numpy(), dtype))


def packed_product(node: Node) -> Kernel:
    (flip1, flip2), weight = transposes(node), node.operands[1].node.attrs["value"]
    wide, runs = working_dtype(node.type.dtype), [slice(*bounds) for bounds in row_ranges(weight)]

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Tensor:
        x1, y = (x1.mT if flip1 else x1).to(wide), torch.zeros(node.type.sizes, dtype=wide)
        for rows in runs:
            part = unpacked(x2[rows], weight.dtype).to(wide)
            if flip2:
                y[..., rows] = x1 @ part.T
            else:
                y += x1[..., rows] @ part
        return (y if bias is None else y.add_(bias)).to(TORCH[node.type.dtype])

    return run
