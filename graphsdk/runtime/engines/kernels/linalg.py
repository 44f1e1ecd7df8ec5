import math
from typing import Any

import torch

from graphsdk.ir import Node, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.linalg import MATMULS, FusedMatMul, bias_of, transposes
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.elementwise import gelu_erf, gelu_tanh
from graphsdk.runtime.engines.kernels.packed import packed_product
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.tensors import TORCH, prefers_onednn, slow_matmul_dtypes


def product_dtype(dtype: DataType) -> torch.dtype:
    return torch.float32 if dtype in slow_matmul_dtypes() else TORCH[dtype]


def int8_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Through floats, which BLAS multiplies far faster than torch does integers, and here exactly."""
    exact = torch.float32 if x1.shape[-1] * 128 * 128 <= 2**24 else torch.float64
    return (x1.to(exact) @ x2.to(exact)).long().int()


_ACTIVATIONS: dict[str, Kernel] = {
    "relu": torch.relu_,
    "squared_relu": lambda y: y.relu_().square_(),
    "gelu": gelu_erf,
    "gelu_tanh": gelu_tanh,
}
_MIN_ONEDNN_WORK = 1 << 17  # multiply-adds; below this its call costs more than it saves
_MAX_ONEDNN_BATCH = 8


@kernel(FusedMatMul)
def fused_matmul(node: Node) -> Kernel:
    product, activate = matmul(node), _ACTIVATIONS[node.attrs["activation"]]
    return lambda x1, x2, bias: activate(product(x1, x2, bias))


def _onednn_product(node: Node) -> Kernel | None:
    (flip1, flip2), (left, right) = transposes(node), (value.type.sizes for value in node.operands[:2])
    batch, work = math.prod(right[:-2]), math.prod(node.type.sizes) * right[-1 if flip2 else -2]
    is_fp32 = all(value.type.dtype is dtypes.FP32 for value in node.operands)
    is_paired = len(left) == len(right) == 3 and left[0] == batch <= _MAX_ONEDNN_BATCH
    if not (prefers_onednn() and is_fp32 and (len(right) == 2 or is_paired) and work >= _MIN_ONEDNN_WORK * batch > 0):
        return None
    linear = torch_internals.onednn_linear()
    if linear is None:
        return None

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Any:
        x1, x2 = x1.mT if flip1 else x1, x2 if flip2 else x2.mT
        if not (x2.is_contiguous() or x2.mT.is_contiguous()):
            x2 = x2.contiguous()
        bias = bias if bias is None else bias.contiguous()
        if x2.dim() == 2:
            return linear(x1, x2, bias)
        return torch.stack([linear(a, b, bias) for a, b in zip(x1, x2, strict=True)])

    return run


@kernel(*MATMULS)
def matmul(node: Node) -> Kernel:
    if node.operands[1].type.dtype in dtypes.BLOCKS:
        return packed_product(node)
    if product := _onednn_product(node):
        return product
    flip1, flip2 = transposes(node)
    result, operands = TORCH[node.type.dtype], {value.type.dtype for value in node.operands[:2]}
    wide = product_dtype(node.type.dtype)
    if bias_of(node) and node.type.dtype in dtypes.HALVES:
        wide = torch.float32  # A half product would be rounded before the bias and again after it.
    is_plain = operands == {node.type.dtype} and wide is result

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Tensor:
        x1, x2 = x1.mT if flip1 else x1, x2.mT if flip2 else x2
        if is_plain and bias is None:
            return torch.matmul(x1, x2)
        y = int8_product(x1, x2) if operands == {dtypes.INT8} else torch.matmul(x1.to(wide), x2.to(wide))
        return (y if bias is None else y.add_(bias)).to(result)

    return run


def partial_product(node: Node) -> Kernel:
    """What one rank brings to a MatmulAllReduce."""
    flip1, flip2 = transposes(node)
    result = TORCH[node.type.dtype]
    wide = torch.promote_types(result, torch.float32)

    def run(x1: Tensor, x2: Tensor, *others: Tensor | None) -> Tensor:
        bias, x3, _, _, dequant_scale, per_token, _, _ = others
        x1, x2 = x1.mT if flip1 else x1, x2.mT if flip2 else x2
        y = x1.to(wide) @ x2.to(wide) if dequant_scale is None else int8_product(x1, x2)
        y = y if bias is None else y.add_(bias)
        y = y if dequant_scale is None else y.to(wide).mul_(dequant_scale)
        y = y if per_token is None else y.mul_(per_token.reshape(*y.shape[:-1], 1))
        return (y if x3 is None else y.add_(x3)).to(result)

    return run
