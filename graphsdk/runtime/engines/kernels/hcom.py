"""The collectives' kernels. Beside the node they need the group that it runs on."""

import math
from collections.abc import Callable, Sequence

import torch

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.ir import Node, OpDef
from graphsdk.ops.hcom import HcomCheckLoss
from graphsdk.runtime.engines.kernels.linalg import partial_product
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor
from graphsdk.runtime.engines.tensors import TORCH
from graphsdk.runtime.transport.group import Group


def _all_reduce(node: Node, group: Group) -> Kernel:
    reduction = node.attrs["reduction"]
    return lambda x: group.all_reduce(x, reduction)


def fused_all_reduce(nodes: Sequence[Node], group: Group) -> Kernel:
    reduction, shapes = nodes[0].attrs["reduction"], [node.type.sizes for node in nodes]
    counts = list(map(math.prod, shapes))

    def run(*inputs: Tensor) -> list[Tensor]:
        parts = group.all_reduce(torch.cat([x.reshape(-1) for x in inputs]), reduction).split_with_sizes(counts)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return run


def _matmul_all_reduce(node: Node, group: Group) -> Kernel:
    product = partial_product(node)
    return lambda *inputs: group.all_reduce(product(*inputs), "sum")


def _broadcast(node: Node, group: Group) -> Kernel:
    root = node.attrs["root_rank"]
    return (lambda *xs: group.broadcast(xs, root)) if len(node.outputs) > 1 else lambda x: group.broadcast([x], root)[0]


def _all_to_all(node: Node, group: Group) -> Kernel:
    count, sizes = math.prod(node.type.sizes), node.type.sizes
    blocks = [slice(at * count // group.size, (at + 1) * count // group.size) for at in range(group.size)]
    return lambda x: group.all_to_all(x, blocks, torch.empty(count, dtype=x.dtype), blocks).view(sizes)


def _all_to_all_v(node: Node, group: Group) -> Kernel:
    sent, received = (
        [
            slice(start, start + count)
            for count, start in zip(
                node.static_ints(f"{side}_counts"), node.static_ints(f"{side}_displacements"), strict=True
            )
        ]
        for side in ("send", "recv")
    )
    sizes = node.type.sizes
    return lambda x: group.all_to_all(x, sent, torch.zeros(sizes, dtype=x.dtype), received)


def _check_loss(node: Node, group: Group) -> Kernel:
    def run(x: Tensor) -> tuple[()]:
        losses = group.all_gather(x)
        # Processors of different kinds may round differently.
        slack = 16 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0
        if not torch.allclose(losses, losses[0], rtol=slack, atol=0, equal_nan=True):
            name = node.attrs["group"]
            raise RuleError(
                f"the gradient is for one loss that the ranks of {name!r} share, but theirs differ: "
                f"{', '.join(f'{loss:.7g}' for loss in losses[:8].tolist())}. "
                f"Join them with HcomAllReduce first, or pass sum_over={name!r} for the gradient of their sum"
            )
        return ()

    return run


COLLECTIVES: dict[OpDef, Callable[[Node, Group], Kernel]] = {
    ops.HcomAllReduce: _all_reduce,
    ops.MatmulAllReduce: _matmul_all_reduce,
    ops.HcomBroadcast: _broadcast,
    HcomCheckLoss: _check_loss,
    ops.HcomRankId: lambda node, group: lambda: torch.tensor(group.index),
    ops.HcomRankSize: lambda node, group: lambda: torch.tensor(group.size),
    ops.HcomAllToAll: _all_to_all,
    ops.HcomAllToAllV: _all_to_all_v,
    ops.HcomReduce: lambda node, group: lambda x: group.reduce(x, node.attrs["reduction"], node.attrs["root_rank"]),
    ops.HcomAllGather: lambda node, group: lambda x: group.all_gather(x).view(node.type.sizes),
    ops.HcomReduceScatter: lambda node, group: (
        lambda x: group.reduce_scatter(x, node.attrs["reduction"]).view(node.type.sizes)
    ),
    ops.HcomSend: lambda node, group: lambda x: group.send(x, node.attrs["dest_rank"]),
    ops.HcomReceive: lambda node, group: (
        lambda: group.receive(torch.empty(node.type.sizes, dtype=TORCH[node.type.dtype]), node.attrs["src_rank"])
    ),
}
