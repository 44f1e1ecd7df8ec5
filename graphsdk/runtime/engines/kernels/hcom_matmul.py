"""The kernels of the matrix products that are fused with a collective."""

import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone.operators import integer_product
from graphsdk.ir import Node
from graphsdk.ops.linalg import transposes
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, collective_kernel
from graphsdk.runtime.engines.tensors import TORCH
from graphsdk.runtime.transport.group import Group


def _local_product(node: Node) -> Kernel:
    """Return the function that computes one rank's product. Its parameters are the ports of MatmulAllReduce."""
    transpose_x1, transpose_x2 = transposes(node)
    result_dtype = TORCH[node.types[0].dtype]
    compute_dtype = torch.promote_types(result_dtype, torch.float32)

    def run(
        x1: Tensor,
        x2: Tensor,
        bias: Tensor | None,
        x3: Tensor | None = None,
        antiquant_scale: None = None,
        antiquant_offset: None = None,
        dequant_scale: Tensor | None = None,
        pertoken_scale: Tensor | None = None,
        *comm_quant_scales: None,
    ) -> Tensor:
        if transpose_x1:
            x1 = x1.mT
        if transpose_x2:
            x2 = x2.mT
        y = x1.to(compute_dtype) @ x2.to(compute_dtype) if dequant_scale is None else integer_product(x1, x2)
        if bias is not None:
            y.add_(bias)
        if dequant_scale is not None:
            y = y.to(compute_dtype).mul_(dequant_scale)
        if pertoken_scale is not None:
            y.mul_(pertoken_scale.reshape(*y.shape[:-1], 1))
        if x3 is not None:
            y.add_(x3)
        return y.to(result_dtype)

    return run


@collective_kernel(ops.MatmulAllReduce)
def matmul_all_reduce(node: Node, group: Group) -> Kernel:
    product = _local_product(node)
    return lambda *inputs: group.all_reduce(product(*inputs), "sum")


@collective_kernel(ops.MatmulReduceScatter)
def matmul_reduce_scatter(node: Node, group: Group) -> Kernel:
    product = _local_product(node)
    sizes = node.type.sizes
    return lambda *inputs: group.reduce_scatter(product(*inputs), "sum").view(sizes)


@collective_kernel(ops.AllGatherMatmul)
def all_gather_matmul(node: Node, group: Group) -> Kernel:
    product = _local_product(node)
    is_gather_out = node.attrs["is_gather_out"]

    def run(x1: Tensor, x2: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        gathered = group.all_gather(x1).flatten(0, 1)
        return product(gathered, x2, bias), gathered if is_gather_out else x1.new_empty(0)

    return run
