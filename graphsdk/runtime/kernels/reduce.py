import torch

from graphsdk.ir import Node
from graphsdk.ops.reduce import reduced_axes
from graphsdk.runtime.kernels.registry import (
    SIGNED_TWIN,
    Kernel,
    Tensor,
    identity,
    kernel,
    static,
    with_unsigned,
    working_dtype,
)
from graphsdk.runtime.tensors import TORCH


@kernel("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduce(node: Node) -> Kernel:
    dtype, keep = node.type.dtype, node.attrs["keep_dims"]
    axes = reduced_axes(len(node.operands[0].type.sizes), static(node, 1), node.attrs["noop_with_empty_axes"])
    if not axes:
        return identity
    if node.op.name in ("ReduceMax", "ReduceMin"):
        extreme = torch.amax if node.op.name == "ReduceMax" else torch.amin
        return with_unsigned(lambda x: extreme(x, axes, keep), dtype, ordered=True)
    total = torch.sum if node.op.name == "ReduceSum" else torch.mean
    wide = SIGNED_TWIN.get(dtype, working_dtype(dtype))
    return with_unsigned(lambda x: total(x, axes, keep, dtype=wide).to(x.dtype), dtype)


@kernel("SumOfSquares")
def sum_of_squares(node: Node) -> Kernel:
    return lambda x: torch.dot(flat := x.reshape(-1), flat)


@kernel("SumToShape")
def sum_to_shape(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.sum_to_size(sizes)


@kernel("ArgMax")
def arg_max(node: Node) -> Kernel:
    (dim,), dtype = static(node, 1), TORCH[node.type.dtype]
    return with_unsigned(lambda x: x.argmax(dim).to(dtype), node.operands[0].type.dtype, ordered=True, results=0)


def stable_top_k(x: Tensor, k: int, dim: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """torch.topk is fast, but breaks ties as it likes; sort only when there is one."""
    count = min(k + 1, x.shape[dim])
    values, indices = x.topk(count, dim, largest)
    if count > 1 and not (values.narrow(dim, 1, count - 1) != values.narrow(dim, 0, count - 1)).all():
        values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@kernel("TopKV2")
def top_k(node: Node) -> Kernel:
    (k,), dim, largest = static(node, 1), node.attrs["dim"], node.attrs["largest"]
    index_dtype = TORCH[node.attrs["indices_dtype"]]

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = stable_top_k(x, k, dim, largest)
        return values, indices.to(index_dtype)

    return with_unsigned(run, node.type.dtype, ordered=True)
