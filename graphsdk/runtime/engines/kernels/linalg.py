"""The kernels of matrix products."""

import math

import torch

from graphsdk.formats.torch.standalone.operators import integer_product
from graphsdk.ir import Node, dtypes
from graphsdk.ops.linalg import MATMULS, FusedMatMul, bias_of, transposes
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.activations import gelu_erf, gelu_tanh
from graphsdk.runtime.engines.kernels.packed import packed_product
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.processor import prefers_onednn, slow_matmul_dtypes
from graphsdk.runtime.engines.tensors import TORCH

_MIN_ONEDNN_MULTIPLY_ADDS = 1 << 17  # Below this, calling oneDNN costs more than it saves.
_MAX_ONEDNN_BATCH = 8

# By the attribute `activation` of FusedMatMul. Each may overwrite the product.
_ACTIVATIONS: dict[str, Kernel] = {
    "relu": torch.relu_,
    "squared_relu": lambda y: y.relu_().square_(),
    "gelu": gelu_erf,
    "gelu_tanh": gelu_tanh,
}


@kernel(*MATMULS)
def matmul(node: Node) -> Kernel:
    if node.input("x2").type.dtype in dtypes.BLOCKS:
        return packed_product(node)
    if _suits_onednn(node):
        linear = torch_internals.onednn_linear()
        if linear is not None:
            return _onednn_product(node, linear)
    return _torch_product(node)


@kernel(FusedMatMul)
def fused_matmul(node: Node) -> Kernel:
    product = matmul(node)
    activate = _ACTIVATIONS[node.attrs["activation"]]
    return lambda x1, x2, bias: activate(product(x1, x2, bias))


def _torch_product(node: Node) -> Kernel:
    transpose_x1, transpose_x2 = transposes(node)
    dtype = node.type.dtype
    operand_dtypes = {node.input("x1").type.dtype, node.input("x2").type.dtype}
    result_dtype = TORCH[dtype]
    # In a half type, the product would be rounded before the bias is added and again after it.
    would_round_twice = dtype in dtypes.HALVES and bias_of(node) is not None
    compute_dtype = torch.float32 if would_round_twice or dtype in slow_matmul_dtypes() else result_dtype
    needs_no_cast = operand_dtypes == {dtype} and compute_dtype is result_dtype
    is_int8 = operand_dtypes == {dtypes.INT8}

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Tensor:
        if transpose_x1:
            x1 = x1.mT
        if transpose_x2:
            x2 = x2.mT
        if needs_no_cast and bias is None:
            return torch.matmul(x1, x2)
        y = integer_product(x1, x2) if is_int8 else torch.matmul(x1.to(compute_dtype), x2.to(compute_dtype))
        if bias is not None:
            y.add_(bias)
        return y.to(result_dtype)

    return run


def _suits_onednn(node: Node) -> bool:
    """Whether oneDNN can compute this product, and is faster at it than torch.matmul."""
    if not prefers_onednn() or any(value.type.dtype is not dtypes.FP32 for value in node.operands):
        return False
    x1_sizes, x2_sizes = node.input("x1").type.sizes, node.input("x2").type.sizes
    # oneDNN takes one matrix for x2, so a batch of them takes one call each.
    call_count = math.prod(x2_sizes[:-2])
    is_small_batch = len(x1_sizes) == len(x2_sizes) == 3 and x1_sizes[0] == call_count <= _MAX_ONEDNN_BATCH
    if len(x2_sizes) != 2 and not is_small_batch:
        return False
    _, transpose_x2 = transposes(node)
    depth = x2_sizes[-1] if transpose_x2 else x2_sizes[-2]
    multiply_adds = math.prod(node.type.sizes) * depth
    return call_count > 0 and multiply_adds >= _MIN_ONEDNN_MULTIPLY_ADDS * call_count


def _onednn_product(node: Node, linear: torch_internals.Linear) -> Kernel:
    transpose_x1, transpose_x2 = transposes(node)

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None = None, offset_w: None = None) -> Tensor:
        if transpose_x1:
            x1 = x1.mT
        weight = x2 if transpose_x2 else x2.mT  # `linear` transposes its weight.
        if not (weight.is_contiguous() or weight.mT.is_contiguous()):
            weight = weight.contiguous()
        if bias is not None:
            bias = bias.contiguous()
        if weight.dim() == 2:
            return linear(x1, weight, bias)
        return torch.stack([linear(rows, matrix, bias) for rows, matrix in zip(x1, weight, strict=True)])

    return run
