"""The kernels of the collectives. Each is made for a node and for the group of ranks that it runs on."""

import math
from collections.abc import Sequence

import torch

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.ir import Node
from graphsdk.ops.hcom import HcomCheckLoss, HcomReceiveSized
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, collective_kernel
from graphsdk.runtime.engines.tensors import TORCH
from graphsdk.runtime.transport.group import Group

_MAX_LOSSES_SHOWN = 8


@collective_kernel(ops.HcomAllReduce)
def all_reduce(node: Node, group: Group) -> Kernel:
    reduction = node.attrs["reduction"]
    return lambda x: group.all_reduce(x, reduction)


def batched_all_reduce(nodes: Sequence[Node], group: Group) -> Kernel:
    """Return one kernel for several all-reduces, which sends their inputs as one message."""
    reduction = nodes[0].attrs["reduction"]
    shapes = [node.type.sizes for node in nodes]
    counts = list(map(math.prod, shapes))

    def run(*inputs: Tensor) -> list[Tensor]:
        message = torch.cat([x.reshape(-1) for x in inputs])
        parts = group.all_reduce(message, reduction).split_with_sizes(counts)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return run


@collective_kernel(ops.HcomReduce)
def reduce(node: Node, group: Group) -> Kernel:
    reduction, root = node.attrs["reduction"], node.attrs["root_rank"]
    return lambda x: group.reduce(x, reduction, root)


@collective_kernel(ops.HcomAllGather)
def all_gather(node: Node, group: Group) -> Kernel:
    sizes = node.type.sizes
    return lambda x: group.all_gather(x).view(sizes)


@collective_kernel(ops.HcomReduceScatter)
def reduce_scatter(node: Node, group: Group) -> Kernel:
    reduction = node.attrs["reduction"]
    sizes = node.type.sizes
    return lambda x: group.reduce_scatter(x, reduction).view(sizes)


@collective_kernel(ops.HcomBroadcast)
def broadcast(node: Node, group: Group) -> Kernel:
    root = node.attrs["root_rank"]
    if len(node.types) > 1:
        return lambda *tensors: group.broadcast(tensors, root)
    return lambda x: group.broadcast([x], root)[0]


@collective_kernel(ops.HcomAllToAll)
def all_to_all(node: Node, group: Group) -> Kernel:
    sizes = node.type.sizes
    count = math.prod(sizes)
    blocks = [slice(rank * count // group.size, (rank + 1) * count // group.size) for rank in range(group.size)]
    return lambda x: group.all_to_all(x, blocks, torch.empty(count, dtype=x.dtype), blocks).view(sizes)


def _blocks(starts: Sequence[int], counts: Sequence[int]) -> list[slice]:
    return [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]


@collective_kernel(ops.HcomAllToAllV)
def all_to_all_v(node: Node, group: Group) -> Kernel:
    sent = _blocks(node.static_ints("send_displacements"), node.static_ints("send_counts"))
    received = _blocks(node.static_ints("recv_displacements"), node.static_ints("recv_counts"))
    sizes = node.type.sizes
    return lambda x: group.all_to_all(x, sent, torch.zeros(sizes, dtype=x.dtype), received)


@collective_kernel(ops.HcomSend)
def send(node: Node, group: Group) -> Kernel:
    destination = node.attrs["dest_rank"]
    return lambda x: group.send(x, destination)


@collective_kernel(ops.HcomReceive, HcomReceiveSized)
def receive(node: Node, group: Group) -> Kernel:
    source = node.attrs["src_rank"]
    sizes = node.type.sizes
    dtype = TORCH[node.type.dtype]
    return lambda: group.receive(torch.empty(sizes, dtype=dtype), source)


@collective_kernel(ops.HcomRankId)
def rank_id(node: Node, group: Group) -> Kernel:
    return lambda: torch.tensor(group.index)


@collective_kernel(ops.HcomRankSize)
def rank_size(node: Node, group: Group) -> Kernel:
    return lambda: torch.tensor(group.size)


@collective_kernel(HcomCheckLoss)
def check_loss(node: Node, group: Group) -> Kernel:
    def run(x: Tensor) -> tuple[()]:
        losses = group.all_gather(x)
        # Processors of different kinds may round differently.
        tolerance = 16 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0
        if not torch.allclose(losses, losses[0], rtol=tolerance, atol=0, equal_nan=True):
            name = node.attrs["group"]
            shown = ", ".join(f"{loss:.7g}" for loss in losses[:_MAX_LOSSES_SHOWN].tolist())
            raise RuleError(
                f"the gradient is for one loss that the ranks of {name!r} share, but theirs differ: {shown}. "
                f"Join them with HcomAllReduce first, or pass sum_over={name!r} for the gradient of their sum"
            )
        return ()

    return run
