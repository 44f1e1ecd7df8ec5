import torch

from graphsdk import dtypes
from graphsdk.dtypes import DataType
from graphsdk.ir import Node
from graphsdk.ops.linalg import MATMULS, bias_of, transposes
from graphsdk.runtime.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.tensors import TORCH, slow_matmul_dtypes


def product_dtype(dtype: DataType) -> torch.dtype:
    return torch.float32 if dtype in slow_matmul_dtypes() else TORCH[dtype]


def int8_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Through floats, which BLAS multiplies far faster than torch does integers, and here exactly."""
    exact = torch.float32 if x1.shape[-1] * 128 * 128 <= 2**24 else torch.float64
    return (x1.to(exact) @ x2.to(exact)).long().int()


@kernel(*MATMULS)
def matmul(node: Node) -> Kernel:
    flip1, flip2 = transposes(node.attrs)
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
    flip1, flip2 = transposes(node.attrs)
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
