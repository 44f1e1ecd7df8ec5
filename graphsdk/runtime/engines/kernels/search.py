"""The kernels that sort and find elements. Among equal elements, the first wins."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.tensors import TORCH


def _index_of_extreme(node: Node, search: Kernel) -> Kernel:
    (dim,) = node.static_ints("dimension")
    index_dtype = TORCH[node.type.dtype]
    x_dtype = node.input("x").type.dtype
    return with_unsigned(lambda x: search(x, dim).to(index_dtype), x_dtype, compares=True, returns_dtype=False)


@kernel(ops.ArgMax, ops.ArgMaxV2)
def arg_max(node: Node) -> Kernel:
    return _index_of_extreme(node, torch.argmax)


@kernel(ops.ArgMin)
def arg_min(node: Node) -> Kernel:
    return _index_of_extreme(node, torch.argmin)


def stable_top_k(x: Tensor, k: int, dim: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the top k values and their indices, with equal values in their original order.

    torch.topk is fast, but breaks ties in any order. So it is asked for one value more, and a stable sort is used only
    if two of those values tie.
    """
    count = min(k + 1, x.shape[dim])
    values, indices = x.topk(count, dim, largest)
    if count > 1:
        earlier = values.narrow(dim, 0, count - 1)
        later = values.narrow(dim, 1, count - 1)
        is_strictly_ordered = earlier > later if largest else earlier < later  # This is False beside a NaN.
        if not is_strictly_ordered.all():
            values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@kernel(ops.TopKV2)
def top_k(node: Node) -> Kernel:
    (k,) = node.static_ints("k")
    dim, largest = node.attrs["dim"], node.attrs["largest"]
    index_dtype = TORCH[node.attrs["indices_dtype"]]

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = stable_top_k(x, k, dim, largest)
        return values, indices.to(index_dtype)

    return with_unsigned(run, node.type.dtype, compares=True)


@kernel(ops.Sort)
def sort(node: Node) -> Kernel:
    axis, descending = node.attrs["axis"], node.attrs["descending"]

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.sort(dim=axis, descending=descending, stable=True)
        return values, indices.int()

    return with_unsigned(run, node.type.dtype, compares=True)
